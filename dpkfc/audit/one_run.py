"""audit=one_run: many canaries in one run (Steinke et al., arXiv 2305.08846)."""

from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any

import torch
from torch import Tensor

from dpkfc.audit.canaries import Examples, audited_training, auditor, divisor_of, synthetic
from dpkfc.audit.findings import Finding, claim_of
from dpkfc.audit.guessing import best_bound, guess, score_rows
from dpkfc.audit.target import Target
from dpkfc.data import Split
from dpkfc.engine.batches import (
    Batch,
    Fetch,
    LossFn,
    even_slices,
    example_losses,
    fetched,
    trainable_parameters,
)
from dpkfc.engine.independence import evaluating
from dpkfc.engine.views import View
from dpkfc.errors import UsageError
from dpkfc.privacy.streams import Streams
from dpkfc.registry import audits, option
from dpkfc.training.steps import PrivateTraining, Training

_NUDGE = 1e-2  # the length of a finite difference in the weights


@audits.register("one_run")
def one_run(
    target: Target,
    *,
    canaries: Annotated[int, option("they take the places of as many rows or users", ge=2)] = 500,
    guessed: Annotated[float, option("the share of them that is guessed", gt=0, le=1)] = 0.2,
) -> Finding:
    """Put a random half of the canaries into one run, and guess which they were."""
    data = target.data
    if canaries > (units := data.train.units):
        raise UsageError(
            f"audit.canaries={canaries} is more than the {units} {data.train.unit}s. Lower it."
        )
    streams, examples = Streams.create(target.seed), synthetic(target, "white", canaries)
    planted = _Planted(target.seed, target.prepare(), data.train, examples.to(target.device))
    training = audited_training(target, streams)
    watcher = _Watcher(training, planted, target.loss)
    training.optimizer.register_step_pre_hook(watcher.score_step)
    at_first = watcher.losses()
    target.fit(training, planted.fetch)

    scores = {"white-box": watcher.scores, "black-box": at_first - watcher.losses()}
    included = planted.included
    tries = [(name, g) for name, values in scores.items() for g in guess(values, included, guessed)]
    tables = {
        "attacks": [{"attack": n, "guesses": g.count, "correct": g.correct} for n, g in tries],
        "scores": score_rows(scores, included),
    }
    bound = partial(best_bound, [g for _, g in tries], target.delta)
    return Finding(claim_of(training), bound, tables, ceiling=partial(bound, perfect=True))


class _Planted:
    """The data set, in which all rows of a canary's unit hold that canary, or else blanks."""

    def __init__(self, seed: int, real: Fetch, rows: Split, canaries: Examples) -> None:
        coins, count, size = auditor(seed, "one_run"), len(canaries), rows.units
        self.canaries, self._real = canaries, real
        self.included = torch.rand(count, generator=coins) < 0.5
        self._slots = torch.full((size,), -1)
        self._slots[torch.randperm(size, generator=coins)[:count]] = torch.arange(count)
        if rows.owners is not None:
            self._slots = self._slots[rows.owners]

    def fetch(self, indices: Tensor, with_canaries: bool = True) -> tuple[Batch, Batch]:
        slots, (inputs, labels) = self._slots[indices], self._real(indices)
        present = (slots >= 0) & self.included[slots] & with_canaries
        canaries = self.canaries[slots[present]]
        mixed = Examples(
            _put(inputs, present, canaries.inputs), _put(labels, present, canaries.labels)
        )
        return mixed.weighted(((slots < 0) | present).float())


def _put(batch: Any, rows: Tensor, values: Any) -> Any:
    if isinstance(batch, Mapping):
        return {key: _put(tensor, rows, values[key]) for key, tensor in batch.items()}
    return batch.index_put((rows.to(batch.device),), values.to(batch))


class _Watcher:
    """Sees every noisy sum, and knows all rows but the canaries'."""

    def __init__(self, training: Training, planted: _Planted, loss: LossFn) -> None:
        self._training, self._planted, self._loss = training, planted, loss
        self._limit = training.physical_batch_size
        parts = even_slices(len(planted.canaries), self._limit)
        self._canaries = [planted.canaries[part] for part in parts]
        self.scores = torch.zeros(len(planted.canaries), dtype=torch.float64)

    @torch.no_grad()
    def losses(self) -> Tensor:
        with evaluating(model := self._training.model):
            each = [example_losses(model, self._loss, c.inputs, c.labels) for c in self._canaries]
        return torch.cat(each).cpu().double()

    def score_step(self, *hook: Any) -> None:
        """Adds <clip(P g), r> = w <g, P r>, where r is the noisy sum less the known rows' part."""
        training, parameters = self._training, trainable_parameters(self._training.model)
        size, weights = divisor_of(training), torch.ones(())
        rest = {name: p.grad * size for name, p in parameters.items() if p.grad is not None}
        if isinstance(training, PrivateTraining):
            batch = training.gradient.rows(training.steps_taken - 1)
            others = fetched(partial(self._planted.fetch, with_canaries=False), batch, self._limit)
            known = training.unprotected_sum(others, training.gradient.roster.sizes(batch))
            rest = {name: total - known.gradients[name] for name, total in rest.items()}
            rest = training.gradient.preconditioning.apply(rest)
            own = training.unprotected_sum(c.weighted(torch.ones(len(c))) for c in self._canaries)
            weights = training.plan.clipping.weights(own.norms).cpu()
        length = float(torch.stack([part.norm() for part in rest.values()]).norm())
        if length > 0:
            ends = []
            for nudge in (_NUDGE, -_NUDGE):
                moved = View(shifts={parameters[n]: nudge / length * x for n, x in rest.items()})
                with moved.shifted():
                    ends.append(self.losses())
            self.scores += weights * (ends[0] - ends[1]) * length / (2 * _NUDGE)
