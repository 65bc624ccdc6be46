"""DPVIm (Jalko et al., TMLR 2023): variational inference on top of a private gradient.

A model's trainable parameters hold one draw theta = m + L eta from its posterior N(m, L L'). The
private gradient is taken there, and all that follows from it is free.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer

from dpkfc.errors import UsageError
from dpkfc.privacy.streams import Streams

_BLOCKS = 10  # of the trace's second half, whose means show the noise that is left in the average
_STRAIGHT, _SCALE_DRIFT = 0.95, 0.5


class Outputs(NamedTuple):
    """Holds a model's predictions, and what else its likelihood needs of each row."""

    logits: Tensor
    extra: Tensor
    gauge: Tensor | None = None


class Variational(nn.Module, ABC):
    """A model with a Gaussian posterior over its unconstrained parameters, and that one's trace.

    L is diag(softplus(raw)), times I + `lower` for a full covariance.

    Attributes:
        trace: [records, 2, size], the mean and the log deviation over each stretch of the run.
        errors: [blocks, size], whose Gram matrix is the covariance of the noise in `mean`.
        slack: a further deviation, for coordinates that the fit has left too narrow.
        drifting: the coordinates that were still moving at the end.
        units: the number of rows or users that it was fitted to.
        resolution: the noise's deviation in the mean gradient of the run's second half.
    """

    mean: Tensor
    raw: Tensor
    lower: Tensor
    mean_lower: Tensor
    eta: Tensor
    trace: Tensor
    filled: Tensor
    errors: Tensor
    slack: Tensor
    drifting: Tensor
    units: Tensor
    resolution: Tensor
    is_aligned = True

    def __init__(self, start: Tensor, first_deviation: float, is_full: bool, records: int) -> None:
        super().__init__()
        size, side = len(start), len(start) * is_full
        self.register_buffer("mean", start.clone())
        self.register_buffer("raw", torch.full_like(start, math.log(math.expm1(first_deviation))))
        self.register_buffer("drifting", torch.zeros(size, dtype=torch.bool))
        shapes = {"lower": (side, side), "mean_lower": (side, side), "eta": (size,)}
        shapes |= {"trace": (records, 2, size), "filled": (records,), "errors": (_BLOCKS, size)}
        for name, shape in (shapes | {"slack": (size,), "units": (), "resolution": ()}).items():
            self.register_buffer(name, start.new_zeros(shape))

    @property
    @abstractmethod
    def usual_clip(self) -> float:
        """A clip norm that cuts few gradients, since a cut one biases the posterior."""

    @abstractmethod
    def log_prior(self, theta: Tensor) -> Tensor:
        """Compute the log density of the unconstrained parameters."""

    @abstractmethod
    def weights_at(self, theta: Tensor) -> list[Tensor]:
        """Map a draw to the values of the trainable parameters, differentiably.

        It may also set buffers from the draw, such as the unit in which those are measured.
        """

    @abstractmethod
    def loss(self, outputs: Any, targets: Any) -> Tensor:
        """Compute each row's negative log-likelihood."""

    def prepare(self, units: int, resolution: float) -> None:
        """Take note of the data's size and of the noise to come, before the first step."""
        self.units.fill_(units)
        self.resolution.fill_(resolution)

    def observe(self, rows: int, weight: float) -> None:
        """Take what else a step's noisy gradient shows into a running mean, with this weight."""

    def least_deviations(self) -> Tensor:
        """Bound each coordinate's uncertainty from below, if anything but the fit tells of it."""
        return torch.zeros_like(self.mean)

    def correlated(self, errors: Tensor) -> Tensor:
        """Turn independent errors, [draws, size], into ones with what is known of correlations."""
        return errors

    def spread(self, eta: Tensor, raw: Tensor, lower: Tensor) -> Tensor:
        """Compute L eta, for any leading axes of `eta`."""
        mixed = eta + eta @ lower.tril(-1).T if len(lower) else eta
        return functional.softplus(raw) * mixed

    def draws(self, count: int, generator: torch.Generator, with_noise: bool = True) -> Tensor:
        """Draw from the posterior, widened by the noise that privacy has left in its mean."""
        sizes = len(self.mean), _BLOCKS, len(self.mean)
        eta, blocks, more = (
            torch.randn(count, x, generator=generator).to(self.mean) for x in sizes
        )
        noise = blocks @ self.errors + self.correlated(more * self.slack)
        return self.mean + self.spread(eta, self.raw, self.lower) + with_noise * noise

    @torch.no_grad()
    def stand_at(self, theta: Tensor) -> None:
        """Set the trainable parameters to a draw."""
        for parameter, value in zip(self.parameters(), self.weights_at(theta), strict=False):
            parameter.copy_(value)

    @torch.no_grad()
    def settle(self) -> None:
        """End the fit: average the trace's second half, and predict from that mean.

        A coordinate that still moves in a straight line is marked. It is averaged too, since its
        last value would not fit the means of those that it is correlated with.
        """
        trace = self.trace[self.filled > 0]
        if len(tail := trace[len(trace) - max(1, len(trace) // 2) :]):
            blocks = torch.stack([x.mean(0) for x in tail.tensor_split(min(_BLOCKS, len(tail)))])
            least, fitted = self.least_deviations(), blocks[:, 1].mean(0).exp()
            blocks[:, 1].clamp_(min=least.log())  # below its floor, a scale may wander freely
            centred = blocks - blocks.mean(0)
            times = torch.linspace(-0.5, 0.5, len(blocks)).to(tail)
            along = torch.einsum("t,tij->ij", times, centred)
            drift = (along / times.square().sum()).abs()
            is_straight = along.abs() > _STRAIGHT * times.norm() * centred.norm(dim=0)
            limits = torch.stack([fitted.maximum(least), torch.full_like(least, _SCALE_DRIFT)])
            is_moving = is_straight & (drift > limits)
            mean, logs = tail.mean(0)
            self.mean.copy_(mean)
            self.raw.copy_(logs.exp() + (-logs.exp()).expm1().neg().log())
            self.lower.copy_(self.mean_lower)
            pairs = max(1, len(blocks) * (len(blocks) - 1))
            self.errors[: len(blocks)] = centred[:, 0] / pairs**0.5
            lacking = least**2 - fitted**2 - self.errors.square().sum(0)
            self.slack.copy_(lacking.clamp(min=0).sqrt())
            self.drifting.copy_(is_moving.any(0) | (len(blocks) < _BLOCKS))
        self.stand_at(self.mean)


class RowCopies(nn.Module):
    """Gives each row its own copy of the weights, so that any likelihood has a fast path.

    Vanilla DPVI adds `twin`, whose gradient is that of the scales, and is clipped with the rest.
    """

    gains: Tensor

    def __init__(self, size: int, is_aligned: bool) -> None:
        super().__init__()
        self.value = nn.Parameter(torch.zeros(size))
        self.twin = None if is_aligned else nn.Parameter(torch.zeros(size))
        self.register_buffer("gains", torch.ones(size))

    def forward(self, count: int) -> Tensor:
        zeros = self.gains.new_zeros(count, len(self.gains))
        rows = zeros + self.value
        return rows if self.twin is None else rows + (zeros + self.twin) * self.gains


class ElboAscent(Optimizer):
    """Turns the noisy gradient at a draw into steps on the posterior's mean and scales.

    Args:
        inner: makes the optimizer that takes those steps.
        rows: what turns the mean gradient in `.grad` into a sum over the data.
    """

    def __init__(
        self,
        model: Variational,
        inner: Callable[[list[Any]], Optimizer],
        rows: int,
        steps: int,
        seed: int,
    ) -> None:
        self._own = [model.mean, model.raw, model.lower][: 2 + bool(len(model.lower))]
        self._inner = inner(self._own)
        super().__init__(model.parameters(), {"lr": self._inner.param_groups[0]["lr"]})
        self._model, self._rows, self._steps = model, rows, steps
        self._streams = Streams.create(seed)  # the draws are public
        self._draw(0)

    def step(self) -> None:  # type: ignore[override]
        """Ascend the ELBO, record the result, and move the model to its next draw."""
        model = self._model
        for tensor, gradient in zip(self._own, self.elbo_gradients(), strict=True):
            tensor.grad = -gradient
        self._inner.param_groups[0]["lr"] = self.param_groups[0]["lr"]
        self._inner.step()
        state = torch.stack([model.mean, functional.softplus(model.raw).log()])
        if not state.isfinite().all():
            raise UsageError("the fit has diverged. Lower lr, or choose a narrower prior.")
        taken = int(model.filled.sum())
        record = min(taken, self._steps - 1) * len(model.trace) // self._steps
        model.filled[record] += 1
        model.trace[record].lerp_(state, 1 / model.filled[record])
        weight = 1 / max(1, taken + 1 - self._steps // 2)  # of the second half's mean
        model.mean_lower.lerp_(model.lower, weight)
        model.observe(self._rows, weight)
        self._draw(taken + 1)

    @torch.enable_grad()
    def elbo_gradients(self) -> tuple[Tensor, ...]:
        """Pull the noisy gradient back through the draw, and add the prior's and the entropy's."""
        model = self._model
        noisy: list[Any] = [p.grad for p in model.parameters()]
        mean, raw, lower = (
            x.detach().requires_grad_() for x in (model.mean, model.raw, model.lower)
        )
        theta = mean + model.spread(model.eta, raw, lower)
        if model.is_aligned:
            weights = model.weights_at(theta)
        else:
            still = theta.detach()
            weights = [model.weights_at(still + (x - x.detach()))[0] for x in (mean, raw)]
        fit = torch.stack([(x * g).sum() for x, g in zip(weights, noisy, strict=False)]).sum()
        elbo = model.log_prior(theta) + functional.softplus(raw).log().sum() - self._rows * fit
        return torch.autograd.grad(elbo, [mean, raw, lower][: len(self._own)])

    def state_dict(self) -> dict[str, Any]:
        return self._inner.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._inner.load_state_dict(state_dict)

    @torch.no_grad()
    def _draw(self, step: int) -> None:
        model = self._model
        generator = torch.Generator().manual_seed(self._streams.seed("draw", step))
        model.eta.copy_(torch.randn(len(model.eta), generator=generator))
        model.stand_at(model.mean + model.spread(model.eta, model.raw, model.lower))
        if not model.is_aligned:
            model.get_buffer("copies.gains").copy_(model.raw.sigmoid() * model.eta)
