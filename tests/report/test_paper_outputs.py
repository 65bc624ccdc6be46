"""The table and the figure for a paper, against any baseline and by any metric."""

import os
import shutil
import subprocess

import pytest
from PIL import Image

from dpkfc.cli import main
from dpkfc.experiment.report.comparison import compare
from dpkfc.experiment.report.figures import MOST_PANELS, _looks, curves_figure, metric_figure
from dpkfc.experiment.report.runs import load_runs
from dpkfc.experiment.report.tables import panel_tables
from dpkfc.experiment.report.view import View
from tests.report.sweeps import add_run

AUC = {
    ("dp_sgd", 1): 0.70,
    ("dp_sgd", 3): 0.82,
    ("dp_kfac_pink", 1): 0.75,
    ("dp_kfac_pink", 3): 0.80,
}


@pytest.fixture
def root(tmp_path):
    """Each method has a sweep of its own. All runs have the accuracy of the majority."""
    for (method, epsilon), auc in AUC.items():
        for seed in (0, 1):
            score = auc + seed * (0.02 if method == "dp_sgd" else 0.04)
            scores = {"test_auc": score, "test_log_loss": 1 - score, "test_constant_auc": 0.5}
            run = add_run(tmp_path / method, f"method={method} epsilon={epsilon}", seed, **scores)
            typed = [
                "-m",
                f"method={method}",
                "dataset.path=/home/me/x.csv",
                "output_root=/home/me",
            ]
            run.write_config({}, typed)
    add_run(tmp_path / "dp_sgd", "method=nonprivate", test_auc=0.9, test_log_loss=0.1)
    return tmp_path


def report(root, *options):
    main(["task=report", "name=dp_sgd,dp_kfac_pink", f"output_root={root}", *options])
    return root / "dp_sgd+dp_kfac_pink" / "report"


def comparison_of(root, **view):
    return compare(load_runs([root / "dp_sgd", root / "dp_kfac_pink"]), view=View(**view))


@pytest.mark.slow
def test_one_command_gives_a_figure_and_a_compiled_table_against_any_baseline(root):
    if not (shutil.which("pdflatex") and shutil.which("pdftotext")):
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop("as root, apt-get install texlive-latex-recommended poppler-utils")
    folder = report(
        root,
        *("task.metric=auc", "task.baseline=dp_kfac_pink", "task.order=[dp_sgd]"),
        *("task.names.dp_sgd=DP-SGD (100% & more)", "task.names.dp_kfac_pink=Ours"),
        *("task.title=A, $b$", "task.size=[3,2.5]", "task.label=tab:auc"),
    )
    lines = (folder / "table.tex").read_text().splitlines()
    body = lines[lines.index(r"\toprule") + 1 : lines.index(r"\bottomrule")]
    assert body == [
        r"Method & $\varepsilon$ = 1 & $\varepsilon$ = 3 \\",
        r"\midrule",
        r"DP-SGD (100\% \& more) & 0.710 $\pm$ 0.014 & \textbf{0.830 $\pm$ 0.014} \\",
        r"Ours & \textbf{0.770 $\pm$ 0.028} & 0.820 $\pm$ 0.028 \\",
        r"\midrule",
        r"nonprivate, no guarantee & \multicolumn{2}{c}{0.900} \\",
        r"a constant & \multicolumn{2}{c}{0.500} \\",
        r"\midrule",
        r"\multicolumn{3}{l}{\emph{Difference from Ours, paired by seed}} \\",
        r"DP-SGD (100\% \& more) & $-$0.060 $\pm$ 0.014 & +0.010 $\pm$ 0.014 \\",
    ]
    assert r"\label{tab:auc}" in lines
    typeset = subprocess.check_output(
        ["pdftotext", "-layout", folder / "table.pdf", "-"], text=True
    )
    assert "Table 1: A, $b$. AUC on the test set" in typeset
    assert "DP-SGD (100% & more)" in typeset
    for kind in ("auc", "auc-difference"):
        with Image.open(folder / "figures" / f"digits-cnn-test-{kind}.png") as figure:
            assert figure.size == (600, 500)

    page = (folder / "report.html").read_text()
    assert "dpkfc -m method=dp_sgd dataset.path=.../x.csv<" in page
    assert "/home/me" not in page
    assert '>batch_size</td><td class="l">auto</td><td class="l">all<' in page
    assert '>kfac.rank</td><td class="l">64</td><td class="l">dp_kfac_pink<' in page


def test_the_lowest_loss_is_the_best(root):
    table = (report(root, "task.metric=test_log_loss") / "table.tex").read_text()
    assert r"dp\_sgd & 0.290 $\pm$ 0.014 & \textbf{0.170 $\pm$ 0.014}" in table
    assert comparison_of(root, metric="auc", lower_is_better=True).panels[0].sign == -1


def test_a_baseline_without_privacy_serves_every_epsilon(root):
    comparison = comparison_of(root, metric="auc", stated_baseline="nonprivate")
    gains = [pair.gains("test_auc") for pair in comparison.pairings(*comparison.panels)]
    assert [gain for (gain,) in gains] == pytest.approx([-0.15, -0.2, -0.1, -0.08])


def test_equal_differences_get_no_interval(tmp_path):
    for seed, accuracy in enumerate((0.9, 0.7)):
        add_run(tmp_path, "method=dp_sgd", seed, accuracy)
        add_run(tmp_path, "", seed, accuracy - 0.0175)
    comparison = compare(load_runs([tmp_path]))
    [row] = panel_tables(*comparison.panels, comparison)[1].rows
    assert row[3:] == [
        "\N{MINUS SIGN}1.75",
        "all 2 differences are equal, so no interval; add seeds",
    ]


@pytest.mark.parametrize(
    ("limits", "label"),
    [(None, "a constant (0.5)"), ([0.6, 1], "a constant (0.5, below the axis)")],
)
def test_the_figure_has_lines_for_trivial_and_non_private_results(root, limits, label):
    [panel] = comparison_of(root, metric="auc", limits=limits).panels
    [axes] = metric_figure(panel, "test_auc", _looks(panel.cells))[0].axes
    levels = {line.get_label(): line.get_ydata()[0] for line in axes.lines[-2:]}
    assert levels == {"nonprivate, no guarantee": 0.9, label: 0.5}
    assert (axes.get_ylim()[0] < 0.5) == (limits is None)
    curves = curves_figure(panel, "test_accuracy", _looks(panel.cells))[0].axes[0].lines[:2]
    assert len({line.get_marker() for line in curves}) == 2


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("task.baseline=dp_kfac", "Did you mean dp_kfac_pink?"),
        ("task.names.sgd=S", "task.names has sgd, which no run used"),
        ("task.names.dp_sgd=nonprivate", "two methods one name"),
        ("task.metric=f1", "They have accuracy, auc, log_loss"),
        ("task.label=a}", "task.label=a} is not valid"),
        ("task.size=[3]", "task.size=[3] is not valid"),
    ],
)
def test_a_wrong_option_is_named(root, capsys, option, message):
    with pytest.raises(SystemExit, match="2"):
        report(root, option)
    assert message in capsys.readouterr().err


def test_many_data_sets_get_one_figure_each(tmp_path):
    for number in range(MOST_PANELS + 1):
        add_run(tmp_path / "s", data=f"d{number}")
    main(["task=report", "name=s", f"output_root={tmp_path}"])
    assert len([*tmp_path.glob("s/report/figures/*.png")]) == MOST_PANELS + 1
