"""audit=mechanism: measure what the accounting assumes of a step, and account for what is there."""

import math
import warnings
from dataclasses import replace
from functools import cached_property
from typing import Annotated

import torch
from torch import Tensor

from dpkfc.audit import bounds, sampling
from dpkfc.audit.channel import TOLERANCE, Channel, distances
from dpkfc.audit.findings import Check, Finding, Rows, claim_of
from dpkfc.audit.neighbours import Observation, Trial, observe, streams_of
from dpkfc.audit.noise import closest_steps
from dpkfc.audit.target import Target
from dpkfc.audit.whitening import Whitening
from dpkfc.engine.check import awakened
from dpkfc.errors import UsageError
from dpkfc.privacy.accounting import Releases
from dpkfc.privacy.mechanisms import POISSON, CustomNoise, Individual
from dpkfc.privacy.schedule import RoundSchedule
from dpkfc.privacy.streams import Streams
from dpkfc.registry import audits, option
from dpkfc.training.steps import Training


@audits.register("mechanism")
def mechanism(
    target: Target,
    *,
    steps: Annotated[int, option("whose noise and batches are measured", ge=2, le=4096)] = 128,
) -> Finding:
    """Send worst-case examples through the real step, and account for what is measured."""
    evidence = _Evidence(target.training, target.delta, streams_of(target, 0))
    with awakened(target.training.model):  # or nothing behind a weight of zero has a gradient
        for observation in observe(target, steps):
            evidence.add(observation)
    return Finding(claim_of(target.training), evidence.bound, evidence.tables(), evidence.checks())


class _Evidence:
    def __init__(self, training: Training, delta: float, streams: Streams) -> None:
        plan, self._schedule, self._delta = training.plan, training.schedule, delta
        self._group = plan.mechanism.group if plan else 1
        self._owners = training.gradient.roster.owners
        if self._owners is not None and self._group > 1:  # each row that is kept is measured
            kept = int(self._owners.bincount().clamp(max=self._group).sum())
            self._schedule = RoundSchedule.at_rate(kept, self._schedule.rate, training.steps)
        rows, self._plan, self._streams = self._schedule.dataset_size, plan, streams
        self._mechanism = plan.mechanism if plan else POISSON
        self._whitening = Whitening(plan) if plan else None
        noise = plan.noise_multiplier * plan.mechanism.scale(plan.schedule) if plan else 0
        rate = 1 if self._mechanism.zero_out else self._schedule.rate
        claimed = Releases(noise, rate, training.steps)
        # Of a user's own law only the event is known, so only the bound and the rows are tested.
        self._is_known_law = not (plan and plan.gradient_releases(1).event)
        if plan and isinstance(plan.mechanism, CustomNoise):
            own = plan.gradient_releases(training.steps)
            claimed = replace(claimed, noise_multiplier=own.noise_multiplier * self._is_known_law)
        if not self._is_known_law:
            warnings.warn(
                "this audit tests the clipping and the batches, but cannot test noise that is not "
                "stated to be Gaussian. audit=one_run attacks any noise.",
                stacklevel=1,
            )
        self._run, self._shifts_of_first_run = 0, list[float]()
        clip = plan.clipping.norm if plan else math.inf
        self._gradient = Channel("gradient", claimed, clip, rows)
        self._factor: Channel | None = None
        if plan and plan.factor:
            self._factor = Channel("factor", plan.factor, 1, training.schedule.dataset_size)
        self._batches: list[Tensor] = []
        self._with_factor: list[tuple[Tensor, Tensor]] = []  # a batch, and its step's factor's rows
        self._steps_of_first_run = 0
        self._canaries: Rows = []
        self._from_batch = self._from_data = 0.0

    def add(self, observation: Observation) -> None:
        silent = observation.silent
        if self._whitening and observation.run != self._run:
            self._whitening.restart()
        self._run = observation.run
        noise = self._whitening(silent.gradients) if self._whitening else silent.gradients
        self._gradient.add_noise(noise, len(silent.batch))
        if self._factor and silent.factor:
            own_rows = silent.reads[: len(silent.reads) - len(silent.batch)].unique()
            self._factor.add_noise(silent.factor, len(own_rows))
            self._with_factor.append((silent.batch, own_rows))
        self._batches.append(silent.batch)
        self._steps_of_first_run += observation.run == 0
        if observation.trial:
            self._add_trial(observation, observation.trial)

    def _add_trial(self, observation: Observation, trial: Trial) -> None:
        # Some GPU kernels do not repeat exactly, and what they add is not the canary's doing.
        jitter = 3 * distances(trial.crowd.gradients, trial.crowd_again.gradients)
        if jitter.norm() > 0.3 * self._gradient.sensitivity:
            raise UsageError(
                "two steps from one seed differ, so this audit cannot pair them. Draw all of the "
                "method's randomness from the generator that it is given, or use audit=one_run."
            )

        def moved(first: list[Tensor], second: list[Tensor]) -> Tensor:
            return (distances(first, second) - jitter).clamp(min=0)

        pairs = {
            "alone": (trial.alone, observation.silent),
            "in a batch": (trial.in_crowd, trial.crowd),
        }
        for company, (present, absent) in pairs.items():
            self._gradient.shifts.append(shift := moved(present.gradients, absent.gradients))
            if company == "alone" and not observation.run:
                self._shifts_of_first_run.append(float(shift.norm()))
            if self._factor and present.factor:
                self._factor.shifts.append(distances(present.factor, absent.factor))
            self._canaries.append(
                {"canary": trial.canary, "company": company, "shift": float(shift.norm())}
            )
        # If no example touches another's gradient, the canary adds the same in either company.
        one_way, other_way = (
            [a + b for a, b in zip(first.gradients, second.gradients, strict=True)]
            for first, second in ((trial.in_crowd, observation.silent), (trial.alone, trial.crowd))
        )
        from_data = moved(trial.other_data.gradients, trial.crowd.gradients)
        self._from_batch = max(self._from_batch, float(moved(one_way, other_way).norm()))
        self._from_data = max(self._from_data, float(from_data.norm()))

    def bound(self, level: float) -> float:
        if not self._is_known_law:
            return 0.0
        channels, rare = self._channels, level / 10  # few audits need the second bound
        each = (level - rare) / len(channels)
        gradient, *factor = (channel.at_least(each) for channel in channels)
        if self._mechanism.zero_out:
            gradient = Releases(gradient.noise_multiplier, 1, self._exposure)
        if (parts := self._mechanism.parts) > 1:  # for an attacker who knows the canary's part
            rate, turns = min(1, parts * gradient.rate), self._schedule.steps // parts
            gradient = Releases(gradient.noise_multiplier, rate, turns)
        if (k := self._mechanism.plrv_shape) and self._gradient.deviation:
            flat = self._bound_from_flat_canary(k, gradient, each / 2)
            return max(flat, bounds.from_releases(factor, self._delta))
        found = bounds.from_releases([gradient, *factor], self._delta)
        return found if self._mechanism.zero_out else max(found, self._bound_from_reuse(rare))

    @cached_property
    def _exposure(self) -> float:
        """Without sampling: the squared shift of the whole run, in units of the largest step's."""
        plan, whitening = self._plan, self._whitening
        assert plan
        assert whitening
        if isinstance(plan.mechanism, Individual):
            largest = self._gradient.largest_shift or 1
            return sum(min(1, shift / largest) ** 2 for shift in self._shifts_of_first_run)
        return whitening.exposure(self._first_run, self._schedule.dataset_size)

    @cached_property
    def _first_run(self) -> list[Tensor]:
        """The batches that were seen, and those that its sampler goes on to draw."""
        assert self._plan
        assert self._whitening
        seen, sampler = self._steps_of_first_run, self._plan.sampler(self._streams)
        return [*self._batches[:seen], *map(sampler.draw, range(seen, self._whitening.steps))]

    def _bound_from_flat_canary(self, k: float, gradient: Releases, level: float) -> float:
        """For the worst gradient that is as long as the longest which clipping let through."""
        assert self._whitening
        sizes = torch.cat(self._whitening.draws).double().abs().numpy()
        theta = bounds.theta_lower(k, sizes, level)
        reach, width = theta * self._gradient.largest_shift, sum(self._gradient.noise.sizes)
        count = int(gradient.count + 1e-6)
        return bounds.from_flat_canary(k, reach, width, gradient.rate, count, self._delta)

    def _bound_from_reuse(self, level: float) -> float:
        """The difference of two steps with like noise shows a canary that is in one of them."""
        noise, channel = self._gradient.noise.samples[: self._steps_of_first_run], self._gradient
        if len(noise) < 2 or noise.shape[1] < 2:
            return 0.0
        first, second, agreement = closest_steps(noise[:, ::2])  # on separate data
        if first == second:  # there is no noise at all
            return 0.0
        left = (noise[first, 1::2] - math.copysign(1, agreement) * noise[second, 1::2]).double()
        deviation = bounds.deviation_upper(float(left.square().sum()), len(left), level / 3)
        counts = channel.drawn, channel.chances, level / 3
        once = bounds.rate_lower(*counts) * (1 - bounds.rate_upper(*counts))
        return bounds.from_one_event(once, channel.largest_shift, deviation, self._delta)

    def checks(self) -> list[Check]:
        allowed = TOLERANCE * self._gradient.sensitivity
        leaks = {
            "batch": (self._from_batch, "one example changes the gradients of others in its batch"),
            "data set": (self._from_data, "the step depends on private rows that are not paid for"),
        }
        found = [
            Check(
                f"preconditioner's change with the {source}", size, 0, float(size <= allowed), fault
            )
            for source, (size, fault) in leaks.items()
        ]
        found += [check for channel in self._channels for check in channel.checks()]
        if self._mechanism.zero_out:
            return [*found, self._exposure_check()]
        if self._owners is not None and self._group > 1:
            read = torch.cat(self._batches[: self._steps_of_first_run]).unique()
            most = int(self._owners[read].bincount(minlength=1).max())
            fault = "more of a user's rows are read than are accounted"
            found.append(
                Check("rows of one user", most, self._group, float(most <= self._group), fault)
            )
        elif self._factor:
            rows = self._schedule.dataset_size
            chance = self._schedule.rate * self._factor.claimed.rate
            found.append(
                sampling.overlap("rows shared with the factor", self._with_factor, rows, chance)
            )
        if (parts := self._mechanism.parts) > 1:
            return found + sampling.checks_of_parts(self._first_run, self._schedule, parts)
        return found + sampling.poisson_checks(self._batches, self._schedule)

    def _exposure_check(self) -> Check:
        allowed = math.sqrt(self._mechanism.exposure(self._schedule, self._schedule.steps))
        found = (
            math.sqrt(self._exposure) * self._gradient.largest_shift / self._gradient.sensitivity
        )
        fault = "one example shows in the whole run more than is accounted"
        holds = found <= allowed * (1 + TOLERANCE)
        return Check("sensitivity of the run, in clips", found, allowed, float(holds), fault)

    def tables(self) -> dict[str, Rows]:
        noise, channel = self._gradient.noise.samples.flatten().double(), self._gradient
        reach = 4.5 * (channel.deviation or 1)
        counts, edges = noise.histogram(61, range=(-reach, reach))
        densities = counts / len(noise) / (edges[1] - edges[0])
        centres = (edges[1:] + edges[:-1]) / 2
        return {
            "canaries": [row | {"clip": channel.sensitivity} for row in self._canaries],
            "noise": [
                {"noise": centre, "density": density, "claimed_deviation": channel.deviation}
                for centre, density in zip(centres.tolist(), densities.tolist(), strict=True)
            ],
            "batches": [
                {"size": len(batch), "expected": self._schedule.batch_size}
                for batch in self._batches
            ],
        }

    @property
    def _channels(self) -> list[Channel]:
        return [channel for channel in (self._gradient, self._factor) if channel and channel.shifts]
