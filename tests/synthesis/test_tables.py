import re

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dpkfc
from dpkfc.data.source import Source, Written
from dpkfc.data.tables.columns import Columns, Range
from dpkfc.experiment.assembly import discovery
from dpkfc.experiment.assembly.assemble import assemble
from dpkfc.experiment.assembly.reading import read
from dpkfc.releases.synthesis.cells import Coding
from dpkfc.releases.synthesis.writing import Writer
from tests.audit.audits import audit
from tests.commands import config_of, folders, result_of, run, train
from tests.tables import patients, stays, write_table

QUICK = "wandb.mode=disabled privacy.accountant=rdp"
STATED = (
    "dataset=csv dataset.ranges.age=[0,100] dataset.formats.age=0 "
    "dataset.categories.ward=[east,west] dataset.categories.ill=[no,yes] dataset.discover=false"
)


def raw_file(path, count=4000):
    """As a German spreadsheet saves it. A dose is higher in the west, and is often missing."""
    draw = np.random.default_rng(0)
    ward = draw.choice(["East Wing", "WEST", "=1+1"], count)
    days = pd.Timestamp("2021-01-01") + pd.to_timedelta(draw.integers(700, size=count), "D")
    dose = draw.uniform(1, 2, count) + 2 * (ward == "WEST")
    columns = {
        "Name": [f"n{x}" for x in range(count)],
        "Age (years)": draw.integers(20, 90, count),
        "Ward": ward,
        "Dose": np.where(draw.random(count) < 0.2, np.nan, dose),
        "Seen": days.strftime("%d.%m.%Y"),
        "Site": "Bonn",
        "Zip": draw.choice(["02139", "10001"], count),
    }
    pd.DataFrame(columns).to_csv(
        path, sep=";", decimal=",", float_format="%.2f", na_rep="n/a", index=False
    )
    return [f"dataset.path={path}"]


@pytest.mark.slow
@pytest.mark.parametrize("model", ["marginals", "mixture steps=300 batch_size=1000"])
def test_a_raw_file_gives_sets_that_are_written_like_it(tmp_path, capsys, model):
    output = tmp_path / "twins"
    command = (
        f"task=synthesize dataset=csv task.sets=2 epsilon=30 dataset.test_share=0 model={model}",
        QUICK,
        raw_file(tmp_path / "a.csv"),
    )
    folder = train(tmp_path, *command, [f"task.output={output}"])
    assert sorted(x.name for x in output.iterdir()) == [
        "privacy.md",
        "schema.json",
        "set1.csv",
        "set2.csv",
    ]
    header, *lines = (output / "set1.csv").read_text().splitlines()
    assert header == "Name;Age (years);Ward;Dose;Seen;Site;Zip"
    assert len(lines) == result_of(folder)["subject"]["noisy_rows"] == pytest.approx(4000, abs=30)
    row = r";\d\d;(East Wing|WEST|'=1\+1);(\d,\d\d|n/a);\d\d\.\d\d\.202\d;Bonn;(02139|10001)"
    assert sum(not re.fullmatch(row, line) for line in lines) == 0
    made = pd.read_csv(output / "set2.csv", sep=";", decimal=",")
    assert made.Dose.isna().mean() == pytest.approx(0.2, abs=0.04)
    assert made.Dose[made.Ward == "WEST"].mean() - made.Dose[made.Ward != "WEST"].mean() > 1.6
    assert "are empty: Name" in capsys.readouterr().err
    assert "not private" in (folder / "comparison.html").read_text()
    assert "the columns' roles that were not stated" in (output / "privacy.md").read_text()

    run(tmp_path, "task=export", [f"task.model={folder}", f"task.output={tmp_path / 'generator'}"])
    run(
        tmp_path,
        "task=sample",
        [f"task.model={tmp_path / 'generator'}", f"task.output={tmp_path / 'more'}"],
    )
    further = (tmp_path / "more" / "set1.csv").read_text().splitlines()[1:]
    assert (len(further), further != lines) == (len(lines), True)
    frame = dpkfc.load(tmp_path / "generator").sample(200)
    assert (frame["Age (years)"].dtype, frame.Dose.dtype) == (np.int64, np.float64)
    assert {*frame.Ward} == {"East Wing", "WEST", "=1+1"}
    run(tmp_path, *command, [f"task.output={output}"])
    assert result_of(folder)["ledger"]["runs"] == 1
    with pytest.raises(SystemExit):
        run(tmp_path, *command, "seed=1", [f"task.output={output}"])
    assert "is in use" in capsys.readouterr().err
    assert len(folders(tmp_path)) == 1


@pytest.mark.parametrize(
    ("first", "options", "message"),
    [
        ("Alice Smith,47,north", "", "seems to lack a header"),
        ("Alice Smith,unknown,east", "", "seems to lack a header"),
        ("name,age,ward", "dataset.ranges.age=[0,99] dataset.formats.age=0.00", "Quote it"),
    ],
)
def test_what_would_be_published_wrongly_is_refused(tmp_path, capsys, first, options, message):
    (path := tmp_path / "a.csv").write_text(first + "\nBob,50,east" * 500)
    with pytest.raises(SystemExit):
        run(tmp_path, "task=synthesize dataset=csv", QUICK, options, [f"dataset.path={path}"])
    assert message in capsys.readouterr().err
    assert not folders(tmp_path)


def test_one_rows_spelling_is_never_copied(tmp_path):
    rows = ["0,50.123456,0.5,EAST,YES", *patients(3000)]
    command = "task=synthesize dataset=csv dataset.ignore=[id]", QUICK
    folder = train(tmp_path, *command, write_table(tmp_path / "a.csv", rows))
    shared = "".join(path.read_text() for path in (folder / "sets").iterdir())
    assert "east" in shared
    assert not re.search(r"EAST|YES|\.\d{6},", (folder / "sets" / "set1.csv").read_text())
    assert "EAST" not in shared


@given(
    st.integers(-50, 50),
    st.integers(1, 400),
    st.sampled_from(["0", "0.0", "0.000"]),
    st.integers(1, 12),
)
def test_a_written_number_has_the_code_that_it_was_drawn_from(low, span, form, bins):
    role = Range(low, low + span)
    writer = Writer(Columns({"x": role}), Source(written=(Written("x", "x", format=form),)))
    coding = Coding(writer, bins)
    codes = torch.arange(coding.sizes[0] - 1).repeat(5)[:, None]
    values = np.array(
        writer.cells(coding.values(codes, torch.Generator().manual_seed(0)))["x"], float
    )
    features = torch.tensor(np.stack([role.scaled(values), 0 * values], 1)).float()
    assert low <= values.min() <= values.max() <= low + span
    assert set((coding.codes(features) - codes).flatten().tolist()) <= {0, 1}  # 1 by rounding up
    if form == "0" and span <= 2 * bins:
        assert values.tolist() == (low + codes[:, 0]).tolist()


@pytest.mark.parametrize("outcome", ["", "dataset.label=ill"])
def test_the_mixture_is_a_distribution_whose_gradients_are_never_cut(tmp_path, outcome):
    config = config_of(
        STATED, QUICK, write_table(tmp_path / "a.csv", patients()), "model=mixture", outcome
    )
    assembly = assemble(config, read(config), torch.device("cpu"))
    model = assembly.model
    model.mean.add_(3 * torch.randn_like(model.mean))
    model.stand_at(model.mean)
    ages = [[2 * n / 12 - 1, 0] for n in range(13)] + [[0, 1]]
    rows = torch.tensor(
        [[*age, *ill, *ward] for age in ages for ill in torch.eye(3) for ward in torch.eye(3)]
    )
    with torch.no_grad():
        chances = model(rows).exp()[:, 0]
    assert float(chances.sum()) == pytest.approx(1, abs=1e-4)
    norms = dpkfc.clipped_sum(
        model, model.loss, rows, torch.zeros(len(rows)).long(), clip=1.0
    ).norms
    assert 0.8 * assembly.config.clip < norms.max() <= assembly.config.clip
    model.raw.fill_(-30)
    model._without_noise = lambda column, own, *_: own
    codes = model.sample(40_000, torch.Generator(), torch.Generator().manual_seed(0))
    shares = (codes @ torch.tensor([9, 3, 1])).bincount(minlength=len(rows)) / 40_000
    torch.testing.assert_close(shares, chances, rtol=0, atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["marginals", "mixture steps=400 batch_size=1000"])
def test_columns_that_copy_each_other_stay_tied(tmp_path, model):
    draw = np.random.default_rng(0)
    columns = {f"rare{n}": np.where(draw.random(6000) < 0.9, "a", "b") for n in range(8)}
    kind = draw.choice([*"abcd"], 6000)
    pd.DataFrame(columns | dict.fromkeys("xyz", kind)).to_csv(tmp_path / "a.csv", index=False)
    roles = [f"dataset.categories.{name}=[a,b,c,d]" for name in (*columns, *"xyz")]
    options = f"task=synthesize dataset=csv release=false model={model}"
    folder = train(tmp_path, options, QUICK, roles, [f"dataset.path={tmp_path / 'a.csv'}"])
    made = pd.read_csv(folder / "sets" / "set1.csv")
    assert (made.x == made.y).mean() > 0.8


def test_users_are_protected_and_their_rows_not_counted(tmp_path):
    table = write_table(tmp_path / "a.csv", stays(300))
    folder = train(tmp_path, STATED, QUICK, table, "task=synthesize dataset.user=id")
    made = pd.read_csv(folder / "sets" / "set1.csv")
    users = result_of(folder)["subject"]["noisy_users"]
    assert made.id.tolist() == [*range(1, users + 1)]
    assert users == pytest.approx(300, abs=100)


@pytest.mark.slow
def test_aim_is_charged_to_the_same_ledger(tmp_path, monkeypatch):
    monkeypatch.setattr(discovery, "noisy_counts", lambda exact, *_: (exact[0] + 7,))
    table = write_table(tmp_path / "a.csv", patients(2000))
    options = "task=synthesize model=aim model.rounds=3 model.bins=2 model.pool=4000 epsilon=4"
    dose = "dataset.ranges.dose=[0,1] dataset.formats.dose='0.00'"
    folder = train(tmp_path, STATED, dose, table, "wandb.mode=disabled", options)
    made = pd.read_csv(folder / "sets" / "set1.csv")
    assert ((made.age > 50) == (made.ill == "yes")).mean() > 0.9
    unrelated = made[["age", "dose"]].assign(ward=made.ward == "east").corr().to_numpy()
    assert abs(unrelated - np.eye(3)).max() < 0.15
    assert not made[["age", "dose", "ward", "ill"]].isna().any(axis=None)
    statement, result = (folder / "privacy.md").read_text(), result_of(folder)
    rho = float(re.search(r"rho = ([\d.]+)", statement)[1])
    orders = np.arange(2, 99)
    spent = (rho * orders + np.log(1 - 1 / orders) - np.log(1e-5 * orders) / (orders - 1)).min()
    spent += 0.08  # for the count
    assert len(made) == result["subject"]["noisy_rows"] == 2007
    assert result["epsilon"] == result["epsilon_total"] == pytest.approx(spent, rel=1e-3)
    assert spent == pytest.approx(4, rel=1e-3)


@pytest.mark.parametrize("model", ["marginals", "mixture steps=10"])
def test_the_file_audit_does_not_refute_it(tmp_path, model):
    table = write_table(tmp_path / "a.csv", patients(300))
    record = audit(
        tmp_path,
        STATED,
        QUICK,
        table,
        f"model={model} release=false audit=file audit.models=5",
    )
    assert not record["refuted"]
