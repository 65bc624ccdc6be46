"""What a report compares by, and how the user wants it to look."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

USUAL_BASELINE = "dp_sgd"


@dataclass(frozen=True)
class View:
    """The options of `task=report`.

    A key of `names` or `order` is a method, or a variant's label.
    """

    metric: str | None = None
    lower_is_better: bool | None = None
    stated_baseline: str | None = None
    names: Mapping[str, str] = field(default_factory=dict)
    order: Sequence[str] = ()
    title: str | None = None
    size: Sequence[float] | None = None  # inches
    limits: Sequence[float] | None = None  # of the metric's axis
    label: str | None = None
    draws_all: bool | None = None

    @property
    def baseline(self) -> str:
        """The method that the others are compared with."""
        return self.stated_baseline or USUAL_BASELINE

    def name_of(self, method: str, label: str | None = None) -> str:
        """Find the display name of a method, or of the variant of it with this label."""
        label = label or method
        return self.names.get(label) or self.names.get(method, method) + label.removeprefix(method)

    def place_of(self, method: str, label: str) -> int:
        """Sort the stated order first, then the baseline, and then all others."""
        stated = (self.order.index(key) for key in (label, method) if key in self.order)
        return next(stated, len(self.order) + (method != self.baseline))
