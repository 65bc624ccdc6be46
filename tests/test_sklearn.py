"""The scikit-learn estimators."""

import io
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, special
from sklearn.metrics import roc_auc_score
from sklearn.utils.estimator_checks import parametrize_with_checks

from dpkfc.integrations.sklearn import PrivateClassifier, PrivateRegressor
from tests.commands import run
from tests.tables import VISIT_COLUMNS, VISITS, visits, write_table

QUICK = {"privacy.accountant": "rdp", "epochs": 12}
# The checks have a few dozen rows, from which nothing private can be learnt.
WEAK = {"epsilon": 1000.0, "random_state": 0, "options": QUICK | {"release": False}}


def frame():
    return pd.read_csv(io.StringIO("\n".join([VISIT_COLUMNS, *visits()])))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks([PrivateClassifier(**WEAK), PrivateRegressor(**WEAK)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_a_raw_data_frame_is_fitted_and_each_fit_spends_again():
    rows = frame()
    x, y = rows.drop(columns="ill"), rows.ill.str.title()
    model = PrivateClassifier(3, classes=["No", "Yes"], roles={"ignore": ["id"]}, options=QUICK)
    assert model.fit(x, y).epsilon_total_ == pytest.approx(3, abs=0.01)
    assert roc_auc_score(y, model.predict_proba(x)[:, 1]) > 0.72
    assert set(model.predict(x)) <= {"No", "Yes"}
    assert (pickle.loads(pickle.dumps(model)).predict_proba(x) == model.predict_proba(x)).all()
    model.set_params(classes=None).fit(x[["Age"]][:2000], ["A unicorn", *y[1:2000]])
    assert model.epsilon_ <= 3 < 4 < model.epsilon_total_
    assert (model.classes_.tolist(), model.classes_.dtype) == (["No", "Yes"], "<U3")
    assert b"unicorn" not in pickle.dumps(model)


def test_a_regressor_finds_its_range():
    rows = frame()
    model = PrivateRegressor(3, options=QUICK | {"epochs": 100})
    assert (
        model.fit(rows[["Age", "ward"]], rows.weight).score(rows[["Age", "ward"]], rows.weight)
        > 0.85
    )


def test_a_fit_joins_the_account_of_the_file_and_is_never_seeded_unasked(tmp_path):
    """Ensembles set random_state on their clones by themselves."""
    run(tmp_path, VISITS, write_table(tmp_path / "v.csv", visits(), VISIT_COLUMNS), "epochs=2")
    rows = frame()
    model = PrivateClassifier(3, classes=["no", "yes"], options=QUICK, random_state=5)
    assert model.fit(rows.drop(columns="ill"), rows.ill).epsilon_total_ > 4


def test_a_fit_that_is_stored_already_loads_its_own_model(tmp_path):
    rows, options = frame(), QUICK | {"output_root": str(tmp_path)}
    fits = [PrivateRegressor(x, options=options).fit(rows[["Age"]], rows.weight) for x in (1, 8, 1)]
    assert [round(fit.epsilon_) for fit in fits] == [1, 8, 1]


@pytest.mark.parametrize("classes", [2, 3, None])
def test_the_coefficients_give_the_predictions(classes):
    x = np.random.default_rng(0).uniform([20, -1], [80, 3], (300, 2))
    rows = pd.DataFrame({"age": x[:, 0], "dose": x[:, 1], "sex": [*"fm"] * 150})
    roles = {"ranges": {"age": [0, 100], "dose": [-2, 3]}, "categories": {"sex": [*"fm"]}}
    terms = np.hstack([x, pd.get_dummies(rows.sex)])
    model = (PrivateClassifier if classes else PrivateRegressor)(**WEAK, roles=roles)
    model.options = model.options | {"model": "logreg"}
    model.fit(
        rows, np.array([*"cab"])[(rows.age // 30).astype(int) % classes] if classes else x[:, 0]
    )
    line = terms @ model.coef_.T + model.intercept_
    assert model.terms_ == ["age", "dose", "sex = f", "sex = m"]
    if classes:
        logits = np.hstack([0 * line, line]) if classes == 2 else line
        assert special.softmax(logits, 1) == pytest.approx(model.predict_proba(rows), abs=1e-5)
    else:
        assert line == pytest.approx(model.predict(rows), abs=1e-3)


@pytest.mark.parametrize("kind", ["boolean", "string", "category", "Int64", "int64[pyarrow]"])
def test_sparse_rows_a_random_state_and_labels_of_pandas(kind):
    x = np.random.default_rng(0).uniform(-1, 1, (200, 2)).clip(0)
    y = pd.Series((x[:, 0] > 0).astype(int)).astype(kind)
    model = PrivateClassifier(**WEAK | {"random_state": np.random.RandomState(0)})
    model.fit(sparse.csr_matrix(x), y)
    assert [*map(repr, model.classes_.tolist())] == [*map(repr, sorted(y.unique().tolist()))]
    assert roc_auc_score(x[:, 0] > 0, model.predict_proba(sparse.csr_matrix(x))[:, 1]) > 0.95
