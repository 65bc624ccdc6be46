"""PFL-DocVQA's attacks (Tito et al., arXiv 2312.10108), on documents that training never saw.

Each provider with several documents keeps half of them back, and a coin says whether the model
trains on the others. Both audits attack that one model.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpkfc.audit.attacks import rates_at
from dpkfc.audit.canaries import auditor
from dpkfc.audit.findings import Finding, Rows
from dpkfc.audit.guessing import best_bound, guess, score_rows
from dpkfc.audit.target import Target, claim_of, results
from dpkfc.data import Split
from dpkfc.data.edits import Edit
from dpkfc.data.types import Questions
from dpkfc.errors import UsageError
from dpkfc.registry import audits

_AIMS = {"1%": 0.01, "3%": 0.03, "10%": 0.1}
_FOLDS, _GUESSED = 3, 0.3


@dataclass(frozen=True)
class _Game:
    questions: Questions
    unseen: Split  # its users are the providers' numbers
    members: Tensor  # by those numbers
    model: Any

    def means(self, rows: Split, scores: dict[str, Tensor]) -> tuple[dict[str, Tensor], Tensor]:
        """Average scores by provider, and say which of those providers were trained on."""
        assert rows.owners is not None
        assert rows.users is not None
        owners, numbers = rows.owners, np.unique(rows.users).astype(np.int64)
        found = {name: owners.bincount(x) / owners.bincount() for name, x in scores.items()}
        if min(int((members := self.members[numbers]).sum()), int((~members).sum())) < _FOLDS:
            raise UsageError("this audit needs more providers with several documents each.")
        return found, members


def _game(target: Target) -> _Game:
    train, questions = target.data.train, target.data.questions
    if questions is None or train.owners is None:
        raise UsageError("this audit asks about providers' documents. Use it with dataset=docvqa.")
    coins, owners = auditor(target.seed, "provider"), train.owners
    both = torch.stack([owners, questions.documents(train)])
    pairs, documents = both.unique(dim=1, return_inverse=True)
    counts = pairs[0].bincount()
    places = torch.arange(pairs.shape[1]) - (counts.cumsum(0) - counts)[pairs[0]]
    is_unseen = (places % 2 == 1)[documents]
    members = (torch.rand(len(counts), generator=coins) < 0.5) | (counts == 1)
    edit = Edit((members[owners] & ~is_unseen).nonzero()[:, 0], blanks=int((~members).sum()))
    unseen = replace(train.rows(is_unseen), users=owners[is_unseen].numpy().astype(np.uint64))
    target.train([model := target.model("provider", edit)])
    return _Game(questions, unseen, members, model)


@audits.register("provider")
def provider(target: Target) -> Finding:
    """Tell from its answers about unseen documents which providers a model was trained on."""
    from sklearn.cluster import KMeans
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.model_selection import cross_val_predict

    game = _game(target)
    after, before = (target.answers(model, game.unseen) for model in (game.model, None))
    changes = {f"change in {name}": after[name] - before[name] for name in after}
    found, members = game.means(game.unseen, after | changes)
    quality = torch.stack([found["exact_match"], found["anls"]], 1)
    clusters = KMeans(min(2, len(quality.unique(dim=0))), n_init=10, random_state=0).fit(quality)
    is_better = torch.from_numpy(clusters.labels_ == clusters.cluster_centers_.sum(1).argmax())
    forest = RandomForestClassifier(class_weight="balanced", random_state=0)
    features = torch.stack([*found.values()], 1).numpy()
    learnt = cross_val_predict(forest, features, members.numpy(), cv=_FOLDS, method="predict_proba")
    chances = torch.from_numpy(learnt[:, 1])
    attacks = {
        "two clusters": (quality.sum(1), is_better),
        "random forest": (chances, chances > 0.5),
    }
    rows = [{"attack": name} | _rates(*x, members) for name, x in attacks.items()]
    # The forest has seen other providers' coins, so the bound rests on a score that has not.
    scores = {name: x for name, (x, _) in attacks.items()}
    scores["answers"] = quality.sum(1) - 1e-3 * found["change in loss"]  # the loss breaks ties
    return _finding(target, game, rows, scores, "answers", members)


@audits.register("memorisation")
def memorisation(target: Target) -> Finding:
    """Hide the provider's name in unseen documents, ask for it, and compare members with others."""
    game = _game(target)
    if not len(hidden := game.questions.without_names(game.unseen)):
        raise UsageError("no question asks for a provider's name. Set dataset.name_question.")
    found, members = game.means(hidden, target.answers(game.model, hidden))
    rows = [
        {"providers": name, "count": int(group.sum())}
        | {key: float(x[group].mean()) for key, x in found.items()}
        for name, group in (("trained on", members), ("left out", ~members))
    ]
    scores = {"hidden name": found["anls"] - 1e-3 * found["loss"]}  # the loss breaks ties
    return _finding(target, game, rows, scores, "hidden name", members)


def _rates(scores: Tensor, verdicts: Tensor, members: Tensor) -> dict[str, float]:
    aims = torch.tensor([*_AIMS.values()], dtype=torch.float64)
    true, _ = rates_at(scores[:, None], members[:, None], aims)
    balanced = (verdicts[members].double().mean() + (~verdicts[~members]).double().mean()) / 2
    at_aims = {f"tpr_at_{aim}": float(rate) for aim, rate in zip(_AIMS, true, strict=True)}
    return {"balanced_accuracy": float(balanced)} | at_aims


def _finding(
    target: Target, game: _Game, rows: Rows, scores: dict[str, Tensor], fair: str, members: Tensor
) -> Finding:
    quality = {"test_anls": results([game.model])[0].get("test_anls")}
    tables = {"attacks": [row | quality for row in rows], "scores": score_rows(scores, members)}
    bound = partial(best_bound, guess(scores[fair], members, _GUESSED), target.delta)
    return Finding(claim_of([game.model]), bound, tables, ceiling=partial(bound, perfect=True))
