"""The manual's examples run as they are printed, and its links lead somewhere."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import torch

import dpkfc
from dpkfc import registry
from dpkfc.cli import main
from tests.audit.audits import records
from tests.commands import QUICK, ROOT, folders, metrics_of, result_of, run, weights_of
from tests.test_layering import LAYERS

DOCS = ROOT / "docs"
EXTENDING = (DOCS / "extending.md").read_text()
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(DOCS.glob("*.md"))]


def commands_of(text):
    """The arguments of each command in the text's bash blocks."""
    blocks = "".join(re.findall(r"^```bash\n(.*?)^```", text, re.M | re.S))
    commands = [shlex.split(line) for line in blocks.replace("\\\n", "").splitlines()]
    assert all(command[:3] == ["uv", "run", "launch.py"] for command in commands)
    return [command[3:] for command in commands]


WORKED, FURTHER = map(commands_of, EXTENDING.split("\n## The registries\n"))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The page's files. There is one copy, because a module is imported only once."""
    home = tmp_path_factory.mktemp("manual")
    for name, text in re.findall(r"`(mine/\S+)`:\n\n```\w+\n(.*?)^```", EXTENDING, re.M | re.S):
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)
    return home


@pytest.fixture
def outputs(home, tmp_path, monkeypatch):
    monkeypatch.chdir(home)
    monkeypatch.setattr(sys, "path", [*sys.path])
    return tmp_path


@pytest.mark.slow
def test_the_worked_example_is_swept_audited_and_reported(outputs, capsys):
    for command in WORKED:
        run(outputs, command, QUICK, "audit.steps=32" if "task=audit" in command else "")
    printed = capsys.readouterr().out
    assert "method.floor=0.01" in printed
    assert "clipping_options.knee=1.0" in printed

    runs = {
        (result_of(x)["method"], result_of(x)["settings"].get("method.floor")): x
        for x in folders(outputs)
    }
    assert runs.keys() == {("floored", None), ("floored", 0.1), ("dp_sgd", None)}
    assert {result_of(folder)["status"] for folder in runs.values()} == {"complete"}
    low, high = runs["floored", None], runs["floored", 0.1]
    assert not torch.equal(weights_of(low)["1.weight"], weights_of(high)["1.weight"])
    assert "(smooth)" in (high / "privacy.md").read_text()
    assert "floored_method.py" in result_of(high)["plugin_code"]

    (audit,) = records(outputs)
    assert not audit["refuted"]
    assert 1 < audit["epsilon_lower_bound"] < 3

    assert (outputs / "mine/report/report.html").exists()
    assert "floored (method.floor=0.1)" in (outputs / "mine/report/report.md").read_text()


def test_the_examples_of_the_other_registries_run(outputs):
    for command in FURTHER:
        own_model = "dataset=clouds" in command
        run(outputs, command, QUICK.replace("model=logreg", "") if own_model else QUICK)
    clouds, extras, logistic = folders(outputs)

    assert weights_of(clouds)["1.weight"].shape == (64, 6)
    assert result_of(clouds)["secure_noise"]
    assert "ZCDpEvent" in (logistic / "privacy.md").read_text()
    assert result_of(logistic)["epsilon"] == pytest.approx(3, abs=0.01)
    result = result_of(extras)
    assert result["test_among_best"] > result["test_accuracy"]
    assert result["settings"]["loss_options.share"] == 0.2
    last_rate = result["lr"] / result["steps"] ** 2
    assert metrics_of(extras)[-1]["lr"] == pytest.approx(last_rate)


def follow(tutorial, *further):
    """Run a tutorial's Python, then its commands. Returns the names that the Python defines."""
    text = (DOCS / tutorial).read_text()
    exec("".join(re.findall(r"^```python\n(.*?)^```", text, re.M | re.S)), found := {})
    for command in commands_of(text):
        main([*(re.sub(r"\$\(ls -d (.+)\)", only_match, word) for word in command), *further])
    return found


def only_match(listing):
    (path,) = Path().glob(listing[1])
    return str(path)


@pytest.mark.slow
def test_the_sweep_tutorial_ends_in_a_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    follow("tutorial-sweep.md", *QUICK.replace("model=logreg", "").split())
    assert [result_of(x)["status"] for x in folders("outputs")] == ["complete"] * 8
    table = Path("outputs/paper/report/table.tex").read_text()
    assert "DP-KFC" in table
    assert "DP-SGD" in table


def test_the_table_tutorial_ends_in_scores(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    follow("tutorial-table.md", "wandb.mode=disabled")
    (folder,) = folders("outputs")
    assert result_of(folder)["test_auc"] > 0.6
    assert Path("shipped/privacy.md").exists()
    heading, *rows = Path("scores.csv").read_text().splitlines()
    assert "probability_yes" in heading
    assert len(rows) == 4000


def test_the_loop_tutorial_learns():
    found = follow("tutorial-loop.md")
    assert found["private"].epsilon() == pytest.approx(3, abs=0.01)
    assert found["accuracy"] > 0.6


def test_the_page_of_keys_is_filled_in_without_local_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hook = runpy.run_path(str(DOCS / "hooks" / "keys.py"))["on_page_markdown"]
    page = hook((DOCS / "keys.md").read_text())
    assert "kfac.damping=" in page
    assert "output_root=outputs " in page


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def anchors_of(page):
    """As GitHub makes them. `mkdocs build --strict` checks the site's own."""
    headings = re.findall(r"^#+ (.+)", prose_of(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_work_in_the_repository(page):
    for link in re.findall(r"\]\((?!https?://)([^)\s]+)\)", prose_of(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


def test_the_table_of_layers_is_the_one_that_is_enforced():
    section = (DOCS / "architecture.md").read_text().split("## The layers")[1].split("\n## ")[0]
    rows = [re.findall(r"`(\w+)`", cell) for cell in re.findall(r"^\| (`.*?) \|", section, re.M)]
    assert rows == [line.split() for line in reversed(LAYERS)]


def test_the_reference_lists_every_public_name():
    members = "".join(re.findall(r"members: \[(.*?)\]", (DOCS / "reference.md").read_text(), re.S))
    assert {*re.findall(r"\w+", members)} == {*dpkfc.__all__, *registry.__all__, "Registry"}
