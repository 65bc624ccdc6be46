"""Columns as hospitals write them give the result of clean ones, or a refusal by its cause."""

import csv
import datetime
import json
import math

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

import dpkfc
from dpkfc.data.source import Source
from dpkfc.data.spelling import date_of
from dpkfc.data.tables.cells import Cells
from dpkfc.data.tables.columns import Range
from tests.commands import config_of, data_of, result_of, run, train

RUN = "dataset=csv dataset.label=y privacy.accountant=rdp wandb.mode=disabled steps=40"


def cells_of(*texts, **options):
    return Cells(pa.array(texts, pa.large_string()), Source(**options))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[
            ("$1,956.61", 1956.61),
            ("$1,956", 1956),
            ("-$5", -5),
            ("12,50 €", 12.5),
            ("52.7%", 52.7),
        ],
        *[("72 kg", 72), ("5.4 mmol/L", 5.4), ("(5)", -5), ("($1.50)", -1.5), ("5-", -5)],
        *[("80+", 80), ("<3", 3), ("10+ years", 10), ("120/80", 120), ("13:45", 13.75)],
        *[("1:30 PM", 13.5), ("3 days 12:00:00", 3.5), ("2h 30m", 2.5), ("38+4", 38 + 4 / 7)],
        *[("5'6\"", 5.5), ("250 x10^9/L", 250), ("6.9 H", 6.9)],
        *[
            (x, math.nan)
            for x in ("3a", "10th", "1/2", "18-30", "(5", "25:61", "1 poor", "2020-01")
        ],
    ],
)
def test_a_dressed_number(text, value):
    assert cells_of(text).quantities[0] == pytest.approx(value, nan_ok=True)


@pytest.mark.parametrize(
    ("text", "day"),
    [
        *[("15-Mar-55", "1955-03-15"), ("15-Mar-20", "2020-03-15"), ("25/03/61", "1961-03-25")],
        *[("Mar-20", "2020-03-15"), ("2020-01", "2020-01-15"), ("March 1999", "1999-03-15")],
        *[("Mar-55", "1955-03-15"), ("03/2021", "2021-03-15"), ("2055-03-15", "2055-03-15")],
    ],
)
def test_a_month_or_a_short_year(text, day):
    assert date_of(cells_of(text).dates()[0]) == day


@given(st.lists(st.text("0123456789.,-+<()$%/: kgmar", max_size=9), min_size=1, max_size=6))
def test_a_cell_is_read_alike_in_any_company(texts):
    together = cells_of(*texts)
    for read in (lambda x: x.quantities, lambda x: x.dates()):
        alone = [read(cells_of(text))[0] for text in texts]
        np.testing.assert_array_equal(read(together)[together.codes], alone)


def test_a_code_for_a_missing_cell_may_be_dressed_too():
    values = Range(0, 9, blanks=(-999,)).values(cells_of("(999)", "-999 kg", "999-", "(9)"))
    np.testing.assert_array_equal(values, [np.nan, np.nan, np.nan, -9])


def patients(count=4000):
    draw = np.random.default_rng(0)
    age = draw.integers(18, 91, count)
    is_ill = draw.random(count) < 1 / (1 + np.exp((55 - age) / 7))
    return pd.DataFrame(
        {"age": age, "sex": draw.choice([*"FM"], count), "y": np.where(is_ill, "Y", "N")}
    )


def trained(frame, home, *options):
    home.mkdir(exist_ok=True)
    frame.to_csv(home / "t.csv", index=False)
    return train(home, RUN, [f"dataset.path={home / 't.csv'}"], *options)


def some(share, text):
    return lambda age, n: text if n % 20 < 20 * share else age


BORN = datetime.date(2021, 3, 15)
AGES = {  # how each is written, and the least AUC. That of the clean file is 0.94.
    "unknown": (some(0.15, "Unknown"), 0.9),
    "errors": (lambda age, n: ["None", "#DIV/0!"][n % 2] if n % 20 < 3 else age, 0.9),
    "negative code": (some(0.1, -999), 0.91),
    "positive code": (some(0.05, 999), 0.92),
    "top": (lambda age, n: "80+" if age >= 80 else age, 0.93),
    "money": (lambda age, n: f"${age * 37.5 + n % 9:,.2f}", 0.93),
    "percent": (lambda age, n: f"{age}.{n % 10}%", 0.93),
    "pressure": (lambda age, n: f"{age + 100}/{60 + n % 30}", 0.93),
    "time": (lambda age, n: f"{age // 4}:{age % 4 * 15 + n % 15:02}", 0.93),
    "month": (lambda age, n: f"{datetime.date(2000 + age // 12, 1 + age % 12, 1):%b-%y}", 0.93),
    "born": (
        lambda age, n: f"{BORN - datetime.timedelta(365 * int(age) + n % 365):%d-%b-%y}",
        0.93,
    ),
    "unit": (lambda age, n: f"{age} kg", 0.93),
    "owed": (lambda age, n: f"({55 - age})" if age < 55 else age - 55, 0.93),
}


@pytest.mark.filterwarnings("ignore:column")
@pytest.mark.parametrize("kind", AGES)
def test_a_column_keeps_what_it_says(tmp_path, kind):
    frame, (written, least) = patients(), AGES[kind]
    frame.insert(0, "age_at_diag", [written(x, n) for n, x in enumerate(frame.pop("age"))])
    # On all rows, since each way of writing a column holds out other ones.
    scores = dpkfc.load(trained(frame, tmp_path)).predict_proba(frame)[:, 1]
    assert roc_auc_score(frame.y == "Y", scores) > least


def test_values_that_only_look_like_codes_or_numbers_stay_what_they_are(tmp_path):
    draw = np.random.default_rng(0)
    columns = {
        "oxygen": draw.choice(range(92, 101), 4000, p=[0.05] * 5 + [0.2] * 3 + [0.15]),
        "change": draw.integers(-1, 2, 4000),
        "band": draw.choice(["<50", ">=50"], 4000),
        "stage": draw.choice(["1", "2", "3a", "3b"], 4000),
        "strength": draw.choice(["3", "4-", "4+", "5-"], 4000),
        "lab": [f"{n % 70 / 10} {'LH'[n % 70 > 34]}" for n in range(4000)],
    }
    roles = yaml.safe_load(
        (trained(patients().assign(**columns), tmp_path) / "roles.yaml").read_text()
    )
    assert "blanks" not in roles
    assert roles["categories"]["change"] == ["-1", "0", "1"]
    assert roles["categories"]["band"] == ["<50", ">=50"]
    assert sorted(roles["categories"]["stage"]) == ["1", "2", "3a", "3b"]
    assert sorted(roles["categories"]["strength"]) == ["3", "4+", "4-", "5-"]
    assert "lab" in roles["ranges"]


def test_several_units_are_refused(tmp_path, capsys):
    frame = patients().assign(
        weight=[f"{60 + n % 40} {'kg' if n % 3 else 'lbs'}" for n in range(4000)]
    )
    with pytest.raises(SystemExit, match="2"):
        trained(frame, tmp_path)
    assert "column weight has several units" in capsys.readouterr().err


def test_labels_in_several_spellings_are_two_classes(tmp_path):
    frame = patients()
    frame.loc[::2, "y"] = frame.y[::2].map({"Y": "yes", "N": "no"})
    result = result_of(trained(frame, tmp_path))
    assert (result["class_names"], result["test_auc"] > 0.93) == (["no", "yes"], True)


def test_a_small_table_gets_wide_ranges_and_a_dry_run_shows_them(tmp_path, capsys):
    draw = np.random.default_rng(0)
    frame = (
        pd.DataFrame(draw.normal(54, 9, (303, 12)).round()).add_prefix("x").assign(y=patients().y)
    )
    roles = yaml.safe_load((trained(frame, tmp_path) / "roles.yaml").read_text())
    assert len(roles["ranges"]) == 12
    assert all(frame[name].between(*ends).mean() > 0.9 for name, ends in roles["ranges"].items())
    run(tmp_path, RUN, [f"dataset.path={tmp_path / 't.csv'}"], "seed=1 dry_run=true")
    assert "likely to be found" in capsys.readouterr().out


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    frame, home = patients(), tmp_path_factory.mktemp("model")
    frame["CD4+"], frame["smokes"] = frame.age * 7, frame.y
    frame["seen"] = [f"{1 + x % 12:02}/{1 + x % 28:02}/{2000 + x // 5}" for x in frame.age]
    folder = trained(frame, home, f"dataset.day_first=false ledger_root={home / 'ledger'}")
    run(home, "task=export", [f"task.model={folder}", f"task.output={home / 'shipped'}"])
    return home / "shipped"


ROW = {"age": 60, "sex": "F", "CD4+": 420, "smokes": "N", "seen": "01/05/2012"}


def test_what_plainly_means_the_same_is_scored_alike_and_the_rest_is_marked(model, tmp_path):
    same = ROW | {"age": "60 years", "sex": "Female", "smokes": "No", "seen": 40913}
    rows = [ROW, same, ROW | {"sex": "X"}, ROW | {"age": 21_000, "CD4+": "cells"}]
    rows += [ROW | {"age": "60 yrs"}, ROW | {"age": "60 months"}]
    pd.DataFrame(rows).to_csv(tmp_path / "new.csv", index=False)
    paths = [f"task.model={model}", f"task.input={tmp_path / 'new.csv'}"]
    run(tmp_path, "task=predict", paths, [f"task.output={tmp_path / 'scores.csv'}"])
    with (tmp_path / "scores.csv").open() as file:
        scores = [*csv.DictReader(file)]
    assert scores[0] == scores[1]
    assert [row["unseen"] for row in scores] == ["", "", "sex", "age;cd4", "", "age"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (ROW | {"seen": "25/01/2012"}, "cannot have their month first"),
        ({name.replace("+", "-"): x for name, x in ROW.items()}, "the one that ends in"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(model, row, message):
    with pytest.raises(dpkfc.UsageError, match=message):
        dpkfc.load(model).predict(row)


def test_an_edited_schema_is_noticed(model, tmp_path):
    for path in model.iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    schema = json.loads((path := tmp_path / "schema.json").read_text())
    path.write_text(json.dumps(schema))
    assert dpkfc.load(tmp_path).classes == ["n", "y"]
    schema["encoder"]["columns"]["age"]["high"] += 1
    path.write_text(json.dumps(schema))
    with pytest.raises(dpkfc.UsageError, match="has been edited"):
        dpkfc.load(tmp_path)


@pytest.mark.parametrize("suffix", ["dta", "sav", "xpt", "xlsx"])
def test_the_files_of_statistics_packages_and_a_chosen_sheet(tmp_path, suffix):
    frame, path = patients(50), tmp_path / f"t.{suffix}"
    frame.loc[:1, "age"] = [0, 100]
    frame.to_csv(tmp_path / "t.csv", index=False)
    writer, coded = pytest.importorskip("pyreadstat"), frame.assign(sex=(frame.sex == "M") + 1)
    labels = {
        "variable_value_labels": {"sex": {1: "F", 2: "M"}, "age": {0: "newborn", 100: "oldest"}}
    }
    if suffix == "xlsx":
        with pd.ExcelWriter(path) as book:
            frame.head(3).to_excel(book, sheet_name="Notes")
            frame.to_excel(book, sheet_name="Visits", index=False)
    elif suffix == "xpt":
        writer.write_xport(frame, path)
    else:
        getattr(writer, f"write_{suffix}")(coded, path, **labels)
    roles = RUN, "dataset.ranges.age=[0,100] dataset.categories.sex=[F,M]"
    found = data_of(
        config_of(*roles, [f"dataset.path={path}"], ["dataset.sheet=visits"] * (suffix == "xlsx"))
    )
    assert (
        found.fingerprint
        == data_of(config_of(*roles, [f"dataset.path={tmp_path / 't.csv'}"])).fingerprint
    )


def test_doubts_about_many_columns_are_summed_up(tmp_path):
    frame = pd.DataFrame({f"x{n}": [f"a{n}b{m}" for m in range(200)] for n in range(40)})
    frame.assign(y=patients().y).to_csv(tmp_path / "t.csv", index=False)
    with pytest.warns(UserWarning, match="column") as caught:
        data_of(config_of(RUN, [f"dataset.path={tmp_path / 't.csv'}"]))
    assert (len(caught), "35 more columns" in str(caught[-1].message)) == (6, True)


@pytest.mark.parametrize(
    ("name", "codes"),
    [("ward", ["007", "7", "012", "12"]), ("dx", ["250.1", "250.10", "038.9", "38.9"])],
)
def test_codes_that_differ_in_their_zeros_stay_apart(tmp_path, name, codes):
    frame = patients().assign(age=50)
    frame[name] = np.where(frame.y == "Y", codes[0], codes[1])
    frame.loc[::5, name] = np.where(frame.y[::5] == "Y", codes[2], codes[3])
    folder = trained(frame, tmp_path)
    assert {*yaml.safe_load((folder / "roles.yaml").read_text())["categories"][name]} == {*codes}
    assert roc_auc_score(frame.y == "Y", dpkfc.load(folder).predict_proba(frame)[:, 1]) == 1
