import csv
import html
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from dpkfc import escape
from dpkfc.cli import main
from dpkfc.experiment.report.comparison import compare
from dpkfc.experiment.report.figures import curves_figure, metric_figure, pictures
from dpkfc.experiment.report.runs import load_runs
from tests.report.sweeps import add_run

HOSTILE = "=<script>$\\frac{$ | a_b & 5% *c*"


def report(sweep, *options):
    main(["task=report", f"name={sweep.name}", f"output_root={sweep.parent}", *options])
    return sweep / "report"


@pytest.mark.slow
def test_the_command_writes_everything_without_torch(tmp_path):
    for seed, accuracy in enumerate((0.8, 0.9)):
        add_run(tmp_path / "s", "method=dp_sgd", seed, accuracy)
        add_run(tmp_path / "s", "", seed, accuracy + 0.01 * (seed + 1))
    add_run(tmp_path / "s", "method=nonprivate", status="failed", error="no\nmemory")
    code = "import sys, dpkfc.cli; dpkfc.cli.main(); assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", code, "task=report", "name=s", f"output_root={tmp_path}"]
    printed = subprocess.check_output(command, text=True, cwd=Path(__file__).parents[2])
    folder = tmp_path / "s/report"
    assert re.search(r"3 +dp_sgd +2 +85.00 \+/- 7.07", printed)
    assert "(failed): no memory" in printed
    assert str(folder / "report.html") in printed
    assert r"3 & dp\_sgd & 2 & 85.00 $\pm$ 7.07 \\" in (folder / "summary.tex").read_text()
    # Gains of 1 and 2: 1.5 ± 12.706 / 2.
    assert "+1.50 {[}$-$4.85, +7.85{]}" in (folder / "differences.tex").read_text()
    assert r"| 3 | dp\_sgd | 2 | 85.00 ± 7.07 |" in (folder / "report.md").read_text()
    page = (folder / "report.html").read_text()
    for text in ("85.00 ± 7.07", "no memory", "not protected", "add up in privacy cost"):
        assert text in page
    assert re.findall(r'(?:src|href)="([^#].{9})', page) == ["data:image"] * 2
    assert {path.name: path.read_bytes()[1:4] for path in (folder / "figures").iterdir()} == {
        f"digits-cnn-test-{kind}.{suffix}": suffix.upper().encode()
        for kind in ("accuracy", "curves")
        for suffix in ("pdf", "png")
    }
    rows = list(csv.DictReader((folder / "runs.csv").read_text().splitlines()))
    keys = ("state", "method", "seed", "epsilon_target", "settings.kfac.rank", "reason")
    assert [[row[key] for key in keys] for row in rows[1::3]] == [
        ["finished", "dp_kfac_pink", "1", "3.0", "64", ""],
        ["failed", "nonprivate", "0", "", "", "no memory"],
    ]


def test_stale_figures_go_even_when_no_run_is_finished(tmp_path):
    run = add_run(tmp_path)
    assert list((report(tmp_path) / "figures").iterdir())
    run.write_result(run.result() | {"status": "running"})
    folder = report(tmp_path)
    assert not list((folder / "figures").iterdir())
    assert "tabular" not in (folder / "summary.tex").read_text()
    assert "1 run: 1 dead" in (folder / "report.html").read_text()


def test_dry_run_writes_nothing_and_a_blocked_folder_is_explained(tmp_path, capsys):
    add_run(tmp_path, status="running")
    assert not report(tmp_path, "dry_run=true").exists()
    (tmp_path / "report").touch()
    with pytest.raises(SystemExit, match="2"):
        report(tmp_path)
    assert "cannot write" in capsys.readouterr().err


def test_names_stay_text(tmp_path):
    sweep = tmp_path / "<script>$x$"
    add_run(sweep, settings={"method": HOSTILE, "dataset": f"../{HOSTILE}"})
    add_run(sweep, seed=1, status="failed", error=HOSTILE)
    folder = report(sweep)  # as mathtext, the name would not parse
    for page in (
        (folder / "report.html").read_text(),
        MarkdownIt().enable("table").render((folder / "report.md").read_text()),
    ):
        assert "<script>" not in page
        assert page.count(f">{html.escape(HOSTILE)}</td>") == 3
    expected = (
        r"=\textless{}script\textgreater{}\$\textbackslash{}frac\{\$ \textbar{} a\_b \& 5\% {*}c{*}"
    )
    assert f"3 & {expected} & 1 &" in (folder / "summary.tex").read_text()
    first, second = csv.DictReader((folder / "runs.csv").read_text().splitlines())
    assert first["method"] == second["reason"] == f"'{HOSTILE}"
    assert len(list((folder / "figures").iterdir())) == 4


def test_the_page_drops_control_characters_and_its_links_lead_to_headings(tmp_path):
    add_run(tmp_path, status="failed", error="a\0b\ud800c")
    page = (report(tmp_path) / "report.html").read_text("utf-8")
    assert ">a b c</td>" in page
    assert re.findall('href="#(.*?)"', page) == re.findall('<h2 id="(.*?)"', page) != []


@given(st.text("\\`*_[]()<>|&~$#!;:/-a1 \n\0\ud800é"))
def test_any_text_comes_back_from_markdown_as_it_was(text):
    tokens = (
        MarkdownIt().enable(["table", "strikethrough"]).parse(f"| {escape.markdown(text)} |\n|-|")
    )
    [cell] = [token.children for token in tokens if token.type == "inline"]
    assert {token.type for token in cell} <= {"text"}
    assert "".join(token.content for token in cell) == re.sub("[\n\0\ud800]", " ", text).strip()


def test_figures_show_the_means_and_deviations(tmp_path):
    add_run(tmp_path, "method=dp_sgd epsilon=1", 0, 0.5, curve={2: 0.1, 5: 0.2, 10: 0.5})
    add_run(tmp_path, "method=dp_sgd epsilon=1", 1, 0.7, curve={5: 0.4, 10: 0.7})
    for seed in (0, 1):
        add_run(tmp_path, "method=dp_sgd noise_multiplier=1", seed, 0.8, epsilon=2.5)
    add_run(tmp_path, "method=nonprivate", 0, 0.99)
    [panel] = compare(load_runs([tmp_path])).panels
    looks = {"dp_sgd": {"color": "red"}}
    [axes] = metric_figure(panel, "test_accuracy", looks)[0].axes
    private, *_, level = axes.lines
    np.testing.assert_allclose(private.get_xydata(), [[1, 60], [2.5, 80]])
    [bars] = axes.collections
    assert bars.get_segments()[0][:, 1].min() == pytest.approx(60 - 200**0.5)
    assert (level.get_label(), *level.get_ydata()) == ("nonprivate, no guarantee", 99, 99)
    first, second = curves_figure(panel, "test_accuracy", looks)[0].axes
    assert (first.get_title(), second.get_title()) == ("ε = 1", "ε = 2.5 (noise 1.0)")
    np.testing.assert_allclose(first.lines[0].get_xydata(), [[1, 30], [2, 60]])


def test_a_crowded_figure_says_what_it_leaves_out(tmp_path):
    for lr in range(1, 13):
        add_run(tmp_path, f"lr={lr}")
    comparison = compare(load_runs([tmp_path]))
    assert [
        "10 of the 12 variants" in p.caption for p in pictures(*comparison.panels, comparison)
    ] == [True] * 2
