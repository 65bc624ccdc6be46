"""scikit-learn estimators that train and predict as `dataset=csv` does."""

import re
import secrets
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_array, check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from dpkfc import migrations
from dpkfc.data.holdout import key_of
from dpkfc.data.source import Source
from dpkfc.data.spelling import MISSING, word
from dpkfc.data.tables.frames import batches_of
from dpkfc.experiment.assembly.finding import find
from dpkfc.experiment.assembly.reading import read
from dpkfc.experiment.config.compose import Composer
from dpkfc.models.effects import Effects, effects_of
from dpkfc.options import flatten
from dpkfc.shipping.line import Line, line_of
from dpkfc.shipping.model import finished_result, load
from dpkfc.tasks.train import carry_out
from dpkfc.terminal import quietly

__all__ = ["PrivateClassifier", "PrivateRegressor"]

migrations.alias_pickled_modules()

Seed = int | np.random.RandomState | None
_LABEL = "dpkfc_label"
_PLAIN = re.compile(r"[\w<>=][\w <>=.-]*")


class _PrivateEstimator(BaseEstimator):  # type: ignore[misc]
    epsilon: float
    delta: float | None
    roles: Mapping[str, Any] | None
    options: Mapping[str, Any] | None
    random_state: Seed

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.sparse = True
        tags.non_deterministic = (self.options or {}).get("release") is not False
        return tags

    @property
    def terms_(self) -> list[str]:
        """The number or the category that each entry of `coef_` belongs to."""
        return self._line().terms

    @property
    def effects_(self) -> Effects:
        """Each column's curve, and the strongest pairs."""
        check_is_fitted(self, "model_")
        if not (effects := effects_of(self.model_.module, self.model_.schema)):
            raise AttributeError("only model=additive has curves")
        for pair in effects.pairs:
            pair.output = pair.output.replace(_LABEL, "y")
        effects.outputs = [name.replace(_LABEL, "y") for name in effects.outputs]
        return effects

    def _line(self) -> Line:
        check_is_fitted(self, "model_")
        if not (line := line_of(self.model_)):
            raise AttributeError(
                "only a line has coefficients. Fit one with options={'model': 'logreg'}, or read "
                "this model's curves from effects_."
            )
        return line

    def _frame(self, rows: Any, reset: bool) -> pd.DataFrame:
        if not isinstance(rows, pd.DataFrame):
            rows = rows.toarray() if issparse(rows) else rows
            rows = check_array(rows, dtype=None, ensure_all_finite="allow-nan", estimator=self)
        validate_data(self, rows, reset=reset, skip_check_array=True)
        names = getattr(self, "feature_names_in_", [f"x{n}" for n in range(rows.shape[1])])
        return pd.DataFrame(rows).set_axis(names, axis=1)

    def _targets(self, y: Any, frame: pd.DataFrame, dtype: str | None) -> NDArray[Any]:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        if isinstance(y, pd.Series | pd.api.extensions.ExtensionArray):
            if pd.isna(y).any():
                raise ValueError("y contains NaN. Leave out the rows that have no label.")
            y = pd.Series(y.tolist()).to_numpy()  # scikit-learn takes pandas' truths for floats
        y = column_or_1d(check_array(y, ensure_2d=False, dtype=dtype, input_name="y"), warn=True)
        check_consistent_length(frame, y)
        if len(y) < 2:
            raise ValueError("nothing private can be learnt from one sample")
        return y

    def _train(self, frame: pd.DataFrame, y: NDArray[Any], overrides: Mapping[str, Any]) -> Self:
        point = {"dataset": "csv", "epsilon": float(self.epsilon)}
        if self.delta is not None:
            point |= {"delta": float(self.delta)}
        if isinstance(self.random_state, np.random.RandomState):
            point |= {"seed": int(self.random_state.randint(2**31))}
        elif self.random_state is not None:
            point |= {"seed": int(self.random_state)}
        point |= flatten({"dataset": dict(self.roles or {})}) | dict(overrides)
        # The path only names the rows. It is new each time, so that they alone find their account.
        point |= {"dataset.path": f"{secrets.token_hex(8)}/data_frame", "dataset.label": _LABEL}
        point |= {"dataset.test_share": 0.0, "wandb.mode": "disabled"}
        reader = partial(read, frame=batches_of(frame.assign(**{_LABEL: y}), Source()))
        with tempfile.TemporaryDirectory() as home, quietly():
            config = Composer().config(point | {"output_root": home, **(self.options or {})})
            run = carry_out(config, partial(find, reader=reader))
            result, self.model_ = finished_result(run.folder.path), load(run.folder.path)
        self.statement_ = self.model_.statement
        self.epsilon_, self.epsilon_total_ = result["epsilon"], result["epsilon_total"]
        return self


class PrivateClassifier(ClassifierMixin, _PrivateEstimator):  # type: ignore[misc]
    """A differentially private classifier, of curves and pairs, on a raw data frame.

    Each `fit` spends `epsilon` again, and is charged to the data's account in the ledger.

    Args:
        delta: None follows the noisy count of the rows.
        classes: the labels. Without them, a part of epsilon pays to find the common ones.
        roles: the roles of columns, as in `{"ranges": {"age": [0, 100]}, "ignore": ["id"]}`. Any
            option of `dataset=csv` may stand here. Columns without a role are discovered.
        options: further keys of the command line, as in `{"model": "mlp"}`.
        random_state: seeds the starting weights. It seeds the noise only beside
            `options={"release": False}`, under which the guarantee does not hold.

    Attributes:
        model_: the trained `dpkfc.Model`.
        effects_: what each column, and each of the strongest pairs, adds to the log odds.
        coef_, intercept_: under `options={"model": "logreg"}`, the log odds, or each class's logit,
            in the units of the columns. They hold for complete rows within their ranges, and
            `terms_` names the entries of `coef_`.
        statement_: the privacy statement.
        epsilon_: what this fit has spent.
        epsilon_total_: what all fits and runs on these people have spent so far.
    """

    _columns: Any = slice(None)  # the place of each of `classes_` among the model's

    def __init__(
        self,
        epsilon: float = 1.0,
        delta: float | None = None,
        classes: Sequence[Any] | None = None,
        roles: Mapping[str, Any] | None = None,
        options: Mapping[str, Any] | None = None,
        random_state: Seed = None,
    ) -> None:
        self.epsilon, self.delta, self.classes = epsilon, delta, classes
        self.roles, self.options, self.random_state = roles, options, random_state

    def fit(self, X: Any, y: Any) -> Self:  # noqa: N803
        """Train on all the rows. A row whose label is not in `classes` is left out."""
        y = self._targets(y, frame := self._frame(X, reset=True), None)
        check_classification_targets(y)
        labels = np.unique(y if self.classes is None else self.classes)
        if len(labels) < 2:
            raise ValueError("there is only one class, and a classifier needs two or more")
        places, names = pd.Index(labels).get_indexer(y), [*map(_name_of, labels)]
        if len({*names}) < len(names):
            if self.classes is None:
                raise ValueError("some labels differ only in case. State them with classes=[...].")
            names = [*map(str, range(len(names)))]
        if not (kept := places >= 0).any():
            raise ValueError(
                f"no label in y is among classes={[*labels.tolist()]}. Case counts here."
            )
        if left_out := int((~kept).sum()):
            warnings.warn(f"left out {left_out:,} rows whose label is not in classes", stacklevel=2)
        is_paid = self.classes is None and (self.options or {}).get("release") is not False
        stated = {} if is_paid else {"dataset.classes": names}
        self._train(frame[kept], np.array(names)[places[kept]], stated)
        found = self.model_.classes or []
        known = [name for name in names if name in found]
        self.classes_ = labels[[*map(names.index, known)]]
        if labels.dtype.kind in "SU":  # whose width is that of the longest label, found or not
            self.classes_ = np.array(self.classes_.tolist())
        self._columns = [*map(found.index, known)]
        if len(known) == 1:  # it, against the rest
            self.classes_, self._columns = np.array([*self.classes_, found[1]], object), [0, 1]
        return self

    @property
    def coef_(self) -> NDArray[Any]:
        """The slopes, as an array of shape (1, terms) or (classes, terms)."""
        return self._by_class(self._line().slopes)

    @property
    def intercept_(self) -> NDArray[Any]:
        """The intercept, or one for each of more than two classes."""
        return self._by_class(self._line().intercepts)

    def _by_class(self, values: NDArray[Any]) -> NDArray[Any]:
        values = values[self._columns]
        return np.diff(values, axis=0) if len(values) == 2 else values

    def predict_proba(self, X: Any) -> NDArray[Any]:  # noqa: N803
        """Predict the probability of each of `classes_`."""
        check_is_fitted(self, "model_")
        return self.model_.predict_proba(self._frame(X, reset=False))[:, self._columns]

    def predict(self, X: Any) -> NDArray[Any]:  # noqa: N803
        """Predict the likeliest class."""
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]


class PrivateRegressor(RegressorMixin, _PrivateEstimator):  # type: ignore[misc]
    """A differentially private regression, of curves and pairs, on a raw data frame.

    The arguments and attributes are those of `PrivateClassifier`, and each `fit` spends again.

    Args:
        target_range: the least and the greatest `y`. Without it, the range is discovered.
    """

    def __init__(
        self,
        epsilon: float = 1.0,
        delta: float | None = None,
        target_range: tuple[float, float] | None = None,
        roles: Mapping[str, Any] | None = None,
        options: Mapping[str, Any] | None = None,
        random_state: Seed = None,
    ) -> None:
        self.epsilon, self.delta, self.target_range = epsilon, delta, target_range
        self.roles, self.options, self.random_state = roles, options, random_state

    def fit(self, X: Any, y: Any) -> Self:  # noqa: N803
        """Train on all the rows."""
        y = self._targets(y, frame := self._frame(X, reset=True), "numeric")
        overrides: dict[str, Any] = {"dataset.objective": "regression"}
        if self.target_range is not None:
            overrides[f"dataset.ranges.{_LABEL}"] = [*map(float, self.target_range)]
        return self._train(frame, y, overrides)

    @property
    def coef_(self) -> NDArray[Any]:
        """The slope of each of `terms_`."""
        return self._line().slopes[0]

    @property
    def intercept_(self) -> float:
        """The prediction where each term is 0."""
        return float(self._line().intercepts[0])

    def predict(self, X: Any) -> NDArray[Any]:  # noqa: N803
        """Predict a number for each row."""
        check_is_fitted(self, "model_")
        return self.model_.predict(self._frame(X, reset=False))


def _name_of(label: Any) -> str:
    """Write a label as a word that the reader takes as it is, whatever the other labels are."""
    name = word(str(label))
    is_plain = _PLAIN.fullmatch(name) and name not in (*MISSING, "none")
    return name if is_plain else f"label_{key_of(str(label)):x}"
