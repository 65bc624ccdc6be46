"""Ensembles over several synthetic sets (Raisa and Honkela, arXiv 2402.03985)."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dpkfc.checks import require_count
from dpkfc.errors import UsageError


@dataclass(frozen=True)
class Decomposition:
    """Splits the squared error, or the Brier score, of an ensemble: floor + variance / sets.

    Attributes:
        error: of the ensemble as it is.
        floor: what no number of sets removes: the squared bias, the privacy noise of the one
            release, and the outcome's own variance.
        variance: of one member's prediction.
        model_variance: the part of it that sets from one draw of the generator have too, and
            `synthetic_variance` the rest. They are None unless the sets' draws were named.
    """

    error: float
    floor: float
    variance: float
    model_variance: float | None = None
    synthetic_variance: float | None = None

    def error_at(self, sets: int) -> float:
        """Predict the error of an ensemble over so many sets, each from a draw of its own."""
        require_count("sets", sets)
        return self.floor + self.variance / sets


class Ensemble:
    """Fits a copy of a scikit-learn estimator to each synthetic set, and averages them.

    Example:
        >>> import dpkfc, numpy as np
        >>> from sklearn.tree import DecisionTreeRegressor
        >>> draw = np.random.default_rng(0)
        >>> sets = [(x, x[:, 0] + draw.normal(size=200)) for x in draw.normal(size=(5, 200, 1))]
        >>> ensemble = dpkfc.Ensemble(DecisionTreeRegressor()).fit(sets[:4])
        >>> parts = ensemble.decompose(*sets[4])
        >>> parts.error_at(16) < parts.error < parts.error_at(1)
        True
    """

    def __init__(self, estimator: Any) -> None:
        self.estimator, self.members_ = estimator, list[Any]()

    def fit(self, sets: Iterable[tuple[Any, Any]]) -> "Ensemble":
        """Fit one member to each (inputs, outcomes)."""
        from sklearn.base import clone, is_classifier

        self.members_ = [clone(self.estimator).fit(*pair) for pair in sets]
        if not self.members_:
            raise UsageError("an ensemble needs at least one set")
        self.classes_ = None
        if is_classifier(self.estimator):
            self.classes_ = np.unique(np.concatenate([x.classes_ for x in self.members_]))
        return self

    def predict(self, inputs: Any) -> Any:
        """Predict the mean of the members' numbers, or the class of the highest mean chance."""
        mean = self._each(inputs).mean(0)
        return mean[:, 0] if self.classes_ is None else self.classes_[mean.argmax(1)]

    def predict_proba(self, inputs: Any) -> Any:
        """Predict the mean of the members' probabilities, in the order of `classes_`."""
        if self.members_ and self.classes_ is None:
            raise UsageError("a regression has no probabilities. Use predict.")
        return self._each(inputs).mean(0)

    def decompose(
        self, inputs: Any, outcomes: Any, draws: Sequence[Any] | None = None
    ) -> Decomposition:
        """Split the error on labelled rows. If those are real, the result is not private.

        `draws` names each set's draw of the generator, where each draw has equally many sets.
        """
        each, truth = self._each(inputs), np.asarray(outcomes).reshape(-1, 1)
        if self.classes_ is not None:  # as in the Brier score, two classes count once
            each, truth = (
                x[..., len(self.classes_) == 2 :] for x in (each, truth == self.classes_)
            )
        groups = np.unique(range(len(each)) if draws is None else draws, return_inverse=True)[1]
        sizes = np.bincount(groups)
        if len(groups) != len(each) or len(sizes) < 2 or len({*sizes}) > 1:
            raise UsageError("this needs sets from two draws or more, and equally many from each")
        grouped = each[groups.argsort(kind="stable")].reshape(len(sizes), sizes[0], *each.shape[1:])
        error = float(np.square(each.mean(0) - truth).sum(1).mean())
        between = float(grouped.mean(1).var(0, ddof=1).sum(1).mean())
        floor = error - between / len(sizes)
        if sizes[0] == 1:
            return Decomposition(error, floor, between)
        within = float(grouped.var(1, ddof=1).sum(2).mean())
        apart = between - within / int(sizes[0])
        return Decomposition(error, floor, within + apart, within, apart)

    def _each(self, inputs: Any) -> Any:
        """[members, rows, outputs]. A class that a set lacks has no chance in its member."""
        if not self.members_:
            raise UsageError("call fit first")
        if (classes := self.classes_) is None:
            return np.stack([np.reshape(x.predict(inputs), (-1, 1)) for x in self.members_])
        return np.stack(
            [x.predict_proba(inputs) @ (x.classes_[:, None] == classes) for x in self.members_]
        )
