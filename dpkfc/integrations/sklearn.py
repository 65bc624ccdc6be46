"""scikit-learn estimators that train and predict as `dataset=csv` does."""

import re
import secrets
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_array, check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from dpkfc import migrations
from dpkfc.data.source import Source
from dpkfc.data.spelling import word
from dpkfc.experiment.assembly.finding import find
from dpkfc.experiment.assembly.reading import read
from dpkfc.experiment.config.compose import Composer
from dpkfc.options import flatten
from dpkfc.shipping.inputs import batches_of
from dpkfc.shipping.model import finished_result, load
from dpkfc.tasks.train import carry_out
from dpkfc.terminal import quietly

__all__ = ["PrivateClassifier", "PrivateRegressor"]

migrations.alias_pickled_modules()

_LABEL = "dpkfc_label"
_READ_LABELS = "The set of labels, which was read from the rows without noise."
_PLAIN = re.compile(r"[\w<>=][\w <>=.-]*")


class _PrivateEstimator(BaseEstimator):  # type: ignore[misc]
    epsilon: float
    delta: float
    roles: Mapping[str, Any] | None
    options: Mapping[str, Any] | None
    random_state: int | None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        tags.non_deterministic = (self.options or {}).get("release") is not False
        return tags

    def _frame(self, rows: Any, reset: bool) -> pd.DataFrame:
        if not isinstance(rows, pd.DataFrame):
            rows = check_array(rows, dtype=None, ensure_all_finite="allow-nan", estimator=self)
        validate_data(self, rows, reset=reset, skip_check_array=True)
        names = getattr(self, "feature_names_in_", [f"x{n}" for n in range(rows.shape[1])])
        return pd.DataFrame(rows).set_axis(names, axis=1)

    def _targets(self, y: Any, frame: pd.DataFrame, dtype: str | None) -> NDArray[Any]:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        y = column_or_1d(check_array(y, ensure_2d=False, dtype=dtype, input_name="y"), warn=True)
        check_consistent_length(frame, y)
        if len(y) < 2:
            raise ValueError("nothing private can be learnt from one sample")
        return y

    def _train(
        self, frame: pd.DataFrame, y: NDArray[Any], overrides: Mapping[str, Any], *not_covered: str
    ) -> Self:
        point = {"dataset": "csv", "epsilon": float(self.epsilon), "delta": float(self.delta)}
        if self.random_state is not None:
            point |= {"seed": int(self.random_state)}
        if "budget" in (roles := dict(self.roles or {})) and "ledger" not in roles:
            raise ValueError(
                "a budget needs a named account, since scaled or chosen columns look like other "
                'people. Add one, as in roles={"budget": 4, "ledger": "visits"}.'
            )
        point |= flatten({"dataset": roles}) | dict(overrides)
        # The path only names the rows. It is new each time, so that they alone find their account.
        point |= {"dataset.path": f"{secrets.token_hex(8)}/data_frame", "dataset.label": _LABEL}
        point |= {"dataset.test_share": 0.0, "wandb.mode": "disabled"}
        reader = partial(read, frame=batches_of(frame.assign(**{_LABEL: y}), Source()))
        with tempfile.TemporaryDirectory() as home, quietly():
            config = Composer().config(point | {"output_root": home, **(self.options or {})})
            run = carry_out(config, lambda x: replace(find(x, reader), not_covered=not_covered))
            result, self.model_ = finished_result(run.folder.path), load(run.folder.path)
        self.statement_ = self.model_.statement
        self.epsilon_, self.epsilon_total_ = result["epsilon"], result["epsilon_total"]
        return self


class PrivateClassifier(ClassifierMixin, _PrivateEstimator):  # type: ignore[misc]
    """A differentially private logistic regression on a raw data frame.

    Each `fit` spends `epsilon` again, and is charged to the data's account in the ledger.

    Args:
        classes: the labels. Without them they are read from `y`, and are not protected.
        roles: the roles of columns, as in `{"ranges": {"age": [0, 100]}, "ignore": ["id"]}`. Any
            option of `dataset=csv` may stand here. Columns without a role are discovered.
        options: further keys of the command line, as in `{"model": "mlp"}`.
        random_state: seeds the starting weights. It seeds the noise only beside
            `options={"release": False}`, under which the guarantee does not hold.

    Attributes:
        model_: the trained `dpkfc.Model`.
        statement_: the privacy statement.
        epsilon_: what this fit has spent.
        epsilon_total_: what all fits and runs on this account have spent so far. A frame with
            other columns opens another account, unless you name one with `roles={"ledger": NAME}`.
    """

    def __init__(
        self,
        epsilon: float = 1.0,
        delta: float = 1e-5,
        classes: Sequence[Any] | None = None,
        roles: Mapping[str, Any] | None = None,
        options: Mapping[str, Any] | None = None,
        random_state: int | None = None,
    ) -> None:
        self.epsilon, self.delta, self.classes = epsilon, delta, classes
        self.roles, self.options, self.random_state = roles, options, random_state

    def fit(self, X: Any, y: Any) -> Self:  # noqa: N803
        """Train on all the rows. A row whose label is not in `classes` is left out."""
        y = self._targets(y, frame := self._frame(X, reset=True), None)
        check_classification_targets(y)
        self.classes_ = np.unique(y if self.classes is None else self.classes)
        if len(self.classes_) < 2:
            raise ValueError("there is only one class, and a classifier needs two or more")
        places = pd.Index(self.classes_).get_indexer(y)
        # The ledger knows a file's rows by their own labels. Those that are no plain words, or
        # that differ only in case, go by their places.
        names = [str(label) for label in self.classes_]
        if len({*map(word, names)}) < len(names) or not all(map(_PLAIN.fullmatch, names)):
            names = [*map(str, range(len(names)))]
        if not (kept := places >= 0).any():
            raise ValueError(
                f"no label in y is among classes={[*self.classes_.tolist()]}. Case counts here."
            )
        if left_out := int((~kept).sum()):
            warnings.warn(f"left out {left_out:,} rows whose label is not in classes", stacklevel=2)
        if self.classes is None:
            warnings.warn(
                "the labels are unprotected. State them with classes=[...].", stacklevel=2
            )
        labels = np.array(names)[places[kept]]
        doubts = [_READ_LABELS] if self.classes is None else []
        return self._train(frame[kept], labels, {"dataset.classes": names}, *doubts)

    def predict_proba(self, X: Any) -> NDArray[Any]:  # noqa: N803
        """Predict the probability of each of `classes_`."""
        check_is_fitted(self, "model_")
        return self.model_.predict_proba(self._frame(X, reset=False))

    def predict(self, X: Any) -> NDArray[Any]:  # noqa: N803
        """Predict the likeliest class."""
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]


class PrivateRegressor(RegressorMixin, _PrivateEstimator):  # type: ignore[misc]
    """A differentially private linear regression on a raw data frame.

    The arguments and attributes are those of `PrivateClassifier`, and each `fit` spends again.

    Args:
        target_range: the least and the greatest `y`. Without it, the range is discovered.
    """

    def __init__(
        self,
        epsilon: float = 1.0,
        delta: float = 1e-5,
        target_range: tuple[float, float] | None = None,
        roles: Mapping[str, Any] | None = None,
        options: Mapping[str, Any] | None = None,
        random_state: int | None = None,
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

    def predict(self, X: Any) -> NDArray[Any]:  # noqa: N803
        """Predict a number for each row."""
        check_is_fitted(self, "model_")
        return self.model_.predict(self._frame(X, reset=False))
