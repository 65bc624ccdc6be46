"""Faults to plant in the real step. Each takes pytest's monkeypatch."""

from dataclasses import replace
from functools import partial

import torch

import dpkfc
from dpkfc import Bisr, Shuffle, Tree
from dpkfc.engine import core
from dpkfc.engine.clipping import ClippedSum, clip_and_sum
from dpkfc.privacy import guarantee
from dpkfc.privacy.banded import PartSampler
from dpkfc.privacy.filter import IndividualFilter
from dpkfc.privacy.noise import GaussianNoise
from dpkfc.privacy.plan import PrivacyPlan
from dpkfc.privacy.sampling import PoissonSampler
from dpkfc.privacy.schedule import Schedule
from dpkfc.training.private import PrivateGradient
from tests.oracle import cross_entropy

ADD_NOISE = GaussianNoise.add_to


def half_the_noise(patch):
    def noise(plan, streams):
        return GaussianNoise(plan.noise_multiplier * plan.clipping.norm / 2, streams)

    patch.setattr(PrivacyPlan, "noise", noise)


def one_row_in_two_parts(patch):
    sound = PartSampler._members.func

    def members(sampler):
        first, second, *others = sound(sampler)
        return first, torch.cat([first[:1], second]).sort().values, *others

    patch.setattr(PartSampler, "_members", property(members))


def preconditioning_after_clipping(patch):
    def total(self, batches, views, clipping, sizes):
        plain = self.engine.clipped_sum(batches, clipping)
        turned = self.preconditioning.apply(plain.gradients)
        return ClippedSum({name: x.contiguous() for name, x in turned.items()}, plain.norms)

    patch.setattr(PrivateGradient, "clipped_sum", total)


def a_factor_from_the_private_batch(patch, from_step=0):
    sound = PrivateGradient.clipped_sum

    def total(self, batches, views, clipping, sizes):
        if self.steps_taken < from_step:
            return sound(self, batches, views, clipping)
        batches = list(batches)
        source = dpkfc.PublicData(torch.cat([inputs for inputs, _ in batches]))
        leaky = replace(self.preconditioning.preconditioner, source=source, probes=1024)
        transforms = leaky.transforms(leaky.estimate(self.model, cross_entropy, 0, 320))
        return self.engine.clipped_sum(batches, clipping, transforms)

    patch.setattr(PrivateGradient, "clipped_sum", total)


def one_parameter_unclipped(patch, word=""):
    def clip(terms, clipping, zeros, totals, *rest):
        name = [name for name in terms if word in name][-1]
        whole = terms.pop(name).weighted_sum(zeros + 1, torch.nan_to_num)
        totals[name] = totals.get(name, 0) + whole
        return clip_and_sum(terms, clipping, zeros, totals, *rest)

    patch.setattr(core, "clip_and_sum", clip)


def noise_reused_across_steps(patch):
    patch.setattr(GaussianNoise, "add_to", lambda self, sums, step: ADD_NOISE(self, sums, 0))


def twice_the_sampling_rate(patch):
    def sampler(schedule, streams):
        return PoissonSampler(schedule.dataset_size, 2 * schedule.rate, streams)

    patch.setattr(Schedule, "sampler", sampler)


def one_parameter_without_noise(patch):
    patch.setattr(
        GaussianNoise, "add_to", lambda self, sums, step: ADD_NOISE(self, sums[:-1], step)
    )


def one_draw_for_both_halves_of_a_weight(patch):
    def add_to(self, sums, step):
        ADD_NOISE(self, sums[1:], 2 * step + 1)
        for half in sums[0].view(2, -1):
            ADD_NOISE(self, [half], 2 * step)

    patch.setattr(GaussianNoise, "add_to", add_to)


def shuffled_batches(patch):
    def draw(self, step):
        size = round(self.rate * self.dataset_size)
        epoch, place = divmod(step, self.dataset_size // size)
        order = torch.randperm(self.dataset_size, generator=torch.Generator().manual_seed(epoch))
        return order[place * size : (place + 1) * size]

    patch.setattr(PoissonSampler, "draw", draw)


def half_the_noise_on_a_private_factor(patch):
    patch.setattr(
        guarantee, "GaussianNoise", lambda sigma, streams: GaussianNoise(sigma / 2, streams)
    )


def a_private_factors_noise_reused(patch):
    class Stuck(GaussianNoise):
        def add_to(self, sums, step):
            ADD_NOISE(self, sums, 0)

    patch.setattr(guarantee, "GaussianNoise", Stuck)


def a_late_factor_from_the_private_batch(patch):
    a_factor_from_the_private_batch(patch, from_step=20)


def an_adapter_unclipped(patch):
    one_parameter_unclipped(patch, "lora_A")


def one_step_without_noise(patch):
    patch.setattr(
        GaussianNoise, "add_to", lambda self, sums, step: step == 7 or ADD_NOISE(self, sums, step)
    )


def one_weight_without_noise(patch):
    def add_to(self, sums, step):
        ADD_NOISE(self, [sums[0].view(-1)[1:], *sums[1:]], step)

    patch.setattr(GaussianNoise, "add_to", add_to)


def the_biases_noise_reused(patch):
    def add_to(self, sums, step):
        ADD_NOISE(self, sums[:-1], step + 1)
        ADD_NOISE(self, sums[-1:], 0)

    patch.setattr(GaussianNoise, "add_to", add_to)


def one_row_in_every_batch(patch):
    draw = PoissonSampler.draw
    patch.setattr(
        PoissonSampler, "draw", lambda *args: torch.cat([draw(*args), torch.tensor([9])]).unique()
    )


def correlated_noise_at_the_scale_of_one_step(patch):
    def noise(plan, streams):
        deviation = plan.noise_multiplier * plan.clipping.norm
        return GaussianNoise(deviation, streams, partial(plan.mechanism.mixture, plan.schedule))

    patch.setattr(PrivacyPlan, "noise", noise)


def a_new_order_for_bisr(patch):
    patch.setattr(Bisr, "sampler", Shuffle.sampler)


def a_tree_charged_like_its_leaves(patch):
    patch.setattr(Tree, "exposure", Shuffle.exposure)


def a_filter_that_forgets(patch):
    patch.setattr(IndividualFilter, "charge", lambda self, own, ranks: None)


def clipping_by_row(patch):
    def total(self, batches, views, clipping, sizes):
        return self.engine.clipped_sum(batches, clipping, self.preconditioning.transforms)

    patch.setattr(PrivateGradient, "clipped_sum", total)
