"""DP-KFC from probes that are fitted to the data, by one small noisy release."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from dpkfc.engine.batches import Batch
from dpkfc.errors import UsageError
from dpkfc.precondition.kfac import Kfac
from dpkfc.precondition.probes import PinkNoise
from dpkfc.precondition.profile import Profile

UNFIT = (
    "fitted probes start from pink noise, and suit images, signals and volumes. For other inputs "
    "use method=dp_kfac_pink (Kfac)."
)
_VALUES = 2**21  # in one part of a batch


@dataclass(frozen=True, kw_only=True)
class FittedKfac(Kfac):
    """Preconditions like `Kfac`, from noise with the mean, spread and spectrum of the inputs.

    Those are released once, before the first step, for 0.5% to 5% of the budget. The release reads
    rows of its own choosing, so training must go through `step_with`. It suits images, signals and
    volumes whose values have a size of about 1.

    Attributes:
        source: pink noise of the inputs' shape. It stands for whatever the release's noise hides.

    Example:
        >>> import dpkfc, torch
        >>> _ = torch.manual_seed(0)
        >>> x, y = torch.randn(32, 1, 8, 8), torch.randint(2, (32,))
        >>> model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 2))
        >>> private = dpkfc.make_private(
        ...     model, torch.optim.SGD(model.parameters(), lr=0.1),
        ...     torch.nn.CrossEntropyLoss(reduction="none"),
        ...     dataset_size=32, batch_size=16, epochs=1, clip=1.0, noise_multiplier=2.0, seed=0,
        ...     preconditioner=dpkfc.FittedKfac(dpkfc.PinkNoise((1, 8, 8))),
        ... )
        >>> for _ in private.batches():
        ...     private.step_with(lambda rows: (x[rows], y[rows]))
        >>> private.steps_taken, private.has_guarantee
        (2, True)
    """

    probes: int = 256
    refresh_epochs: float | None = 0.25
    brake: float = 0.5

    def __post_init__(self) -> None:
        if not isinstance(self.source, PinkNoise):
            raise UsageError(UNFIT)
        super().__post_init__()

    @property
    def prior(self) -> PinkNoise:
        """The probes until a profile is released."""
        assert isinstance(self.source, PinkNoise)
        return self.source

    def fitted_to(self, profile: Profile) -> Kfac:
        """Copy it with a released profile as the source of its probes."""
        return self._with("source", profile)

    def in_parts(self, inputs: Batch) -> Iterator[Tensor]:
        """Bring a batch to the CPU in small parts of float64, if it has the probes' shape."""
        if not (isinstance(inputs, Tensor) and inputs.shape[1:] == tuple(self.prior.shape)):
            raise UsageError(
                f"fitted probes of shape {tuple(self.prior.shape)} need inputs that are one tensor "
                "of that shape. Give PinkNoise the shape of an example."
            )
        rows = max(1, _VALUES // math.prod(self.prior.shape))
        return (part.cpu().double() for part in inputs.detach().split(rows))

    def releases(self, refreshes: int) -> int:
        return 1
