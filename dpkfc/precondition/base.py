"""What all preconditioners share: a probe source, a refresh period and a rule for gains."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor, nn

from dpkfc.checks import require_choice, require_count, require_number
from dpkfc.engine.batches import (
    Batch,
    LossFn,
    count_examples,
    device_of,
    even_slices,
    logits_of,
    map_batch,
    take,
    to_device,
)
from dpkfc.engine.devices import in_float64, moved
from dpkfc.engine.independence import evaluating
from dpkfc.engine.numerics import full_precision, plain_autograd, seeded
from dpkfc.engine.uses import Transform
from dpkfc.errors import UsageError
from dpkfc.precondition.probes import ProbeSource


@dataclass(frozen=True)
class ProbeBatch:
    """Holds a batch of probes, with their targets or the draws that choose random labels."""

    inputs: Batch
    targets: Batch | None
    label_draws: Tensor  # uniform in [0, 1), one an example

    def __len__(self) -> int:
        return len(self.label_draws)

    def __getitem__(self, rows: slice) -> "ProbeBatch":
        targets = None if self.targets is None else take(self.targets, rows)
        return ProbeBatch(take(self.inputs, rows), targets, self.label_draws[rows])

    def losses(self, loss_fn: LossFn, outputs: Any) -> Tensor:
        """Compute each probe's loss against its target, or else against a random label."""
        if self.targets is not None:
            return loss_fn(outputs, self.targets)
        logits = logits_of(outputs)
        if not (isinstance(logits, Tensor) and logits.ndim == 2 and logits.shape[1] > 1):
            raise UsageError(
                "random labels need outputs of shape (batch, classes). Give the probes targets, as "
                "in PublicData(inputs, targets), or use Kfac with side='input', which needs none."
            )
        return loss_fn(outputs, (self.label_draws * logits.shape[1]).long())


Draw: TypeAlias = Callable[[ProbeSource], Iterator[ProbeBatch]]


@dataclass(frozen=True)
class Preconditioner(ABC):
    """Estimates a linear map from probes, and applies it to each gradient before clipping.

    Probes are synthetic or public inputs. `estimate` sees them and the model's current weights, and
    nothing private, so it costs no privacy. A subclass defines `_estimate` and `transforms`.

    A direction whose second moment is l gets the gain u = (l + damping)^-exponent.

    Attributes:
        source: where the probes come from.
        probes: how many are drawn at each refresh.
        refresh_epochs: the period between refreshes; None estimates once.
        exponent: 0.5 whitens, 1 inverts, and 0 leaves the gradients as they are.
        damping: added to each l, which limits the gain of directions that the probes barely reach.
        damping_mode: "relative" multiplies `damping` by the mean of l; "absolute" does not.
        rescale: scale the gains so that sum(l u^2) = sum(l). Each layer then keeps the share of
            the norm that it has under DP-SGD, and one clip norm suits every method.
        repeat: send the optimizer's update through the transform as well. That is the same as
            training in whitened coordinates.
    """

    source: ProbeSource
    _: KW_ONLY
    probes: int = 1024
    refresh_epochs: float | None = 1.0
    exponent: float = 0.5
    damping: float = 0.3
    damping_mode: Literal["relative", "absolute"] = "relative"
    rescale: bool = True
    repeat: bool = False

    def __post_init__(self) -> None:
        if not all(hasattr(source, "draw") for source in self.sources):
            raise UsageError("source must be a probe source, such as PinkNoise or PublicData")
        require_count("probes", self.probes)
        require_number("exponent", self.exponent, zero_allowed=True)
        require_number("damping", self.damping)
        require_choice("damping_mode", self.damping_mode, ("relative", "absolute"))
        if self.refresh_epochs is not None:
            require_number("refresh_epochs", self.refresh_epochs)

    @property
    def sources(self) -> tuple[ProbeSource, ...]:
        """Every probe source that it draws from."""
        return (self.source,)

    @property
    def reads_private_data(self) -> bool:
        """Whether a source hands it private rows without noise, which voids the guarantee."""
        return any(getattr(source, "is_private", False) for source in self.sources)

    @property
    def maps_updates(self) -> bool:
        """Whether it has any `update_transforms`."""
        return self.repeat

    def releases(self, refreshes: int) -> int:
        """Count the noisy releases of private data that the plan must charge for `refreshes`."""
        return 0

    def estimate(self, model: nn.Module, loss_fn: LossFn, seed: int, batch_limit: int) -> Any:
        """Estimate the preconditioner from probes, at the model's present weights.

        Returns the state that `transforms` needs: tensors in plain containers, to be saved or sent.
        """
        device = device_of(model)
        # The global generators serve sketches; the probes have one of their own.
        with plain_autograd(), evaluating(model), seeded(seed + 1, device), full_precision(device):
            draw = partial(probe_batches, model, self.probes, seed, batch_limit)
            return moved(self._estimate(model, loss_fn, draw), device)

    @abstractmethod
    def transforms(self, state: Any) -> list[Transform]:
        """Turn the state from `estimate` into the linear maps that are applied before clipping."""

    def update_transforms(self, state: Any) -> list[Transform]:
        """Turn the same state into the maps that the optimizer's update goes through."""
        return self.transforms(state) if self.repeat else []

    @abstractmethod
    def _estimate(self, model: nn.Module, loss_fn: LossFn, draw: Draw) -> Any:
        """Compute the state from the batches of probes that `draw(source)` yields."""

    def gains(self, moments: Tensor) -> Tensor:
        """Compute the gain u for each second moment l, in float64. If all l are 0, all u are 1."""
        moments = in_float64(moments).clamp(min=0)
        mean = moments.mean()
        if not mean > 0:
            return torch.ones_like(moments)
        gains = (moments + self._damping(moments)) ** -self.exponent
        return gains * (mean / (moments * gains.square()).mean()).sqrt() if self.rescale else gains

    def _damping(self, moments: Tensor) -> Tensor | float:
        return self.damping * (moments.mean() if self.damping_mode == "relative" else 1)


def probe_batches(
    model: nn.Module, count: int, seed: int, limit: int, source: ProbeSource
) -> Iterator[ProbeBatch]:
    """Draw `count` seeded probes in batches of at most `limit`, on the model's device and type."""
    device = device_of(model)
    dtype = next(p.dtype for p in model.parameters() if p.is_floating_point())
    generator = torch.Generator().manual_seed(seed)

    def prepare(batch: Batch) -> Batch:
        batch = to_device(batch, device)
        return map_batch(lambda x: x.to(dtype) if x.is_floating_point() else x, batch)

    for inputs, targets in source.draw(count, generator):
        draws = torch.rand(count_examples(inputs), generator=generator).to(device)
        drawn = ProbeBatch(prepare(inputs), None if targets is None else prepare(targets), draws)
        yield from (drawn[rows] for rows in even_slices(len(drawn), limit))


def require_finite(moment: Tensor) -> None:
    """Raise a UsageError if a second moment of the probes holds a NaN or an infinity."""
    if not moment.isfinite().all():
        raise UsageError(
            "the model's response to the probes is not finite. Lower lr if training has diverged, "
            "or use probes that lie in the range of the model's inputs."
        )
