"""A mechanism is a sampler, a noise, and the accounting that holds for the two together."""

import functools
import math
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from dpkfc.checks import require_count, require_number
from dpkfc.engine.clipping import Clipping
from dpkfc.errors import UsageError
from dpkfc.privacy import correlation
from dpkfc.privacy.accounting import Releases
from dpkfc.privacy.filter import IndividualFilter, NoFilter
from dpkfc.privacy.noise import (
    GaussianNoise,
    Noise,
    PlrvNoise,
    QuantileNoise,
    independent,
    plrv_spread,
)
from dpkfc.privacy.sampling import EpochSampler, PoissonSampler, Sampler
from dpkfc.privacy.schedule import EpochSchedule, Schedule
from dpkfc.privacy.strategy import Workload
from dpkfc.privacy.streams import Streams


@dataclass(frozen=True)
class Mechanism:
    """Defines how batches are drawn, how noise is added, and how the two are accounted.

    This base class is DP-SGD's. Each row joins each batch with probability batch_size /
    dataset_size, and each clipped sum gets independent noise N(0, (noise_multiplier clip)^2).
    Subclasses change a part of that. Pass one as `make_private(mechanism=...)`.

    Attributes:
        zero_out: whether neighbouring data sets differ by a row whose gradient is zero, and not by
            a row that is absent. Such a mechanism gets no credit for sampling.

    Example:
        >>> import dpkfc
        >>> schedule = dpkfc.Mechanism().schedule(dataset_size=1000, batch_size=100, epochs=3)
        >>> releases = dpkfc.Mechanism().releases(1.0, schedule, schedule.steps)
        >>> releases.count, releases.rate
        (30.0, 0.1)
    """

    # Neighbours differ by a row whose gradient is zero, and not by a row that is absent.
    zero_out: ClassVar[bool] = False
    replaces: ClassVar[bool] = False  # or by a row that is replaced by any other

    @property
    def plrv_shape(self) -> float | None:
        """The k of PLRV noise, or None for Gaussian noise."""
        return None

    @property
    def group(self) -> int:
        """The most gradients that one unit can add to a step, each clipped by itself."""
        return 1

    @property
    def parts(self) -> int:
        """The number of parts of the data that take turns to supply the batches."""
        return 1

    def suited(
        self, schedule: Schedule, workload: Workload, epsilon: float | None, delta: float
    ) -> "Mechanism":
        """Fill in what depends on the run. It has no epsilon if its noise is stated."""
        return self

    def settings(self) -> dict[str, Any]:
        """List what a run must have again to resume."""
        return asdict(self) | {"kind": type(self).__name__}

    def schedule(self, dataset_size: int, batch_size: int, epochs: float) -> Schedule:
        """Work out the number of steps that so many epochs take."""
        return Schedule.for_epochs(dataset_size, batch_size, epochs)

    def sampler(self, schedule: Schedule, streams: Streams) -> Sampler:
        """Make the sampler that draws each step's batch."""
        return schedule.sampler(streams)

    def mixture(self, schedule: Schedule, step: int) -> dict[int, float]:
        """Give the weight of each numbered, independent draw in a step's noise."""
        return independent(step)

    def scale(self, schedule: Schedule) -> float:
        """Give the scale of one draw, in units of noise multiplier x clip."""
        return 1.0

    def exposure(self, schedule: Schedule, steps: int) -> float:
        """Compute the squared L2 sensitivity of the first `steps` together, in units of clip^2.

        For correlated noise, it is that of the values to which the independent draws are added.
        """
        return steps

    def fresh_start(self, schedule: Schedule, step: int) -> int:
        """Find the first step from `step` on at which the run can resume with a new secret key."""
        return step

    def releases(self, noise_multiplier: float, schedule: Schedule, steps: int) -> Releases:
        """Describe the first `steps` as noisy sums, for the accountant."""
        rate = 1.0 if self.zero_out else schedule.rate
        count = self.exposure(schedule, steps) / self.scale(schedule) ** 2
        return Releases(noise_multiplier, rate, count, self.plrv_shape is None, group=self.group)

    def noise(self, deviation: float, schedule: Schedule, streams: Streams) -> Noise:
        """Make the run's noise, at the privacy of Gaussian noise with this `deviation`."""
        deviation *= self.scale(schedule)
        mixture = functools.partial(self.mixture, schedule)
        if (k := self.plrv_shape) is None:
            return GaussianNoise(deviation, streams, mixture)
        # theta = 1 / ((k + 1) deviation) bounds the slope of the log density by 1 / deviation.
        return PlrvNoise(deviation * (k + 1) * plrv_spread(k), streams, mixture, k=k)

    def filter(self, clipping: Clipping, schedule: Schedule, device: torch.device) -> NoFilter:
        """Make what decides each step's clipping."""
        return NoFilter(clipping)

    def describe_sampler(self, schedule: Schedule) -> str:
        """Say how the batches are drawn, for the privacy statement."""
        return f"Poisson, at rate {schedule.describe_rate()}"

    def describe_release(self, noise_multiplier: float) -> str | None:
        """Say what is released, if that is no sum of gradients."""
        return None

    def describe_correlation(self) -> str:
        """Say how the noise is correlated across steps, for the privacy statement."""
        return "independent at each step"


POISSON = Mechanism()


@dataclass(frozen=True)
class CappedExamples(Mechanism):
    """Protects users under DP-SGD, which samples each of at most `rows` rows a user by itself."""

    rows: int

    @property
    def group(self) -> int:
        return self.rows

    def sampler(self, schedule: Schedule, streams: Streams) -> Sampler:
        """Draw slots, of which a user has `rows`: how many of them hold a row is private."""
        return PoissonSampler(schedule.dataset_size * self.rows, schedule.rate, streams)

    def describe_sampler(self, schedule: Schedule) -> str:
        return f"{super().describe_sampler(schedule)}, over at most {self.rows} rows of each user"


@dataclass(frozen=True)
class Plrv(Mechanism):
    """Adds PLRV-O noise (Yang et al., arXiv 2509.06264) to the sums of Poisson batches.

    Each coordinate gets Laplace noise whose rate is drawn from Gamma(k, theta), which has the
    density (k theta / 2) (1 + theta |z|)^-(k + 1). The noise multiplier is 1 / ((k + 1) theta
    clip).

    Attributes:
        k: the Gamma shape, above 2. At any epsilon, the variance falls as k grows.

    Example:
        >>> import dpkfc, torch
        >>> model, loss_fn = torch.nn.Linear(8, 2), torch.nn.CrossEntropyLoss(reduction="none")
        >>> private = dpkfc.make_private(
        ...     model, torch.optim.SGD(model.parameters(), lr=0.1), loss_fn,
        ...     dataset_size=32, batch_size=16, epochs=1, clip=1.0, noise_multiplier=2.0, seed=0,
        ...     mechanism=dpkfc.Plrv(k=9),
        ... )
        >>> private.plan.describe_noise()
        'PLRV noise of k = 9 and theta = 0.05, independent at each step'
    """

    k: float = 1000.0

    def __post_init__(self) -> None:
        _check_shape(self)

    @property
    def plrv_shape(self) -> float:
        return self.k


@dataclass(frozen=True)
class Shuffle(Mechanism):
    """Draws shuffled batches with Gaussian noise, and takes no credit for the shuffling.

    An epoch reads each row once, so it is one Gaussian release. E epochs together cost as much as
    one release with the multiplier noise_multiplier / sqrt(E).

    Example:
        >>> import dpkfc
        >>> schedule = dpkfc.Shuffle().schedule(dataset_size=1000, batch_size=100, epochs=3)
        >>> releases = dpkfc.Shuffle().releases(1.0, schedule, schedule.steps)
        >>> schedule.steps, releases.count, releases.rate
        (30, 3.0, 1.0)
    """

    zero_out: ClassVar[bool] = True

    def schedule(self, dataset_size: int, batch_size: int, epochs: float) -> Schedule:
        return EpochSchedule.for_epochs(dataset_size, batch_size, epochs)

    def sampler(self, schedule: Schedule, streams: Streams) -> Sampler:
        return EpochSampler(schedule.dataset_size, schedule.batches_an_epoch, True, streams)

    def exposure(self, schedule: Schedule, steps: int) -> float:
        return -(-steps // schedule.batches_an_epoch)

    def fresh_start(self, schedule: Schedule, step: int) -> int:
        """Skip to the next epoch, as another order could put a row into this one a second time."""
        return min(schedule.steps, step + -step % schedule.batches_an_epoch)

    def describe_sampler(self, schedule: Schedule) -> str:
        return f"a new order each epoch, cut into {schedule.batches_an_epoch} batches"


@dataclass(frozen=True)
class Tree(Shuffle):
    """Correlates the noise by tree aggregation, as in DP-FTRL (Kairouz et al., arXiv 2103.00039).

    Each epoch has shuffled batches and a new binary tree, whose n leaves are its steps. Every node
    has a draw of noise, and the sum of the first t steps carries one node for each 1 in t's binary
    form. A row lies under at most floor(log2 n) + 1 nodes, so an epoch costs that many releases.

    Attributes:
        honaker: estimate each node from its whole subtree, for less noise at the same privacy.
        k: give the nodes PLRV noise of this shape; None gives Gaussian noise.

    Example:
        >>> import dpkfc
        >>> schedule = dpkfc.Tree().schedule(dataset_size=800, batch_size=100, epochs=1)
        >>> dpkfc.Tree().releases(1.0, schedule, schedule.steps).count
        4.0
        >>> dpkfc.Tree(honaker=False).mixture(schedule, step=1)  # a parent replaces the first leaf
        {2: 1.0, 1: -1.0}
    """

    honaker: bool = True
    k: float | None = None

    def __post_init__(self) -> None:
        if self.k is not None:
            _check_shape(self)

    @property
    def plrv_shape(self) -> float | None:
        return self.k

    def mixture(self, schedule: Schedule, step: int) -> dict[int, float]:
        epoch, place = divmod(step, leaves := schedule.batches_an_epoch)
        nodes = correlation.tree_increment(place + 1, self.honaker)
        return {2 * leaves * epoch + node: weight for node, weight in nodes.items()}

    def exposure(self, schedule: Schedule, steps: int) -> float:
        """Count the nodes that a row can lie under, which is one of each height in each tree."""
        trees, rest = divmod(steps, leaves := schedule.batches_an_epoch)
        return trees * leaves.bit_length() + rest.bit_length()

    def describe_correlation(self) -> str:
        return "on the nodes of a tree for each epoch" + ", with Honaker's estimator" * self.honaker


@dataclass(frozen=True)
class Bisr(Shuffle):
    """Correlates the noise by a banded inverse square root (Kalinin et al., arXiv 2505.12128).

    Step t gets the noise sum_j c_j z_(t-j) over j < `bands`, where the z are independent Gaussian
    draws and the c_j are the coefficients of sqrt(1 - x). So each step takes back a part of the
    last `bands` - 1 draws. Batches keep one order in all epochs, and the draws are scaled so that
    the whole run is one Gaussian release with the noise multiplier.

    Attributes:
        bands: the number of draws in each step's noise; 1 gives independent noise.

    Example:
        >>> import dpkfc
        >>> bisr = dpkfc.Bisr(bands=3)
        >>> schedule = bisr.schedule(dataset_size=1000, batch_size=100, epochs=3)
        >>> bisr.mixture(schedule, step=5)  # the weights of draws 5, 4 and 3
        {5: 1.0, 4: -0.5, 3: -0.125}
    """

    bands: int = 16

    def __post_init__(self) -> None:
        require_count("bands", self.bands)
        object.__setattr__(self, "bands", int(self.bands))  # NumPy's would not load from a state

    def sampler(self, schedule: Schedule, streams: Streams) -> Sampler:
        return EpochSampler(schedule.dataset_size, schedule.batches_an_epoch, False, streams)

    def mixture(self, schedule: Schedule, step: int) -> dict[int, float]:
        band = correlation.inverse_root(min(self.bands, step + 1))
        return {step - lag: weight for lag, weight in enumerate(band)}

    def scale(self, schedule: Schedule) -> float:
        return math.sqrt(self.exposure(schedule, schedule.steps))

    def exposure(self, schedule: Schedule, steps: int) -> float:
        period = schedule.batches_an_epoch
        return correlation.banded_exposure(self.bands, period, schedule.steps)[steps]

    def fresh_start(self, schedule: Schedule, step: int) -> int:
        if 0 < step < schedule.steps:
            raise UsageError(
                "a BISR run cannot resume without its seed, as its order and its past noise are "
                "never stored. Start anew (rerun=true), and count what it spent; a tree can resume."
            )
        return step

    def describe_sampler(self, schedule: Schedule) -> str:
        return f"one order for all epochs, cut into {schedule.batches_an_epoch} batches"

    def describe_correlation(self) -> str:
        return f"correlated over {self.bands} steps, and scaled by the run's sensitivity"


@dataclass(frozen=True)
class Individual(Mechanism):
    """Trains on full batches with an individual privacy filter (Koskela et al., arXiv 2209.15596).

    Each row is charged the squared norm of its clipped gradient at each step, and is clipped
    further so that sum_t |g_t|^2 <= share x steps x clip^2. So rows with small gradients last
    longer. It needs batch_size = dataset_size.

    Attributes:
        share: each row's budget, as the share of the steps that it could take at the full clip
            norm. It lies in (0, 1].

    Example:
        >>> import dpkfc
        >>> individual = dpkfc.Individual(share=0.5)
        >>> schedule = individual.schedule(dataset_size=100, batch_size=100, epochs=40)
        >>> schedule.steps, individual.releases(1.0, schedule, schedule.steps).count
        (40, 20.0)
    """

    zero_out: ClassVar[bool] = True
    share: float = 0.8

    def __post_init__(self) -> None:
        require_number("share", self.share)
        if self.share > 1:
            raise UsageError(f"share is a share of the steps, at most 1, not {self.share!r}")
        object.__setattr__(self, "share", float(self.share))

    def exposure(self, schedule: Schedule, steps: int) -> float:
        if schedule.rate < 1:
            raise UsageError(
                "the individual filter gives no credit for sampling, so it needs full batches. Set "
                f"batch_size={schedule.dataset_size}; in a config, batch_size=null means all rows."
            )
        return min(steps, self.share * schedule.steps)

    def fresh_start(self, schedule: Schedule, step: int) -> int:
        """Skip to the end if every row may have spent its budget, as the rest would be noise."""
        return step if step < self.share * schedule.steps else schedule.steps

    def filter(self, clipping: Clipping, schedule: Schedule, device: torch.device) -> NoFilter:
        steps = self.exposure(schedule, schedule.steps)
        return IndividualFilter(clipping, schedule.dataset_size, steps, device)

    def describe_sampler(self, schedule: Schedule) -> str:
        budget = self.exposure(schedule, schedule.steps)
        return f"every row at each step, until its squared norms add up to {budget:g} x clip^2"


@dataclass(frozen=True)
class CustomNoise(Mechanism, ABC):
    """Adds a noise of your own to the sums of Poisson batches. Subclass it as a frozen dataclass.

    Each coordinate of the clipped sum gets `noise_multiplier * clip * quantile(u)`, where u is
    uniform and comes from the run's own stream. The printed epsilon is only as true as `event`.

    Example:
        >>> import dp_accounting, dpkfc
        >>> class Logistic(dpkfc.CustomNoise):
        ...     def quantile(self, uniform):
        ...         return uniform.logit()
        ...
        ...     def event(self, noise_multiplier):  # the log density's slope is at most 1 / scale
        ...         return dp_accounting.dp_event.ZCDpEvent(0.5 / noise_multiplier**2)
        >>> Logistic().event(2.0).rho
        0.125
    """

    @abstractmethod
    def quantile(self, uniform: Tensor) -> Tensor:
        """Turn float64 values that are uniform in (0, 1) into noise of scale 1."""

    @abstractmethod
    def event(self, noise_multiplier: float) -> Any:
        """State the dp-accounting event of one noisy sum of L2 sensitivity 1, before sampling."""

    def releases(self, noise_multiplier: float, schedule: Schedule, steps: int) -> Releases:
        plain = super().releases(noise_multiplier, schedule, steps)
        if not noise_multiplier:
            return plain
        return Releases.of_event(self.event(noise_multiplier), plain.rate, plain.count)

    def noise(self, deviation: float, schedule: Schedule, streams: Streams) -> Noise:
        spread = float(self.quantile((torch.arange(2**16).double() + 0.5) / 2**16).std())
        mixture = functools.partial(self.mixture, schedule)
        return QuantileNoise(
            deviation * self.scale(schedule) * spread,
            streams,
            mixture,
            quantile=lambda u: self.quantile(u) / spread,
        )


def _check_shape(mechanism: Plrv | Tree) -> None:
    require_number("k", mechanism.k)
    if not (k := float(mechanism.k or 0)) > 2:
        raise UsageError(f"k must be above 2, or the noise has no variance; it is {k:g}")
    object.__setattr__(mechanism, "k", k)
