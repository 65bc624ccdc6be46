"""Which keys a study varies, and over what."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from dpkfc.errors import UsageError
from dpkfc.extras import require

Point: TypeAlias = dict[str, Any]  # values by dotted key
# Some overrides -> all the values of the run that they give, and those that affect its result.
Resolve: TypeAlias = Callable[[Point], tuple[Point, Point]]

_REACH = 10  # a default range runs from a tenth of the configured value to ten times it
_USUAL = (
    *("lr", "clip", "optimizer.floor"),
    *("kfac.damping", "kfac.diagonal_damping", "kfac.private_damping"),
)
_FIXED = ("epsilon", "delta", "noise_multiplier", "seed", "validation", "split_seed", "trial")


@dataclass(frozen=True)
class Space:
    """The keys that a study varies, and their ranges."""

    ranges: dict[str, Any]  # Optuna's distributions
    start: Point  # the configured values that lie in their range
    # SGD moves by lr x clip, so lr is drawn for this clip, and rescaled for the trial's.
    lr_at_clip: float | None

    def opening(self) -> list[Point]:
        """List the first trials: the configured values, then Sobol points."""
        from scipy.stats import qmc

        points = qmc.Sobol(len(self.ranges), scramble=False).random(8)[2:]  # no corner, no centre
        return [self.start, *map(self.at, points.tolist())]

    def at(self, shares: Sequence[float]) -> Point:
        """Find the point that lies at these shares, each in [0, 1), of the ranges."""
        return dict(zip(self.ranges, map(_at, self.ranges.values(), shares), strict=True))

    def overrides(self, drawn: Point) -> Point:
        """Turn drawn values into a trial's overrides."""
        point = dict(drawn)
        if self.lr_at_clip and {"lr", "clip"} <= point.keys():
            point["lr"] *= self.lr_at_clip / point["clip"]
        return {k: float(f"{v:.3g}") if isinstance(v, float) else v for k, v in point.items()}


def space_of(resolve: Resolve, stated: Mapping[str, Any], usual: Point | None = None) -> Space:
    """Make a run's space. `stated` has [low, high], choices, or None to leave a key alone.

    `usual` replaces the ranges that are searched unless they are stated.
    """
    now = resolve({})[0]
    keys = ["lr_factor", *_USUAL] if now["lr"] == "auto" and "lr" not in stated else _USUAL
    usual = usual or {
        k: [now[k] / _REACH, now[k] * _REACH] for k in keys if now.get(k) not in (None, 0, "auto")
    }
    ranges = {
        key: _distribution(resolve, key, values)
        for key, values in ({**usual, **stated}).items()
        if values is not None and _has_effect(resolve, key, values)
    }
    if not ranges:
        raise UsageError(f"task.space leaves method={now['method.name']} nothing to tune")
    start = {key: now[key] for key in ranges if key in now and _holds(ranges[key], now[key])}
    is_sgd = now.get("optimizer.base", now["optimizer.name"]) == "sgd"
    is_rescaled = is_sgd and now["clip"] != "auto" and "lr" not in stated
    return Space(ranges, start, now["clip"] if is_rescaled else None)


def _has_effect(resolve: Resolve, key: str, values: Any) -> bool:
    """Composing each value also checks it."""
    if not isinstance(values, list) or len({repr(value) for value in values}) < 2:
        raise UsageError(f"task.space.{key} needs [LOW,HIGH], or three or more choices, or null")
    if key in _FIXED:
        raise UsageError(f"{key} cannot be tuned, as it would change the task. Make it a -m axis.")
    return len({repr(resolve({key: value})[1]) for value in values}) > 1


def _distribution(resolve: Resolve, key: str, values: list[Any]) -> Any:
    distributions = require("optuna.distributions", "tune")
    if len(values) > 2 or not all(type(value) in (int, float) for value in values):
        if any(isinstance(value, list | dict) for value in values):
            raise UsageError(f"the choices of task.space.{key} must be numbers or words")
        return distributions.CategoricalDistribution(values)
    low, high = sorted(values)
    if isinstance(resolve({key: low})[0][key], int) and isinstance(high, int):
        return distributions.IntDistribution(low, high, log=low > 0)
    return distributions.FloatDistribution(low, high, log=low > 0)


def _at(distribution: Any, share: float) -> Any:
    if hasattr(distribution, "choices"):
        return distribution.choices[int(share * len(distribution.choices))]
    low, high = distribution.low, distribution.high
    value = low * (high / low) ** share if distribution.log else low + share * (high - low)
    return round(value) if isinstance(low, int) else value


def _holds(distribution: Any, value: Any) -> bool:
    if hasattr(distribution, "choices"):
        return value in distribution.choices
    return value not in (None, "auto") and bool(distribution.low <= value <= distribution.high)
