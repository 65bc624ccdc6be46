"""One frozen plan yields sampler, noise and accountant, so what runs is what is accounted."""

import math
import warnings
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, get_args

from torch import Tensor

from dpkfc.checks import require_choice, require_count, require_number
from dpkfc.engine.clipping import Clipping
from dpkfc.errors import UsageError
from dpkfc.privacy.accounting import (
    ORDERS,
    Accountant,
    Bound,
    Releases,
    calibrate,
    compose,
    pure_epsilon,
    renyi_divergence,
)
from dpkfc.privacy.counting import Count
from dpkfc.privacy.factors import MOMENTS, NO_FACTOR, FactorDemand, FactorKind
from dpkfc.privacy.guarantee import Guarantee, NoisySum
from dpkfc.privacy.mechanisms import POISSON, CappedExamples, CustomNoise, Mechanism
from dpkfc.privacy.noise import Noise
from dpkfc.privacy.rounding import format_epsilon
from dpkfc.privacy.sampling import Sampler
from dpkfc.privacy.schedule import RoundSchedule, Schedule
from dpkfc.privacy.selection import Selection
from dpkfc.privacy.strategy import Workload
from dpkfc.privacy.streams import Streams
from dpkfc.privacy.users import ROWS_PER_USER, CappedRows, Roster, Sampling, WholeUsers

# Discovery takes the share at which a value held by a thirtieth of the rows stands out, within
# these limits. Its thresholds take a hundredth of delta.
_DISCOVERY_SHARES, _DISCOVERY_DELTA = (0.05, 0.5), 0.01
# A calibration takes the share 250 / (N mu) within these limits, and so more of a small budget.
_CALIBRATION_SHARES, _CALIBRATION_UNITS = (0.01, 0.1), 250
_MOST_CAPPED_ROWS = 64


# Version 1 of a state lacks these keys, which then have these values.
_LATER = (
    *(("event", None), ("failure", 0), ("discovery", ())),
    *(("group", 1), ("unit", "example"), ("users", None), ("selection", None)),
    *(("pure", False), ("counted", None), ("scores_held_out", False), ("weighed_rows", 1)),
    ("calibration", None),
)


@dataclass(frozen=True)
class UserLevel:
    """Says that a user is the unit, and how a step reads their rows.

    Attributes:
        rows: the most rows of one user in a step.
        sampling: "users" draws users, and clips each one's mean gradient. "examples" draws and
            clips rows.
    """

    rows: int
    sampling: Sampling

    @classmethod
    def create(cls, rows: int | None, sampling: Sampling) -> "UserLevel":
        """Check the two, and fill in the usual number of rows."""
        require_choice("sampling", sampling, get_args(Sampling))
        rows = ROWS_PER_USER[sampling] if rows is None else rows
        require_count("rows_per_user", rows)
        if sampling == "examples" and rows > _MOST_CAPPED_ROWS:
            raise UsageError(
                f"sampling examples pays for each of a user's {rows} rows, and takes at most "
                f"{_MOST_CAPPED_ROWS}. Lower rows_per_user, or sample users."
            )
        return cls(int(rows), sampling)

    def adapted(self, mechanism: Mechanism) -> Mechanism:
        """Return the mechanism that does for users what `mechanism` does for rows."""
        if self.sampling == "users":
            return mechanism
        if mechanism != POISSON:
            raise UsageError(
                f"{type(mechanism).__name__} cannot bound a user whose rows are sampled one by "
                "one. Sample users, or use Poisson batches with Gaussian noise."
            )
        return CappedExamples(self.rows)

    def roster(self, owners: Tensor, streams: Streams) -> Roster:
        """Make what finds the rows of a draw, from each row's user."""
        kind = WholeUsers if self.sampling == "users" else CappedRows
        return kind(owners, self.rows, streams)


@dataclass(frozen=True)
class History:
    """What runs on the same private data have released."""

    releases: tuple[Releases, ...] = ()
    zero_out: bool = False  # a Poisson run's bound holds for these neighbours too
    unit: str = field(default="example", repr=False)


class Demand(NamedTuple):
    """What a discovery has to release.

    Attributes:
        columns: how many columns' worth of counts.
        rounds: the share of each round in its budget.
    """

    columns: float
    rounds: tuple[float, ...]

    def reserved(self, epsilon: float, delta: float, units: int) -> tuple[Releases, ...]:
        """Give each round its noise, in a run with this budget on so many units."""
        whole = _whole_noise(epsilon, delta)
        threshold = 6 * whole * math.sqrt(self.columns / self.rounds[0])  # with the whole budget
        least, most = _DISCOVERY_SHARES
        share = min(most, max(least, (30 * threshold / units) ** 2))
        noises = (float(f"{whole / (share * x) ** 0.5:.3g}") for x in self.rounds)
        first, *later = (Releases(noise, 1.0, 1) for noise in noises)
        return replace(first, failure=_DISCOVERY_DELTA * delta), *later


class _Others(NamedTuple):
    """What a budget must pay for beside the steps."""

    factor_releases: int
    discovery: Demand | None
    calibration_rounds: int


@dataclass(frozen=True)
class PrivacyPlan:
    """A run's batches, clipping and noise, and all else that its budget pays for."""

    schedule: Schedule
    clipping: Clipping
    noise_multiplier: float
    delta: float
    accountant: Accountant
    factor: Releases | None = None  # of a private preconditioner, all charged with the first step
    mechanism: Mechanism = POISSON
    earlier: History = History()
    discovery: tuple[Releases, ...] = ()  # its rounds, charged before the first step
    users: UserLevel | None = None  # if they are the unit, the schedule counts them
    selection: Selection | None = None
    counted: Count | None = None  # without it, the number of units is taken as public
    scores_held_out: bool = False
    calibration: Releases | None = None  # of the logits at the end, charged with the first step
    factor_kind: FactorKind = MOMENTS

    @classmethod
    def create(
        cls,
        schedule: Schedule,
        clipping: Clipping,
        *,
        epsilon: float | None,
        noise_multiplier: float | None,
        delta: float,
        accountant: Accountant | None = None,
        factor: FactorDemand = NO_FACTOR,
        mechanism: Mechanism = POISSON,
        earlier: History = History(),
        discovery: Demand | None = None,
        users: UserLevel | None = None,
        trials: float | None = None,
        counted: Count | None = None,
        scores_held_out: bool = False,
        workload: Workload | None = None,
        calibration_rounds: int = 0,
    ) -> "PrivacyPlan":
        """Reserve the other releases, and calibrate the noise.

        `epsilon` covers `earlier` too, or the selection of the best of so many `trials`.
        """
        mechanism = users.adapted(mechanism) if users else mechanism
        accountant = _valid_accountant(accountant, mechanism)
        _check_budget(epsilon, noise_multiplier, delta, schedule.dataset_size)
        noise = float(noise_multiplier or 0)
        mechanism = mechanism.suited(
            schedule, workload or Workload(), None if noise else epsilon or math.inf, delta
        )
        plan = cls(schedule, clipping, noise, float(delta), accountant, None, mechanism, earlier)
        plan = replace(plan, users=users, counted=counted, scores_held_out=scores_held_out)
        plan = replace(plan, factor_kind=factor.kind)
        if earlier.releases and earlier.unit != plan.unit:
            raise UsageError(
                f"the earlier run protects one {earlier.unit} and this one would protect one "
                f"{plan.unit}, so their budgets do not add up. Give both the same unit."
            )
        steps = mechanism.releases(noise, schedule, schedule.steps)
        others = _Others(factor.sums, discovery, calibration_rounds)
        if trials:
            return plan._selecting(trials, epsilon, others)
        if epsilon is None:
            alone = compose((steps,), delta, accountant).epsilon if any(others) else 0
            return plan._reserving(max(alone, 1e-3), others)
        plan = plan._reserving(plan._left_of(epsilon), others)
        beside = *plan._others, *plan._before
        law = steps.gaussian, getattr(mechanism, "event", None), steps.group
        noise = calibrate(epsilon, steps.rate, steps.count, delta, accountant, beside, *law)
        return replace(plan, noise_multiplier=noise)

    @property
    def unit(self) -> str:
        """What the guarantee protects: one "example" or one "user"."""
        return "user" if self.users else "example"

    @property
    def exact_units(self) -> int:
        """The number of units that a sampler draws from. Nothing else may depend on it."""
        return self.counted.exact if self.counted else self.schedule.dataset_size

    @property
    def divisor(self) -> int:
        """What each sum is divided by: the most gradients that a batch is expected to hold."""
        return self.schedule.batch_size * self.mechanism.group

    def sampler(self, streams: Streams) -> Sampler:
        """Make the sampler of the steps' batches."""
        return self.mechanism.sampler(self.schedule.over(self.exact_units), streams)

    def noise(self, streams: Streams) -> Noise:
        """Make the noise of the steps."""
        deviation = self.noise_multiplier * self.clipping.norm
        return self.mechanism.noise(deviation, self.schedule, streams)

    def gradient_sum(self, streams: Streams) -> NoisySum:
        """Hand out the batches and the noise of the steps."""
        return NoisySum(self.schedule.steps, self.sampler(streams), self.noise(streams))

    @property
    def noise_variance(self) -> float:
        """The noise's variance in a coordinate of a sum, as the mean over the last epoch."""
        steps = range(self.schedule.steps)[-self.schedule.batches_an_epoch :]
        return self.noise(Streams.create(0)).variance(steps)

    def gradient_releases(self, steps: int) -> Releases:
        """Describe the first `steps` noisy gradients to the accountant."""
        return self.mechanism.releases(self.noise_multiplier, self.schedule, steps)

    @property
    def own_releases(self) -> tuple[Releases, ...]:
        """The releases of the whole run, without the earlier runs'."""
        own = self.gradient_releases(self.schedule.steps), *self._others
        return *((self.selection.best_of(own),) if self.selection else own), *self._count

    @property
    def prelude(self) -> tuple[Releases, ...]:
        """The releases that come before any fit: the count and the discovery."""
        return *self._count, *self.discovery

    @cached_property
    def whole(self) -> Guarantee:
        """What holds for the whole run, with its scores on held-out units."""
        guarantee = self.guarantee(self.schedule.steps)
        if not self.scores_held_out:
            return guarantee
        # The ledger adds up divergences, so at no order may the scores' be above the steps'.
        steps = self.gradient_releases(self.schedule.steps)
        squared = min(2 * renyi_divergence(steps, order) / order for order in ORDERS)
        scores = Releases(float(f"{1.01 / math.sqrt(squared):.3g}"), 1.0, 1)
        epsilon, terms = guarantee.bound().epsilon, (self.delta, self.accountant)
        if compose((scores, *self.earlier.releases), *terms).epsilon > epsilon:
            scores = Releases(calibrate(epsilon, 1.0, 1, *terms, self.earlier.releases), 1.0, 1)
        return replace(guarantee, held_out=scores)

    def guarantee(self, steps: int) -> Guarantee:
        """State what holds after this many steps."""
        releases: dict[str, tuple[Releases, ...]] = {}
        each, read = "example's", ", from one row of each user" * bool(self.users)
        if self.users and self.users.sampling == "users":
            each = f"user's, from at most {self.users.rows} of their rows,"
        if (
            steps
            and self.noise_multiplier
            and (own := self.mechanism.describe_release(self.noise_multiplier))
        ):
            releases[own + read] = (self.gradient_releases(steps),)
        elif steps:
            releases[
                f"{steps} noisy sums of gradients, each {each} clipped to norm "
                f"{self.clipping.norm:g} ({self.clipping.style}), with {self.describe_noise()}"
            ] = (self.gradient_releases(steps),)
        if steps and (factor := self.factor):
            releases[
                f"{factor.count:g} noisy sum{'s' * (factor.count > 1)} of "
                f"{self.factor_kind.words}, each over a Poisson sample at rate {factor.rate:g}, "
                "each example's of Frobenius norm at most 1, with Gaussian noise of "
                f"{factor.noise_multiplier:g}{read}"
            ] = (factor,)
        if steps and (last := self.calibration):
            releases[
                f"{last.count:g} noisy sums of the trained model's errors, which calibrate its "
                f"probabilities, each {self.unit}'s of norm at most 1, with Gaussian noise of "
                f"{last.noise_multiplier:g}"
            ] = (last,)
        if self.discovery:
            sizes = ", or the users' weights" * bool(self.users)
            noises = " and then ".join(f"{part.noise_multiplier:g}" for part in self.discovery)
            releases[
                f"The labels and the columns' roles that were not stated{sizes}, from counts of "
                f"sensitivity 1 with Gaussian noise of {noises}, and thresholds that take "
                f"{self.discovery[0].failure:.2g} of delta{read}"
            ] = self.discovery
        if steps and self.selection:
            releases[
                "The trial's score, a sum of values in [0, 1] over the validation rows, with "
                f"Gaussian noise of {self.selection.score.noise_multiplier:g}{read}"
            ] = (self.selection.score,)
        if self.counted:
            scale = self.counted.release.noise_multiplier
            releases[f"The number of {self.unit}s, with Laplace noise of scale {scale:g}"] = (
                self._count
            )
        if self.earlier.releases:
            releases["The earlier runs on this data whose weights or roles this one uses"] = (
                self.earlier.releases
            )
        zero_out = self.earlier.zero_out or (bool(steps) and self.mechanism.zero_out)
        sampler = (
            f"{self.mechanism.describe_sampler(self.schedule)}; sums are divided by "
            f"{self.divisor} whatever the batch holds"
        )
        return Guarantee(
            releases,
            self.delta,
            self.accountant,
            zero_out,
            sampler,
            self.unit,
            self.mechanism.replaces,
            self.selection if steps or self.discovery else None,
            self._before,
        )

    def history(self, steps: int) -> History:
        """List all that is released after this many steps, for a run that continues."""
        guarantee = self.guarantee(steps)
        return History(guarantee.events, guarantee.zero_out, self.unit)

    def spent(self, steps: int) -> Bound:
        """Bound the epsilon after this many steps."""
        return self.guarantee(steps).bound()

    def describe_noise(self) -> str:
        """Describe the steps' noise in words."""
        noise = self.noise_multiplier
        law = f"Gaussian noise of {noise:g} times the clip norm"
        if isinstance(self.mechanism, CustomNoise) and noise:
            law = (
                f"{type(self.mechanism).__name__} noise of scale {noise:g} times the clip norm, "
                f"which its author states to be a {self.mechanism.event(noise)}"
            )
        if (k := self.mechanism.plrv_shape) and noise:
            theta = 1 / ((k + 1) * noise * self.clipping.norm)
            law = f"PLRV noise of k = {k:g} and theta = {theta:.6g}"
        return f"{law}, {self.mechanism.describe_correlation()}"

    def settings(self) -> dict[str, Any]:
        """List plain values for a saved state. Those that are at their defaults stay out."""
        clipping = Clipping(self.clipping.norm, self.clipping.style)
        plain = replace(self, clipping=clipping, counted=None)
        values = asdict(
            plain, dict_factory=lambda pairs: {k: x for k, x in pairs if (k, x) not in _LATER}
        )
        del values["factor_kind"]  # the preconditioner's class is saved beside these
        if self.factor:
            del values["factor"]["gaussian"]
        if self.mechanism == POISSON:
            del values["mechanism"]
        else:
            values["mechanism"] = self.mechanism.settings()
        if not self.earlier.releases:
            del values["earlier"]
        return values

    @property
    def _others(self) -> tuple[Releases, ...]:
        score = [self.selection.score] if self.selection else []
        return *filter(None, [self.factor, self.calibration]), *self.discovery, *score

    @property
    def _count(self) -> tuple[Releases, ...]:
        return (self.counted.release,) if self.counted else ()

    @property
    def _before(self) -> tuple[Releases, ...]:
        return *self._count, *self.earlier.releases

    def _selecting(self, trials: float, epsilon: float | None, others: _Others) -> "PrivacyPlan":
        if epsilon is None:
            raise UsageError("a selection needs an epsilon")
        selection, each = Selection.create(trials, self._left_of(epsilon), self.delta)
        # Each trial has thresholds of its own, and their chances to fail add up.
        alone = replace(self, delta=self.delta / trials)._reserving(each, others)
        plan = replace(alone, delta=self.delta, selection=selection)

        def releases_at(noise: float) -> tuple[Releases, ...]:
            return self.mechanism.releases(noise, self.schedule, self.schedule.steps), *plan._others

        noise = selection.calibrate(epsilon, self.delta, releases_at, self._before)
        return replace(plan, noise_multiplier=noise)

    def _left_of(self, epsilon: float) -> float:
        """Roughly, as Gaussian releases add up in squares."""
        before = compose(self.earlier.releases, self.delta, self.accountant).epsilon
        left = epsilon - pure_epsilon(self._count)
        if before > 0.99 * left:
            raise UsageError(
                f"epsilon={epsilon:g} covers the earlier runs on this data too, whose weights or "
                f"roles this one uses, and those cost {format_epsilon(before)}. Raise epsilon, or "
                "leave them out."
            )
        return math.sqrt(left**2 - before**2) if before else left

    def _reserving(self, epsilon: float, others: _Others) -> "PrivacyPlan":
        units, discovery = self.schedule.dataset_size, others.discovery
        return replace(
            self,
            factor=self._factor(epsilon, others.factor_releases),
            discovery=discovery.reserved(epsilon, self.delta, units) if discovery else (),
            calibration=self._calibration(epsilon, others.calibration_rounds),
        )

    def _calibration(self, epsilon: float, rounds: int) -> Releases | None:
        if not rounds:
            return None
        whole, (least, most) = _whole_noise(epsilon, self.delta), _CALIBRATION_SHARES
        share = min(most, max(least, _CALIBRATION_UNITS * whole / self.schedule.dataset_size))
        if isinstance(self.schedule, RoundSchedule):  # sites of all sizes must have one plan
            share = most
        return Releases(float(f"{whole * math.sqrt(rounds / share):.3g}"), 1.0, rounds)

    def _factor(self, epsilon: float, count: int) -> Releases | None:
        if not count:
            return None
        whole, units = _whole_noise(epsilon, self.delta), self.schedule.dataset_size
        return self.factor_kind.reserved(count, whole, units, samples=not self.mechanism.zero_out)


def _whole_noise(epsilon: float, delta: float) -> float:
    """The multiplier of one release that takes all of a budget, which is 1 / mu."""
    return 0.0 if math.isinf(epsilon) else calibrate(epsilon, 1.0, 1, delta)


def _valid_accountant(accountant: Accountant | None, mechanism: Mechanism) -> Accountant:
    is_gaussian = mechanism.plrv_shape is None
    accountant = accountant or ("pld" if is_gaussian else "rdp")
    require_choice("accountant", accountant, get_args(Accountant))
    if not is_gaussian and accountant != "rdp":
        raise UsageError(
            f"the {accountant} accountant is not valid for PLRV noise, which a Gaussian bounds "
            "only in Renyi divergence. Use privacy.accountant=rdp."
        )
    if mechanism.group > 1 and accountant == "prv":
        raise UsageError("the prv accountant cannot bound capped examples. Use pld, the default.")
    return accountant


def require_delta(delta: float) -> None:
    """Raise unless a delta lies between 0 and 1."""
    require_number("delta", delta)
    if delta >= 1:
        raise UsageError(f"delta must lie between 0 and 1, not {delta!r}; 1e-5 is usual")


def _check_budget(
    epsilon: float | None, noise_multiplier: float | None, delta: float, dataset_size: int
) -> None:
    require_delta(delta)
    if (epsilon is None) == (noise_multiplier is None):
        raise UsageError("give either epsilon or noise_multiplier, and not both")
    if delta > 1 / dataset_size:
        warnings.warn(
            f"delta={delta:g} is above 1/N = {1 / dataset_size:.2g}, which allows publishing some "
            "examples outright. Choose a smaller delta.",
            stacklevel=4,
        )
    if noise_multiplier is None:
        require_number("epsilon", epsilon)
        return
    require_number("noise_multiplier", noise_multiplier, zero_allowed=True)
    if 0 < noise_multiplier < 1e-6:
        raise UsageError("noise_multiplier is too small to account for. Use 0 for none.")
