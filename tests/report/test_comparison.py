import json
import math
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dpkfc.experiment.report.comparison import compare
from dpkfc.experiment.report.runs import load_runs
from dpkfc.experiment.report.tables import MINUS, panel_tables
from dpkfc.files import write_json
from tests.report.sweeps import add_run

SGD, PINK, PUBLIC = "method=dp_sgd", "method=dp_kfac_pink", "method=dp_kfac_public"


def tables(sweep, which):
    comparison = compare(load_runs([sweep]))
    return {
        table.title: [[cell.replace(MINUS, "-") for cell in row] for row in table.rows]
        for panel in comparison.panels
        for table in panel_tables(panel, comparison)[which : which + 1]
    }


def summary(sweep):
    [rows] = tables(sweep, 0).values()
    return rows


def differences(sweep):
    [rows] = tables(sweep, 1).values()
    return rows


def flags(sweep):
    return [(flag.kind, flag.subject, flag.reason) for flag in compare(load_runs([sweep])).flags]


def test_means_deviations_and_paired_intervals(tmp_path):
    for seed, (sgd, pink) in enumerate([(0.80, 0.81), (0.90, 0.92), (0.85, 0.88)]):
        add_run(tmp_path, SGD, seed, sgd, validation_accuracy=0.5)
        add_run(tmp_path, PINK, seed, pink, validation_accuracy=0.4)
    add_run(tmp_path, SGD, 9, 0.85, validation_accuracy=0.5)
    assert summary(tmp_path) == [
        ["3", "dp_sgd", "4", "85.00 ± 4.08", "50.00 ± 0.00"],  # sqrt(50 / 3)
        ["3", "dp_kfac_pink", "3", "87.00 ± 5.57", "40.00 ± 0.00"],  # sqrt(62 / 2)
    ]
    # Gains of 1, 2 and 3 have deviation 1, and 4.303 / sqrt(3) = 2.484.
    assert differences(tmp_path) == [["3", "dp_kfac_pink", "3", "+2.00 [-0.48, +4.48]", "-10.00"]]
    assert flags(tmp_path) == [
        (
            "uneven seeds",
            "digits, cnn: dp_kfac_pink, epsilon 3",
            "it lacks seed 9, which other cells have",
        )
    ]


def test_variants_are_labelled_and_meet_the_matching_baseline(tmp_path):
    add_run(tmp_path, f"{SGD} lr=2", 0, 0.5)
    add_run(tmp_path, f"{SGD} lr=10", 0, 0.7)
    add_run(tmp_path, f"{SGD} lr=10 optimizer.momentum=0.5", 0, status="failed", error="x")
    for options in ("lr=2", "lr=10", "lr=10 optimizer.momentum=0.5"):
        add_run(tmp_path, f"{PINK} {options}", 0, 0.8)
    assert [row[1] for row in summary(tmp_path)][:2] == ["dp_sgd (lr=2.0)", "dp_sgd (lr=10.0)"]
    assert {row[1].removeprefix("dp_kfac_pink "): row[3:] for row in differences(tmp_path)} == {
        "(lr=2.0, optimizer.momentum=default)": ["+30.00", "one pair, so no interval"],
        "(lr=10.0, optimizer.momentum=default)": ["+10.00", "one pair, so no interval"],
        "(lr=10.0, optimizer.momentum=0.5)": [
            "",
            "no finished dp_sgd with the same lr, optimizer.momentum",
        ],
    }


def test_a_lone_baseline_is_used_and_its_other_settings_are_named(tmp_path):
    add_run(tmp_path, f"{SGD} lr=8", 0)
    add_run(tmp_path, PINK, 1)
    assert differences(tmp_path)[0][2:] == [
        "0",
        "",
        "against dp_sgd (lr=8.0); no seed shared with dp_sgd",
    ]


@pytest.mark.parametrize("other", ["epsilon=1", "delta=1e-6", "privacy.accountant=rdp"])
def test_another_privacy_target_is_no_baseline(tmp_path, other):
    add_run(tmp_path, f"{SGD} {other}")
    add_run(tmp_path, PINK)
    [row] = differences(tmp_path)
    assert row[3:] == ["", "no finished dp_sgd with this privacy target"]
    assert other == "epsilon=1" or other.partition("=")[0] in row[1]


@pytest.mark.slow
def test_other_data_or_models_get_panels_of_their_own(tmp_path):
    add_run(tmp_path, SGD, data="old")
    add_run(tmp_path, PINK, data="new")
    add_run(tmp_path, PUBLIC, data="either")
    for options in ("model=mlp", "model=mlp validation=0.1", "dataset=mnist fast=true"):
        add_run(tmp_path, f"{PINK} {options}")
    assert list(tables(tmp_path, 0)) == [
        *(f"digits, cnn (data={data})" for data in ("either", "new", "old")),
        *(f"digits, mlp (validation={share})" for share in (0.0, 0.1)),
        "mnist, cnn (fast=true)",
    ]
    assert {row[2] for rows in tables(tmp_path, 1).values() for row in rows} == {"0"}


def test_public_sets_pair_with_the_baseline_and_are_told_apart(tmp_path):
    add_run(tmp_path, SGD, 0, 0.5)
    add_run(tmp_path, PUBLIC, 0, 0.6, public="photos")
    add_run(tmp_path, f"{PUBLIC} public=mnist", 0, 0.7, public="mnist")
    assert [(row[1], row[3]) for row in differences(tmp_path)] == [
        ("dp_kfac_public (public=mnist)", "+20.00"),
        ("dp_kfac_public (public=photo_patches)", "+10.00"),
    ]
    add_run(tmp_path, f"{PUBLIC} public=mnist", 1, 0.9, public="edited")
    assert sum("public_data=" in row[1] for row in summary(tmp_path)) == 3


def test_noise_multiplier_runs_stand_at_what_they_spent_rounded_up(tmp_path):
    add_run(tmp_path, "method=nonprivate")
    add_run(tmp_path, f"{SGD} noise_multiplier=0")
    add_run(tmp_path, f"{SGD} noise_multiplier=2", epsilon=4.12301)
    add_run(tmp_path, f"{SGD} epsilon=10")
    add_run(tmp_path, f"{PINK} noise_multiplier=2 epochs=40", epsilon=6.0)
    assert [row[:2] for row in summary(tmp_path)] == [
        ["4.124 (noise 2.0)", "dp_sgd"],
        ["6 (noise 2.0)", "dp_kfac_pink"],
        ["10", "dp_sgd"],
        ["no guarantee", "nonprivate"],
        ["no guarantee (noise 0.0)", "dp_sgd"],
    ]
    assert [row[2] for row in differences(tmp_path)] == ["0"]


def test_one_seed_under_two_ids_counts_once(tmp_path):
    old = add_run(tmp_path, SGD, 0, 0.5, suffix="z")
    os.utime(old.path / "result.json", (0, 0))
    add_run(tmp_path, SGD, 0, 0.7)
    assert summary(tmp_path) == [["3", "dp_sgd", "1", "70.00"]]
    assert [flag[:2] for flag in flags(tmp_path)] == [("repeat", old.path.name)]


def test_recorded_result_versions_are_kept_apart(tmp_path):
    add_run(tmp_path, SGD, 0, 0.5, results_version=1)
    add_run(tmp_path, SGD, 1, 0.6, results_version=2)
    add_run(tmp_path, PINK, 1, 0.9, results_version=2)
    assert [row[2] for row in summary(tmp_path)] == ["1", "1", "1"]
    assert differences(tmp_path)[0][3] == "+30.00"


def test_every_unfinished_run_is_flagged_and_left_out(tmp_path):
    add_run(tmp_path, SGD, 0, 0.5)
    add_run(tmp_path, SGD, 1, status="failed", error="out of memory")
    add_run(tmp_path, SGD, 2, status="running")
    (add_run(tmp_path, SGD, 3).path / "result.json").write_text("{")
    (submission := tmp_path / "_submissions/1").mkdir(parents=True)
    write_json(submission / "manifest.json", {"format_version": 1, "runs": {"queued": {"seed": 5}}})
    with add_run(tmp_path, SGD, 4, status="running").locked():
        reasons = {kind: reason for kind, _, reason in flags(tmp_path)}
    assert reasons.keys() == {"failed", "dead", "damaged", "running", "pending"}
    assert reasons["damaged"].startswith("its result.json cannot be read")
    assert reasons["failed"] == "out of memory"
    assert summary(tmp_path) == [["3", "dp_sgd", "1", "50.00"]]


@pytest.mark.parametrize(
    ("key", "value"),
    [("test_accuracy", v) for v in (None, "0.9", 90, math.nan)]
    + [("settings", []), ("epsilon", -1)],
)
def test_a_result_with_a_bad_value_is_damaged(tmp_path, key, value):
    folder = add_run(tmp_path)
    (folder.path / "result.json").write_text(json.dumps(folder.result() | {key: value}))
    [(kind, _, reason)] = flags(tmp_path)
    assert kind == "damaged"
    assert key in reason


@pytest.mark.parametrize(
    "content",
    [b"", b'{"step": 5, "ep', b"\xff", b"[1]", b'{"step": 5, "epoch": 1, "test_accuracy": 0.5}'],
)
def test_damaged_metrics_are_flagged_and_the_result_still_counts(tmp_path, content):
    (add_run(tmp_path, SGD).path / "metrics.jsonl").write_bytes(content)
    [(kind, _, reason)] = flags(tmp_path)
    assert kind == "no curve"
    assert reason.startswith("its metrics.jsonl")
    assert summary(tmp_path) == [["3", "dp_sgd", "1", "90.00"]]


@pytest.mark.slow
@given(
    st.sets(
        st.tuples(
            st.sampled_from([SGD, PINK, PUBLIC]),
            st.sampled_from(["", "lr=1", "epsilon=1", "model=mlp", "optimizer.momentum=0.5"]),
            st.sampled_from("ab"),
            st.integers(0, 2),
        ),
        min_size=1,
        max_size=12,
    )
)
def test_runs_share_a_cell_exactly_when_only_their_seeds_differ(points):
    expected = {}
    with tempfile.TemporaryDirectory() as sweep:
        for method, option, data, seed in points:
            folder = add_run(Path(sweep), f"{method} {option}", seed, data=data)
            expected.setdefault((method, option, data), set()).add(folder.path.name)
        panels = compare(load_runs([Path(sweep)])).panels
    cells = {
        (panel.title, cell.label, cell.budget): sorted(run.run_id for run in cell.runs.values())
        for panel in panels
        for cell in panel.cells
    }
    assert sorted(cells.values()) == sorted(map(sorted, expected.values()))
