"""The scikit-learn estimators."""

import io
import pickle

import pandas as pd
import pytest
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
