import ast
import csv
import json
import os
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

pytestmark = pytest.mark.slow
NOTEBOOKS = Path(__file__).parents[1] / "notebooks"


@pytest.fixture
def execute(tmp_path, monkeypatch):
    """Runs a notebook in tmp_path, and returns what it shows, by media type."""
    # This interpreter's kernel, whichever others the user has installed.
    kernel = tmp_path / "jupyter/kernels/under-test"
    kernel.mkdir(parents=True)
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    spec = {"argv": argv, "display_name": "test", "language": "python"}
    (kernel / "kernel.json").write_text(json.dumps(spec))
    for name in ("JUPYTER_PATH", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path / "jupyter"))
    monkeypatch.setenv("PYTHONPATH", str(NOTEBOOKS.parent), prepend=os.pathsep)
    monkeypatch.delenv("MPLBACKEND", raising=False)

    def run(name):
        notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", 4)
        NotebookClient(notebook, timeout=600, kernel_name="under-test").execute(cwd=str(tmp_path))
        shown = {}
        for output in (output for cell in notebook.cells for output in cell.get("outputs", [])):
            for kind, content in output.get("data", {}).items():
                shown.setdefault(kind, []).append(content)
        return shown

    return run


def test_every_notebook_is_tested_and_stored_without_outputs():
    paths = sorted(NOTEBOOKS.glob("*.ipynb"))
    assert [path.stem for path in paths] == ["1_first_run", "2_compare_a_sweep", "3_your_own_loop"]
    for path in paths:
        cells = nbformat.read(path, 4).cells
        assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)


def test_first_run(execute, tmp_path):
    shown = execute("1_first_run")
    [folder] = (tmp_path / "outputs/first_run").glob("digits-*")
    result = json.loads((folder / "result.json").read_text())
    assert 2.99 < result["epsilon"] <= 3
    assert result["test_accuracy"] > 0.8
    assert any(repr(result["test_accuracy"]) in text for text in shown["text/plain"])
    assert shown["text/markdown"] == [(folder / "privacy.md").read_text()]
    assert len(shown["image/png"]) == 1


def test_compare_a_sweep(execute, tmp_path):
    shown = execute("2_compare_a_sweep")
    sweep = tmp_path / "outputs/comparison"
    results = [json.loads(path.read_text()) for path in sweep.glob("*/result.json")]
    accuracy = {(r["method"], r["seed"]): r["test_accuracy"] for r in results}
    rows = csv.DictReader((sweep / "report/runs.csv").read_text().splitlines())
    assert {(r["method"], int(r["seed"])): float(r["test_accuracy"]) for r in rows} == accuracy
    gain = 50 * sum(accuracy["dp_kfac_pink", seed] - accuracy["dp_sgd", seed] for seed in (0, 1))
    [report] = shown["text/markdown"]
    assert "4 runs: 4 finished" in report
    assert f"| 2 | {gain:+z.2f} " in report.replace("\N{MINUS SIGN}", "-")
    assert len(shown["image/png"]) == 1


def test_your_own_loop(execute):
    result = ast.literal_eval(execute("3_your_own_loop")["text/plain"][-1])
    assert 2.99 < result["epsilon"] <= 3
    assert result["test_accuracy"] > 0.8
