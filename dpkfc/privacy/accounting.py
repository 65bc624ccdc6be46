"""Epsilon of Gaussian mechanisms, Poisson-subsampled or not, and of those that they bound."""

import contextlib
import functools
import json
import logging
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeAlias

import attrs
from more_itertools import chunked

from dpkfc.errors import UsageError
from dpkfc.extras import require
from dpkfc.privacy.calibrations import note_for
from dpkfc.privacy.groups import mixture_divergence, mixture_event

Accountant: TypeAlias = Literal["pld", "rdp", "prv"]

# Below this delta, or above this epsilon, rounding spoils the accountants that use an FFT.
_LEAST_DELTA = 1e-11
_MOST_EPSILON = 500
_NOISE_RANGE = (0.01, 1e7)
_INTEGER_ORDERS = range(2, 257)
_ROUGH_ORDERS = (2, 3, 4, 5, 6, 8, 10, 12, 15, 18, 22, 27, 33, 48, 64)
# Whole orders, since PLRV noise is bounded only at those.
ORDERS = (*range(2, 33), 40, 48, 56, 64, 96, 128, 192, 256, 512, 1024)


class Bound(NamedTuple):
    """An upper bound on epsilon, and the accountant that proved it."""

    epsilon: float
    accountant: Accountant | Literal["integer_rdp"]


@dataclass(frozen=True)
class Releases:
    """`count` noisy sums of sensitivity 1, each over a fresh Poisson sample.

    At rate 1, `count` is the squared sensitivity of all together, and need not be whole. Noise that
    is not `gaussian` costs no more than a Gaussian with this multiplier at integer Renyi orders.
    """

    noise_multiplier: float
    rate: float
    count: float
    gaussian: bool = True
    event: str | None = None  # one sum's dp-accounting event as JSON, for any other noise
    failure: float = 0.0  # a further delta: the chance that a threshold shows what one row holds
    group: int = field(default=1, repr=False)  # a user's rows, each sampled and bounded alone
    pure: bool = False  # it is (1 / noise_multiplier)-DP, and may choose the others' parameters

    @property
    def is_selection(self) -> bool:
        """Whether it is the best of some trials, whose bound at one order rests on all orders."""
        return "RepeatAndSelect" in (self.event or "")

    @classmethod
    def of_event(cls, event: Any, rate: float, count: float) -> "Releases":
        """Describe `count` sums, each of which is this dp-accounting event before sampling."""
        import dp_accounting as dp

        if not isinstance(event, dp.DpEvent):
            raise UsageError(f"a mechanism's event must be a dp_accounting.DpEvent, not {event!r}")
        if isinstance(event, dp.GaussianDpEvent):
            return cls(float(event.noise_multiplier), rate, count)
        return cls(1.0, rate, math.ceil(count), event=json.dumps(_encoded(event)))


def epsilon_bound(
    noise_multiplier: float, rate: float, steps: float, delta: float, accountant: Accountant = "pld"
) -> Bound:
    """Bound the epsilon of `steps` Gaussian sums over Poisson samples."""
    return compose((Releases(noise_multiplier, rate, steps),), delta, accountant)


@functools.lru_cache(maxsize=1024)
def compose(releases: tuple[Releases, ...], delta: float, accountant: Accountant = "pld") -> Bound:
    """Bound the epsilon of all these releases together.

    Where the chosen accountant fails or is the looser one, the bound is RDP's, and says so.
    Pure releases are added on top. The others' rate and noise follow from a noisy count, and
    privacy loss distributions compose only if they are fixed beforehand (arXiv 2602.06756).
    """
    if counted := pure_epsilon(releases):
        rest = compose(tuple(part for part in releases if not part.pure), delta, accountant)
        return Bound(counted + rest.epsilon, rest.accountant)
    parts = [merged(part) for part in releases if part.count]
    if (delta := delta - sum(part.failure for part in parts)) <= 0:
        return Bound(math.inf, accountant)
    if not parts:
        return Bound(0.0, accountant)
    if any(part.noise_multiplier == 0 for part in parts):
        return Bound(math.inf, accountant)
    with _quiet():
        if any(part.group > 1 for part in parts):
            return _of_groups(parts, delta, accountant)
        if not all(part.gaussian for part in parts):
            return Bound(_rdp(parts, delta, _INTEGER_ORDERS), "integer_rdp")
        if any(part.is_selection for part in parts):
            return Bound(_rdp(parts, delta, ORDERS), "integer_rdp")
        if any(part.event for part in parts):
            return _of_events(parts, delta, accountant)
        rough = _rdp(parts, delta)
        if accountant == "rdp" or delta < _LEAST_DELTA or not 0 < rough < _MOST_EPSILON:
            return Bound(rough, "rdp")
        if accountant == "pld":
            tight = loss_distribution(parts, rough / 10_000).get_epsilon_for_delta(delta)
        else:
            tight = _prv(parts, delta, rough)
    return Bound(max(float(tight), 0.0), accountant) if tight <= rough else Bound(rough, "rdp")


def pure_epsilon(releases: Sequence[Releases]) -> float:
    """Add up the epsilons of the pure releases among these."""
    return sum(part.count / part.noise_multiplier for part in releases if part.pure)


@functools.lru_cache(maxsize=256)
def calibrate(
    epsilon: float,
    rate: float,
    steps: float,
    delta: float,
    accountant: Accountant = "pld",
    beside: tuple[Releases, ...] = (),
    gaussian: bool = True,
    event_at: Callable[[float], Any] | None = None,
    group: int = 1,
) -> float:
    """Find the noise multiplier that meets `epsilon`, rounded up to five significant digits.

    `event_at` gives the event of a user's own noise at a multiplier.
    """

    def spent(noise: float) -> float:
        own = Releases(noise, rate, steps, gaussian, group=group)
        if event_at:
            own = Releases.of_event(event_at(noise), rate, steps)
        return compose((own, *beside), delta, accountant).epsilon

    question = epsilon, rate, steps, delta, accountant, beside, gaussian, group
    note = None if event_at else note_for(*question)
    if note and (noise := note.read()) and 0.999 * epsilon < spent(noise) <= epsilon:
        return noise
    guess = 0.6 + 4 * rate * math.sqrt(steps) / epsilon  # by the central limit theorem
    tolerance = 1e-6
    if group > 1:  # such mixtures are slow to compose, and nearly a Gaussian of that sensitivity
        guess = calibrate(epsilon, min(1, group * rate), steps, delta, accountant, beside)
        guess, tolerance = guess * max(1, group * rate), 3e-4
    noise = least_noise(spent, epsilon, guess, accountant, tolerance)
    if note:
        note.write(noise)
    return noise


def rough_noise(releases: Releases, epsilon: float, delta: float) -> float:
    """Quickly estimate the multiplier that these need, or give inf. It only compares plans."""
    from scipy.optimize import brentq

    def excess(log_noise: float) -> float:
        tried = replace(releases, noise_multiplier=math.exp(log_noise))
        return _rdp([tried], delta, _ROUGH_ORDERS) - epsilon

    least, most = math.log(0.1), math.log(1000)
    with _quiet():
        if excess(least) * excess(most) > 0:
            return math.inf
        return math.exp(brentq(excess, least, most, xtol=1e-3))


def least_noise(
    spent: Callable[[float], float],
    epsilon: float,
    guess: float,
    accountant: Accountant,
    tolerance: float,
) -> float:
    """Find the least multiplier, of five significant digits, at which `spent` meets `epsilon`."""
    from scipy.optimize import brentq

    def excess(log_noise: float) -> float:
        return math.log(max(spent(math.exp(log_noise)), 1e-12) / epsilon)

    least, most = map(math.log, _NOISE_RANGE)
    low = high = min(most, math.log(guess))  # near the answer, as small multipliers are slow
    while excess(high) > 0:
        if high >= most:
            raise UsageError(
                f"the {accountant} accountant cannot certify epsilon={epsilon:g} at any noise "
                "level. Raise epsilon or delta, or use Gaussian noise and privacy.accountant=pld."
            )
        low, high = high, high + 0.4
    while excess(low) <= 0:
        if low <= least:
            return _NOISE_RANGE[0]
        low, high = max(least, low - 0.4), low
    noise = math.exp(brentq(excess, low, high, xtol=tolerance))
    digits = 4 - math.floor(math.log10(noise))
    noise, increment = round(math.ceil(noise * 10**digits) / 10**digits, digits), 10.0**-digits
    while spent(noise) > epsilon:
        noise, increment = round(noise + increment, digits), 2 * increment
    return float(noise)


@functools.lru_cache(maxsize=2**14)
def renyi_divergence(part: Releases, order: int) -> float:
    """The Renyi divergence of these releases at a whole order. Divergences add up."""
    from dp_accounting.rdp import RdpAccountant

    if epsilon := pure_epsilon([part]):  # Bun and Steinke, arXiv 1605.02065, proposition 3.3
        return min(epsilon, order * epsilon**2 / 2)
    if (part := merged(part)).group > 1:
        return part.count * mixture_divergence(part.noise_multiplier, part.rate, part.group, order)
    orders = [order, *ORDERS * part.is_selection]
    with _quiet():
        return float(RdpAccountant(orders).compose(renyi_event([part])).rdp[0])


def divergence_of_change(part: Releases, order: int) -> float:
    """Bound that divergence for changing a unit, which is removing it and adding another.

    This is the weak triangle inequality (Mironov, arXiv 1702.07476, corollary 4).
    """
    return (1 + (order - 0.5) / (order - 1)) * renyi_divergence(part, 2 * order)


def renyi_epsilon(order: int, divergence: float, delta: float) -> float:
    """The epsilon that a Renyi divergence of this order implies."""
    from dp_accounting.rdp import compute_epsilon

    return float(compute_epsilon([order], [divergence], delta)[0])


def merged(part: Releases) -> Releases:
    """Merge full batches, which compose exactly into one Gaussian."""
    if part.rate < 1 or part.event:
        return part
    noise = part.noise_multiplier / math.sqrt(part.count) / part.group
    return replace(part, noise_multiplier=noise, count=1, group=1)


def _event(parts: list[Releases]) -> object:
    import dp_accounting as dp

    def event(part: Releases) -> object:
        one = dp.GaussianDpEvent(part.noise_multiplier)
        if part.event:
            one = json.loads(
                part.event, object_hook=lambda x: getattr(dp.dp_event, x.pop("kind"))(**x)
            )
        if part.group > 1:
            one = mixture_event(part.noise_multiplier, part.rate, part.group)
        elif part.rate < 1:
            one = dp.PoissonSampledDpEvent(part.rate, one)
        is_merged = part.rate == 1 and not part.event
        return one if is_merged else dp.SelfComposedDpEvent(one, int(part.count))

    return dp.ComposedDpEvent([event(part) for part in parts])


def _encoded(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [*map(_encoded, value)]
    if not attrs.has(type(value)):
        return value
    fields = attrs.asdict(value, recurse=False)
    return {"kind": type(value).__name__} | {key: _encoded(x) for key, x in fields.items()}


def renyi_event(parts: Sequence[Releases]) -> object:
    """Describe these releases to dp-accounting's Renyi accountant.

    Where it has no formula for a sampled event, the sampling gets no credit.
    """
    from dp_accounting.rdp import RdpAccountant

    supports, parts = RdpAccountant().supports, [merged(part) for part in parts if part.count]
    parts = [x if not x.event or supports(_event([x])) else replace(x, rate=1.0) for x in parts]
    if not supports(event := _event(parts)):
        raise UsageError(
            "dp-accounting knows no Renyi bound of this mechanism's event, which the ledger needs. "
            "Return another event, such as ZCDpEvent."
        )
    return event


def _of_events(parts: list[Releases], delta: float, accountant: Accountant) -> Bound:
    from dp_accounting.pld import PLDAccountant

    bound, tight = (
        Bound(_rdp(parts, delta), "rdp"),
        PLDAccountant(value_discretization_interval=1e-3),
    )
    if accountant == "pld" and delta >= _LEAST_DELTA and tight.supports(event := _event(parts)):
        return min(bound, Bound(float(tight.compose(event).get_epsilon(delta)), "pld"))
    return bound


def _of_groups(parts: list[Releases], delta: float, accountant: Accountant) -> Bound:
    from dp_accounting.pld import PLDAccountant

    rough = math.inf
    for order in ORDERS:  # epsilon falls and then rises with it
        found = renyi_epsilon(order, sum(renyi_divergence(x, order) for x in parts), delta)
        if found > rough:
            break
        rough = found
    is_gaussian = all(part.gaussian and not part.event for part in parts)
    if accountant != "pld" or delta < _LEAST_DELTA or rough > _MOST_EPSILON or not is_gaussian:
        return Bound(rough, "integer_rdp")
    # Any grid gives an upper bound, and its error grows with the root of the steps.
    steps = sum(part.count for part in parts)
    interval = 2.0 ** math.floor(math.log2(max(rough, 0.01) / (40 * math.sqrt(steps))))
    tight = PLDAccountant(value_discretization_interval=interval).compose(_event(parts))
    return min(Bound(rough, "integer_rdp"), Bound(float(tight.get_epsilon(delta)), "pld"))


def _rdp(parts: list[Releases], delta: float, orders: Sequence[float] | None = None) -> float:
    from dp_accounting.rdp import RdpAccountant, rdp_privacy_accountant

    def best_of(orders: Sequence[float]) -> tuple[float, float]:
        accountant = RdpAccountant(orders).compose(renyi_event(parts))
        return accountant.get_epsilon_and_optimal_order(delta)

    if orders:
        return float(best_of(orders)[0])
    # Epsilon falls and then rises with the order, and high and fractional orders are slow.
    usual, epsilon, whole = rdp_privacy_accountant.DEFAULT_RDP_ORDERS, math.inf, 2.0
    for some in chunked((order for order in usual if order % 1 == 0), 11):
        epsilon, whole = min((epsilon, whole), best_of(some))
        if whole < some[-1]:
            break
    near = [order for order in usual if 0 < abs(order - whole) < 1]
    return float(min(epsilon, best_of(near)[0]) if near else epsilon)


def loss_distribution(parts: Sequence[Releases], grid: float, changes: bool = False) -> Any:
    """Compose Gaussian releases, for adding or removing a unit or else for one that `changes`.

    Any `grid` gives an upper bound. It is widened so that one step's range has a bounded number
    of points.
    """
    from dp_accounting.pld.privacy_loss_distribution import identity

    noise = min(part.noise_multiplier for part in parts)
    one_step = 1 / (2 * noise**2) + 10 / noise
    interval = 2.0 ** math.floor(math.log2(max(grid, one_step / 100_000)))
    total = identity(value_discretization_interval=interval)
    for part in parts:
        one = _loss_of_one_sum(part.noise_multiplier, part.rate, interval, changes)
        total = total.compose(one if part.rate == 1 else one.self_compose(int(part.count)))
    return total


@functools.lru_cache(maxsize=16)
def _loss_of_one_sum(noise: float, rate: float, interval: float, changes: bool) -> Any:
    """Building it is nearly all of the cost, and a run composes it anew at each evaluation."""
    from dp_accounting import NeighboringRelation as Neighbours
    from dp_accounting.pld.privacy_loss_distribution import from_gaussian_mechanism

    return from_gaussian_mechanism(
        noise,
        value_discretization_interval=interval,
        sampling_prob=rate,
        neighboring_relation=Neighbours.REPLACE_ONE if changes else Neighbours.ADD_OR_REMOVE_ONE,
    )


def _prv(parts: list[Releases], delta: float, rough: float) -> float:
    # The mesh is error / sqrt(steps ln(12 / delta_error) / 2). Keep it to a few million points.
    steps = sum(part.count for part in parts)
    points_at_unit_error = 2 * (2 * rough + 5) * math.sqrt(steps * math.log(12_000 / delta) / 2)
    error = max(0.01 * min(1, rough), points_at_unit_error / 4e6)
    accountant = require("opacus.accountants", "opacus").PRVAccountant()
    accountant.history = [(part.noise_multiplier, part.rate, int(part.count)) for part in parts]
    try:
        return float(accountant.get_epsilon(delta, eps_error=error))
    except (ArithmeticError, RuntimeError, ValueError):
        return math.inf


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The libraries warn of Renyi orders that they skip, which only loosens a bound."""
    logger = logging.getLogger("absl")
    disabled, logger.disabled = logger.disabled, True
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.disabled = disabled
