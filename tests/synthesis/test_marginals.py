"""The default generator, its rules and its comparison, from a hospital's file to the sets."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dpkfc
from dpkfc.data.source import Source
from dpkfc.data.tables.cells import Cells
from dpkfc.data.tables.columns import Range
from dpkfc.data.tables.formats import formats_of, written
from dpkfc.data.tables.rows import Chunk
from dpkfc.data.tables.rules import Rule
from dpkfc.evaluation.nearest import nearness
from dpkfc.privacy.shares import Shares
from dpkfc.releases.synthesis.fidelity import Fidelity
from dpkfc.releases.synthesis.grids import MOST_GROUPS, Grid
from dpkfc.releases.synthesis.network import fitted, pair_counts
from tests.commands import folders, run, train
from tests.tables import hospital

RUN = "task=synthesize dataset=csv wandb.mode=disabled privacy.accountant=rdp"
SEEDED = f"{RUN} release=false"
pytestmark = pytest.mark.filterwarnings("ignore:release=false", "ignore:column")


def cells_of(frame):
    return {name: Cells(pa.array(frame[name].tolist()), Source()) for name in frame}


def read(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def synthesized(frame, home, *options):
    home.mkdir(exist_ok=True)
    frame.to_csv(home / "t.csv", index=False)
    folder = train(home, *options, [f"dataset.path={home / 't.csv'}"])
    return folder, read(folder / "sets" / "set1.csv")


def stays(frame):
    return (pd.to_datetime(frame.Discharged) - pd.to_datetime(frame.Admitted)).dt.days


def test_a_hospitals_rows_could_be_real(tmp_path, capsys):
    folder, made = synthesized(real := hospital(), tmp_path, SEEDED)
    is_impossible = (stays(made) < 1) | ((made.Sex == "M") & (made.Pregnant == "Yes"))
    is_impossible |= (made.Survived == "Y") != (made["Date of death"] == "")
    is_impossible |= made["Date of death"].between("1", made.Discharged, "neither")
    assert is_impossible.mean() < 0.01
    assert abs(stays(made).median() - stays(real).median()) <= 1
    for name in ("Dx", "Reason", "Ward", "Dipstick", "Region"):
        assert {*made[name]} == {*real[name]}
    assert made.MRN.is_unique
    assert made.Cost.str.fullmatch(r"\$\d{1,3}(,\d{3})*\.\d\d").all()
    assert (
        np.corrcoef(stays(made), made.Cost.str.replace("[$,]", "", regex=True).astype(float))[0, 1]
        > 0.6
    )
    months = made.Admitted.str[:7].value_counts(normalize=True)
    assert months.max() < 1.5 / 36
    assert re.search(r"0\.\d% of the synthetic rows could not be real", capsys.readouterr().out)
    auc = re.search(r"has an AUC of\s+([\d.]+)", (folder / "comparison.html").read_text())[1]
    assert float(auc) == pytest.approx(0.5, abs=0.06)
    assert {*dpkfc.load(folder).sample(500).Ward} == {"007", "012", "110"}


@pytest.mark.parametrize("seed", range(3))
def test_a_small_table_keeps_thin_ranges_rare_scores_and_whole_numbers(tmp_path, seed):
    draw = np.random.default_rng(seed)
    columns = {
        "chol": draw.normal(240, 50, 900).round() * (draw.random(900) < 0.8),
        "sex": draw.integers(2, size=900) * 1.0,
        "gcs": draw.choice([3, 8, 14, 15], 900, p=[0.1, 0.1, 0.2, 0.6]),
    }
    made = synthesized(pd.DataFrame(columns), tmp_path, SEEDED, f"seed={seed}")[1]
    assert made.chol.str.fullmatch(r"\d+\.0").all()
    assert (made.chol == "0.0").mean() == pytest.approx(0.2, abs=0.08)
    assert {*made.sex} == {"0.0", "1.0"}
    assert (made.gcs.astype(int) < 9).mean() == pytest.approx(0.2, abs=0.08)


def test_a_row_changes_no_release_by_more_than_is_paid_for(tmp_path, monkeypatch):
    """The second fit is told the first one's releases, so that both ask the same questions."""
    frame, seen, moves, release = hospital(800).iloc[:, 1:8], [], [], Shares.release
    options = "dataset.test_share=0 dataset.discover=false dataset.categories.sex=[F,M]"
    for name in ("admitted", "discharged"):
        options += f" dataset.dates.{name}=[2021-01-01,2024-06-01]"

    def recorded(self, sums, sensitivity, share):
        seen.append((sums, share, noisy := release(self, sums, sensitivity, share)))
        return noisy

    def replayed(self, sums, sensitivity, share):
        before, _, noisy = seen.pop(0)
        moves.append(float((sums - before).norm()) / sensitivity)
        release(self, sums, sensitivity, share)
        return noisy

    monkeypatch.setattr("dpkfc.experiment.assembly.discovery.noisy_counts", lambda *_: (800,))
    monkeypatch.setattr(Shares, "release", recorded)
    synthesized(frame, tmp_path / "with", RUN, options)
    assert sum(share for _, share, _ in seen) == pytest.approx(1)
    monkeypatch.setattr(Shares, "release", replayed)
    synthesized(frame[1:], tmp_path / "without", RUN, options)
    assert not seen
    assert 0.99 < max(moves) <= 1 + 1e-9


def test_a_network_has_the_counts_of_all_its_pairs_even_in_a_loop():
    draw = np.random.default_rng(0)
    a = draw.integers(3, size=50_000)
    b = (a + (draw.random(50_000) < 0.3)) % 3
    real = np.stack([a, b, (a + b + draw.integers(2, size=50_000)) // 2])
    pairs = {(x, y): pair_counts(real[x], real[y], (3, 3)) for x, y in ((0, 1), (0, 2), (1, 2))}
    rows = fitted([2, 0, 1], [np.bincount(x) / 50_000 for x in real], pairs, 50_000, draw)[1]
    for (x, y), counts in pairs.items():
        assert pair_counts(rows[x], rows[y], (3, 3)) == pytest.approx(counts, abs=400)


@given(st.integers(-900, 900), st.integers(1, 9000), st.sampled_from([1, 100]), st.booleans())
def test_a_drawn_value_has_the_code_that_it_was_drawn_from(low, span, steps, has_tails):
    grid, draw = Grid.of_range(Range(low, low + span, has_tails), steps), np.random.default_rng(0)
    values = grid.values(codes := np.arange(len(grid)), draw)
    assert grid.codes(values).tolist() == codes.tolist()
    assert has_tails or (low == values[0] <= values[-2] <= low + span)
    assert low < 0 or values[0] >= 0
    counts = grid.cleaned(draw.exponential(size=len(grid)) ** 4 * 50, 5.0, 9000)
    groups = grid.groups(counts, 5.0)
    assert groups.max() < MOST_GROUPS
    assert np.bincount(groups, counts).min() > 0


def test_noise_fills_no_empty_bin_and_hides_no_spike():
    grid, exact = Grid.of_range(Range(0, 99, True), 1), np.zeros(149)
    exact[20:60], exact[40] = 50, 900
    found = grid.cleaned(exact + np.random.default_rng(0).normal(0, 20, 149), 20.0, 2850)
    assert found[:18].sum() + found[62:].sum() == 0
    assert found[22:58] == pytest.approx(exact[22:58], abs=40)


@pytest.mark.parametrize(
    "text",
    [
        "$1,956.61",
        "$1,956",
        "£5.00",
        "52.7%",
        "72 kg",
        "5,4 mmol/L",
        "13:45",
        "Mar-20",
        "5'7\"",
        "38+4",
        "41.0",
    ],
)
def test_a_cell_is_written_as_it_was_read(text):
    cells = Cells(pa.array([text]), Source())
    assert written(np.fmax(cells.quantities, cells.dates()), formats_of(cells)[0]) == [text]


@pytest.mark.parametrize(
    ("rule", "truths"),
    [
        ("out >= seen", [1, 0, 0.5]),
        ("0 < out - seen <= 14", [1, 0, 0.5]),
        ("seen > '2020-06-01' or Age < -1", [0, 1, 1]),
        ("if sex = 'm' then age * 2 > 100", [0, 1, 0.5]),
        ("sex in ['F', 'x'] and not age == 30", [0, 1, 0]),
        ("if out is missing then sex != 'M'", [1, 1, 0]),
    ],
)
def test_a_rule_is_true_false_or_unknown(rule, truths):
    rows = {
        "seen": ["2020-01-01", "2021-01-01", "2022-01-01"],
        "out": ["2020-01-05", "2020-01-01", ""],
    }
    frame = pd.DataFrame(rows | {"sex": [*"MFM"], "age": ["30", "70", "NA"]})
    frame.loc[2, "age"] = ""
    assert Rule(rule).truths(Chunk(np.arange(3), cells_of(frame), Source())).tolist() == truths


@pytest.mark.parametrize("model", ["marginals", "mixture steps=30"])
def test_stated_rules_always_hold(tmp_path, model):
    real = hospital(3000)[["Sex", "Pregnant", "Admitted", "Discharged"]]
    rules = 'dataset.rules=["discharged > admitted", "stay == discharged - admitted"]'
    folder, made = synthesized(
        real.assign(Stay=stays(real)), tmp_path, SEEDED, f"model={model}", [rules]
    )
    assert len(made) > 2800
    assert ((stays(made) > 0) & (stays(made) == made.Stay.astype(int))).all()
    more = [
        f"task.model={folder}",
        f"task.output={tmp_path / 'more'}",
        "task.rules=[\"sex == 'F'\"]",
    ]
    run(tmp_path, "task=sample", more)
    made = read(tmp_path / "more" / "set1.csv")
    assert ({*made.Sex}, (stays(made) > 0).all()) == ({"F"}, True)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("admitted > discharged", "100% of the real rows break"),
        ("sex == F", "names F, which is no column"),
        ("sex > pregnant", "decides no row"),
        ("__import__('os').getcwd() == 1", "cannot be read"),
        ("age >", "cannot be read"),
    ],
)
def test_a_bad_rule_is_refused_before_anything_is_spent(tmp_path, capsys, rule, message):
    with pytest.raises(SystemExit):
        synthesized(hospital(500), tmp_path, RUN, [f'dataset.rules=["{rule}"]'])
    assert message in capsys.readouterr().err
    assert not folders(tmp_path)


def test_dates_without_separators_are_refused(tmp_path, capsys):
    born = hospital(500).Admitted.str.replace("-", "")
    with pytest.raises(SystemExit):
        synthesized(pd.DataFrame({"born": born, "sex": "F"}), tmp_path, RUN)
    assert "Write them as 2020-12-31" in capsys.readouterr().err


def test_the_comparison_finds_what_is_wrong_with_a_file():
    real, made = hospital().drop(columns="MRN"), hospital(seed=1).drop(columns="MRN")
    assert Fidelity(cells_of(real), cells_of(made)).impossible < 0.002
    made.loc[:599, "Dx"] = made.Dx[:600].replace("038.9", "38.9").replace("250.10", "250.1")
    made.loc[600:899, ["Sex", "Age", "Pregnant"]] = ["M", "30", "Yes"]
    made.loc[900:2099, "Discharged"] = "2020-12-01"
    found = Fidelity(cells_of(real), cells_of(made))
    share = (1500 + made.Dx.isin(["38.9", "250.1"]).sum()) / 6000
    assert found.impossible == pytest.approx(share, abs=0.002)
    assert [x.text for x in found.faults[:3]] == [
        "Discharged is before Admitted",
        "Sex and Pregnant have values that never occur together, such as 'M' with 'Yes'",
        "Dx has values that the real file lacks, such as '250.1', '38.9'",
    ]


def test_the_attack_finds_the_members_of_a_set_that_copies_them():
    members, others, fresh = torch.randn(3, 500, 6, generator=torch.Generator().manual_seed(0))
    assert nearness(members, others, members + 0.05).auc > 0.99
    assert abs((found := nearness(members, others, fresh)).auc - 0.5) < found.chance
