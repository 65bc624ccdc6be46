"""audit=membership: which of the real examples was a model trained on?"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Annotated, Any

import torch
from pydantic import PositiveInt
from torch import Tensor

from dpkfc.audit.attacks import likelihood_ratios, rates_at
from dpkfc.audit.canaries import auditor
from dpkfc.audit.findings import Finding, Rows
from dpkfc.audit.guessing import best_bound, guess
from dpkfc.audit.target import Target, claim_of, confidences, results
from dpkfc.data import Data, Split
from dpkfc.data.edits import Edit
from dpkfc.engine.batches import take
from dpkfc.errors import UsageError
from dpkfc.registry import audits, option

_QUALITIES = {"regression": "rmse", "segmentation": "dice"}
_AIMS = {"0.1%": 0.001, "1%": 0.01}
_GUESSED = 0.04


@dataclass(frozen=True)
class _Game:
    """Each model trains on a random half of the pool."""

    per_class: str
    pool: Split
    members: Tensor  # [models, units of the pool]
    models: list[Any]

    def by_unit(self, losses: Tensor) -> Tensor:
        """Average the losses of each user's rows."""
        if (owners := self.pool.owners) is None:
            return losses
        return owners.bincount(losses.cpu()) / owners.bincount()


@audits.register("membership")
def membership(
    target: Target,
    *,
    models: Annotated[int, option("each is attacked, with the others as shadows", ge=4)] = 16,
    per_class: Annotated[
        list[PositiveInt], option("examples a class that a model sees; [] is half of all")
    ] = [],  # noqa: B006
) -> Finding:
    """Train models on random halves of the data, and attack each by its losses and by LiRA."""
    data = target.data
    if per_class and (data.objective != "classification" or data.train.users is not None):
        raise UsageError("audit.per_class needs one label an example, and no users. Leave it out.")
    sizes: list[int | None] = [*dict.fromkeys(per_class)] or [None]
    games = [_game(target, data, size, models) for size in sizes]
    target.train(everyone := [model for game in games for model in game.models])
    tables: dict[str, Rows] = {"attacks": [], "classes": [], "roc": []}
    guesses = []
    for game in games:
        losses = (game.by_unit(target.losses(model, game.pool)) for model in game.models)
        found = torch.stack([*map(confidences, losses)])
        score = f"test_{_QUALITIES.get(data.objective, 'accuracy')}"
        quality = {score: fmean(result[score] for result in results(game.models))}
        attacks = {"loss": found, "LiRA": likelihood_ratios(found, game.members)}
        for name, scores in attacks.items():
            about = {"per_class": game.per_class, "attack": name}
            tables["attacks"].append(about | _rates(scores, game.members) | quality)
            tables["classes"] += [about | row for row in _by_class(scores, game, data)]
            tables["roc"] += [about | row for row in _roc(scores, game.members)]
            # The models are each other's shadows, so only one gives independent evidence.
            guesses += guess(scores[0], game.members[0], _GUESSED)
    bound = partial(best_bound, guesses, target.delta)
    return Finding(claim_of(everyone), bound, tables, ceiling=partial(bound, perfect=True))


def _game(target: Target, data: Data, per_class: int | None, count: int) -> _Game:
    train, rows = data.train, torch.arange(len(data.train))
    if per_class:
        order = torch.randperm(len(train), generator=auditor(target.seed, "pool"))
        of_each = (order[train.targets[order] == c][: 2 * per_class] for c in range(data.classes))
        rows = torch.cat([*of_each]).sort().values
    # Blanks fill every half up to one size, which six deviations make all but sure to be enough.
    pool = Split(take(train.inputs, rows), train.targets[rows], (train, rows), users=train.users)
    size = min(pool.units, math.ceil(pool.units / 2 + 3 * math.sqrt(pool.units)))
    if (target.batch_size or 0) > size:
        raise UsageError(
            f"batch_size={target.batch_size} is more than the {size} {pool.unit}s of each model in "
            f"this audit. Lower it{', or raise audit.per_class' if per_class else ''}."
        )
    members, models = [], []
    for role in (f"membership/{per_class}/{number}" for number in range(count)):
        coins = torch.rand(pool.units, generator=auditor(target.seed, role)) < 0.5
        members.append(coins & (coins.cumsum(0) <= size))
        kept = rows[members[-1] if pool.owners is None else members[-1][pool.owners]]
        models.append(target.model(role, Edit(kept, blanks=size - int(members[-1].sum()))))
    return _Game(str(per_class or "half of all"), pool, torch.stack(members), models)


def _rates(scores: Tensor, members: Tensor) -> dict[str, float]:
    true, false = rates_at(scores, members, torch.tensor([*_AIMS.values()], dtype=torch.float64))
    return {
        f"{kind}_at_{aim}": float(rates[index])
        for index, aim in enumerate(_AIMS)
        for kind, rates in (("tpr", true), ("fpr", false))
    }


def _by_class(scores: Tensor, game: _Game, data: Data) -> Iterator[dict[str, Any]]:
    labels = game.pool.targets
    has_classes = data.objective == "classification" and game.pool.users is None
    for label in labels.unique().tolist() if has_classes else []:
        members = game.members[:, labels == label]
        name = data.class_names[label] if data.class_names else str(label)
        about = {"class": name, "examples": float(members.sum() / len(members))}
        yield about | _rates(scores[:, labels == label], members)


def _roc(scores: Tensor, members: Tensor) -> Rows:
    true, false = rates_at(scores, members, torch.logspace(-5, 0, 81, dtype=torch.float64))
    points = dict.fromkeys(zip(false.tolist(), true.tolist(), strict=True))
    return [{"fpr": fpr, "tpr": tpr} for fpr, tpr in points]
