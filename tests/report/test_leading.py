"""The metric that leads, the mark of a run that is no better than a constant, and the colours."""

import csv
import math
import re

import pytest
import torch

from dpkfc.cli import main
from dpkfc.experiment.report.cells import words_of
from dpkfc.experiment.report.colours import colour_of
from dpkfc.experiment.report.comparison import compare
from dpkfc.experiment.report.dashboard import Lead, leads_of
from dpkfc.experiment.report.figures import _looks, metric_figure
from dpkfc.experiment.report.markup import page
from dpkfc.experiment.report.paper_table import paper_tables
from dpkfc.experiment.report.runs import load_runs
from dpkfc.experiment.report.tables import panel_tables
from dpkfc.experiment.report.tidy import runs_csv
from dpkfc.experiment.report.view import View
from dpkfc.experiment.runs.leading import NO_BETTER, beats_constant, leading_metric
from dpkfc.training.objectives import Classification
from tests.commands import QUICK, ROOT, folders, result_of, run
from tests.report.sweeps import add_run

SGD, PINK = "method=dp_sgd", "method=dp_kfac_pink"
CONSTANT = {"accuracy": 0.73, "auc": 0.5, "pr_auc": 0.27, "log_loss": 0.58}


def add_unbalanced(sweep, overrides, seed, auc, log_loss=0.7, accuracy=0.73, **changes):
    scores = {f"test_constant_{name}": x for name, x in CONSTANT.items()}
    scores |= {"test_auc": auc, "test_log_loss": log_loss}
    return add_run(sweep, overrides, seed, accuracy, **scores, **changes)


@pytest.fixture
def sweep(tmp_path):
    """Only DP-SGD at epsilon 8 has learnt, and it too predicts a single class."""
    for seed in (0, 1):
        add_unbalanced(tmp_path, f"{SGD} epsilon=1", seed, 0.55)
        add_unbalanced(tmp_path, f"{SGD} epsilon=8", seed, (0.9, 0.5)[seed], 0.5)
        for epsilon in (1, 8):
            add_unbalanced(tmp_path, f"{PINK} epsilon={epsilon}", seed, 0.45)
    return tmp_path


@pytest.mark.parametrize(
    ("counts", "metric"),
    [
        ([50, 50], "accuracy"),
        ([60, 40], "accuracy"),
        ([42, 114], "auc"),
        ([990, 10], "auc"),
        ([174, 46, 92, 68, 20], "auc"),
        ([45, 30, 36, 35, 34], "accuracy"),
        ([9] + [2] * 29, "accuracy"),
    ],
)
def test_auc_leads_where_one_class_would_make_the_accuracy(counts, metric):
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    logits = torch.tensor(counts).log().expand(len(labels), -1)
    scores = Classification(len(counts), is_detailed=True).metrics(logits, labels)
    assert leading_metric([scores]) == metric
    for name in (None, "accuracy", "auc", "log_loss", "balanced_accuracy"):
        assert beats_constant(scores, name) is False


@pytest.mark.parametrize(
    ("scores", "metric", "beats"),
    [
        ({"rmse": 2, "constant_rmse": 3, "accuracy": None}, "rmse", True),
        ({"rmse": None, "constant_rmse": 3, "loss": None}, None, False),
        ({"accuracy": 0.99, "dice": 0.1, "constant_dice": 0.2}, "dice", False),
        ({"accuracy": 0.4, "perplexity": 9}, "perplexity", None),
        ({"accuracy": 0.4, "perplexity": 9, "bleu": 30}, "bleu", None),
        ({"accuracy": 0.9, "loss": 0.3}, "accuracy", None),
    ],
)
def test_each_kind_of_run_has_its_metric(scores, metric, beats):
    assert (leading_metric([scores]), beats_constant(scores)) == (metric, beats)


@pytest.mark.parametrize(
    ("auc", "log_loss", "accuracy", "beats"),
    [
        (0.8, 0.7, 0.74, False),
        (0.55, 0.57, 0.73, True),
        (0.8, 0.7, 0.8, True),
        (0.45, 0.57, 0.8, False),
        (None, None, 0.73, False),
    ],
)
def test_a_ranking_needs_better_probabilities_or_classes(auc, log_loss, accuracy, beats):
    scores = {f"constant_{name}": x for name, x in CONSTANT.items()}
    scores |= {"auc": auc, "log_loss": log_loss, "accuracy": accuracy}
    assert beats_constant(scores) is beats


def test_a_report_marks_what_is_no_better_and_asks_for_no_seeds(sweep):
    comparison = compare(load_runs([sweep]))
    [panel] = comparison.panels
    summary, differences = tables = panel_tables(panel, comparison)
    assert summary.header[3:] == ["test AUC", "accuracy (%)", "log loss", "note"]
    assert [row[-1] for row in summary.rows[:4]] == [
        *(NO_BETTER, NO_BETTER, "a constant matches or beats its accuracy", NO_BETTER)
    ]
    assert summary.rows[4] == ["", "a constant", "", "0.500", "73.00", "0.580", ""]
    assert [row[-1] for row in differences.rows] == [
        f"both are {NO_BETTER}",
        f"dp_kfac_pink is {NO_BETTER}",
    ]
    tex = paper_tables("s", comparison)
    assert re.findall(r"\\textbf\{(\S+)", tex) == ["0.700"]
    assert tex.count(r"0.000$^\dagger$") == 3
    advice, lone = comparison.flags
    assert advice.reason.startswith(f"3 of its 4 cells are {NO_BETTER} in AUC, or in both")
    assert re.match(r"digits-cnn-dp_sgd-\w*8-\w*1-", lone.subject)
    assert f"<aside>Here {advice.reason}" in page("s", comparison, [tables], [[]])
    verdicts = [row["beats_constant"] for row in csv.DictReader(runs_csv(comparison).splitlines())]
    assert sorted(verdicts) == ["False"] * 7 + ["True"]
    [axes] = metric_figure(panel, "test_auc", _looks(panel.cells))[0].axes
    [crosses] = [line for line in axes.lines if line.get_label() == NO_BETTER]
    assert crosses.get_xydata().tolist() == [[1, 0.55], [1, 0.45], [8, 0.45]]

    by_accuracy = compare(load_runs([sweep]), view=View("accuracy"))
    assert "textbf" not in paper_tables("s", by_accuracy)
    assert by_accuracy.flags[0].reason.startswith("every cell is")


def test_an_earlier_run_stays_in_the_report_and_is_judged_by_the_others_constant(tmp_path):
    add_run(tmp_path, SGD, 0, 0.73)
    add_unbalanced(tmp_path, PINK, 0, 0.9, accuracy=0.8)
    [panel] = compare(load_runs([tmp_path])).panels
    assert panel.metric == "accuracy"
    assert [*map(panel.is_marked, panel.cells)] == [True, False]
    add_run(tmp_path, "method=adadps", 0, 0.85)
    [panel] = compare(load_runs([tmp_path]), view=View("auc")).panels
    assert [cell.key for cell in panel.cells if panel.is_marked(cell)] == ["dp_sgd"]


def test_a_segmentation_needs_no_accuracy(tmp_path):
    scores = {"test_accuracy": None, "test_dice": 0.3, "test_constant_dice": 0.3}
    add_run(tmp_path, objective="segmentation", **scores)
    [panel] = compare(load_runs([tmp_path])).panels
    assert words_of(panel.metrics[0]) == "test Dice"
    assert panel.is_marked(*panel.cells)


def test_the_status_and_the_dashboard_follow_each_data_set(sweep, capsys):
    add_run(sweep, SGD, data="balanced")
    address = [f"name={sweep.name}", f"output_root={sweep.parent}"]
    main(["task=status", *address])
    printed = capsys.readouterr().out
    assert printed.count(f"AUC 0.4500, {NO_BETTER}\n") == 4
    assert "AUC 0.9000\n" in printed
    assert "accuracy 90.00%\n" in printed
    main(["task=status", "task.metric=log_loss", *address])
    assert capsys.readouterr().out.count("log loss 0.5000\n") == 2
    with pytest.raises(SystemExit, match="2"):
        main(["task=status", "task.metric=f1", *address])
    assert "They have accuracy, auc, log_loss." in capsys.readouterr().err
    main(["task=dashboard", "dry_run=true", *address])
    titles = re.findall("Test (.*) against epsilon", capsys.readouterr().out)
    assert titles == ["accuracy", "AUC"]


@pytest.mark.parametrize(
    ("noisy", "lead"),
    [
        ({}, Lead("accuracy")),
        ({"auc": 0.8, "accuracy": 0.7, "observed_rate": 0.45}, Lead("accuracy", is_noisy=True)),
        ({"auc": 0.8, "accuracy": 0.7, "observed_rate": 0.1}, Lead("auc", is_noisy=True)),
    ],
)
def test_the_dashboard_of_a_release_does_not_depend_on_exact_scores(tmp_path, noisy, lead):
    estimates = {name: {"value": x, "low": 0.0, "high": 1.0} for name, x in noisy.items()}
    shared = {"secure_noise": True, "noisy_scores": estimates}
    runs = add_unbalanced(tmp_path, SGD, 0, 0.9, **shared), add_run(tmp_path, SGD, 1, **shared)
    assert [leads_of([x.result()], None) for x in runs] == [[lead]] * 2


def test_a_method_has_one_colour_whatever_is_beside_it(tmp_path):
    def colours(name, *methods):
        for lr, method in enumerate(methods, 1):
            add_run(tmp_path / name, f"lr={lr}", settings={"method": method})
        [panel] = compare(load_runs([tmp_path / name])).panels
        [axes] = metric_figure(panel, "test_accuracy", _looks(panel.cells))[0].axes
        lines = [line for line in axes.lines if line.get_label() != "_nolegend_"]
        assert len({line.get_marker() for line in lines}) == len(methods)
        return {(line.get_label().partition(" ")[0], line.get_color()) for line in lines}

    few = colours("a", "dp_kfac_pink", "mine")
    many = colours("b", "dp_sgd", "another", "mine", "dp_kfac_pink", "dp_kfac_pink")
    assert few < many
    assert len(many) == len({colour for _, colour in many}) == 4
    built_in = [path.stem for path in (ROOT / "conf/method").glob("*.yaml")]
    assert len({*map(colour_of, built_in)}) == len(built_in)


def test_a_benchmark_without_class_names_is_scored_beside_a_constant(tmp_path, capsys):
    command = QUICK, "method=dp_sgd noise_multiplier=1e4 lr=1e3"
    for _ in ("trained", "already complete"):
        run(tmp_path, *command)
        assert NO_BETTER in capsys.readouterr().err
    result = result_of(*folders(tmp_path))
    assert result["test_constant_log_loss"] == pytest.approx(math.log(10), abs=0.05)
    assert 0 < result["test_auc"] < 0.7
    assert 0 <= result["test_balanced_accuracy"] < 0.2
    assert result["test_constant_beaten"] == 0

    add_run(tmp_path / "default", "method=adadps")
    run(tmp_path, "-m", *command)
    printed = capsys.readouterr()
    assert re.search(f"dp_sgd .* {NO_BETTER}\n +a constant", printed.out)
    assert "adadps" not in printed.out
    assert "further seeds will not mend" in printed.err
