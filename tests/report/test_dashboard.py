import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from dpkfc.cli import main
from dpkfc.experiment.report.dashboard import Lead, workspace
from tests.report import wandb_files

ROOT = Path(__file__).parents[2]


def spec(group):
    """What would be sent to the service."""
    return (
        workspace(group.split("|"), "team", "project", [Lead("accuracy")])
        ._to_model()
        .spec.model_dump(by_alias=True)
    )


def values_under(tree, names):
    if isinstance(tree, dict):
        for key, value in tree.items():
            yield from [value] if key in names and value else values_under(value, names)
    elif isinstance(tree, list):
        for value in tree:
            yield from values_under(value, names)


@pytest.mark.slow
def test_every_name_exists_in_a_real_run(tmp_path):
    main(
        ["method=dp_sgd", "model=logreg", "fast=true", "validation=0.1", f"output_root={tmp_path}"]
    )
    [file] = wandb_files.run_files(next(tmp_path.glob("default/digits-*")))
    logged, summary = wandb_files.history(file)[-1], wandb_files.summary(file)
    view = workspace(["default"], "team", "project", [Lead("accuracy")])
    for panel in (panel for section in view.sections for panel in section.panels):
        sent = panel._to_model().config
        if type(panel).__name__ == "LinePlot":
            assert {sent.x_axis, *sent.metrics} <= logged.keys()
        elif type(panel).__name__ == "BarPlot":
            assert {*sent.metrics} <= summary.keys()
        else:
            assert {sent.x_axis, sent.y_axis} <= {f"summary:{key}" for key in summary}
    pinned = {*view.runset_settings.pinned_columns} - {"run:displayName"}
    assert pinned <= {f"summary:{key}" for key in summary}
    [grouping] = values_under(spec("default"), {"grouping"})
    assert {key["section"] for key in grouping} == {"config"}
    assert {key["name"].removesuffix(".value") for key in grouping} <= {*wandb_files.config(file)}
    assert wandb_files.run_info(file).run_group == "default"
    assert wandb_files.exit_code(file) == 0


@pytest.mark.parametrize("group", ["first", "007", 'it\'s "a=b" or c', "ε<3 $ +🙂", "a and b == 1"])
def test_it_is_filtered_to_exactly_the_group(group):
    [filters] = values_under(spec(group)["section"]["runSets"], {"filters"})
    assert [key["name"] for key in values_under(filters, {"key"})] == ["group"]
    assert list(values_under(filters, {"value"})) == [group]


def test_it_follows_the_metric_and_joins_names(capsys):
    main(["task=dashboard", "dry_run=true", "name=a,b", "task.metric=auc"])
    printed = capsys.readouterr().out
    assert "Test AUC against epsilon" in printed
    assert "accuracy" not in printed
    [filters] = values_under(spec("a|b")["section"]["runSets"], {"filters"})
    assert list(values_under(filters, {"value"})) == [["a", "b"]]


def test_dry_run_prints_the_panels(capsys):
    main(["task=dashboard", "dry_run=true", "name=x", "wandb.entity=lab", "wandb.project=p"])
    printed = capsys.readouterr().out
    assert "lab/p, for the runs in group x" in printed
    assert re.search(r"Learning curves +LinePlot +Test accuracy by epsilon spent", printed)


@pytest.mark.parametrize(
    ("options", "cause"), [([], "WANDB_MODE=offline"), (["wandb.mode=disabled"], "mode=disabled")]
)
def test_offline_refuses_to_publish(options, cause, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["task=dashboard", *options])
    assert cause in capsys.readouterr().err


@pytest.mark.slow
def test_without_a_key_it_neither_prompts_nor_connects(tmp_path):
    keyboard, terminal = os.openpty()  # the client prompts only on a terminal
    with (
        socket.create_server(("127.0.0.1", 0)) as service,
        os.fdopen(keyboard),
        os.fdopen(terminal),
    ):
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(tmp_path),
            "WANDB_BASE_URL": f"http://127.0.0.1:{service.getsockname()[1]}",
        }
        command = [sys.executable, ROOT / "launch.py", "task=dashboard"]
        streams = {"stdin": terminal, "stderr": terminal}
        done = subprocess.run(command, cwd=tmp_path, env=environment, timeout=120, **streams)
        assert done.returncode == 2
        assert "W&B has no key" in os.read(keyboard, 10_000).decode()
        service.setblocking(False)
        with pytest.raises(BlockingIOError):
            service.accept()


def test_the_reader_joins_blocks_and_survives_a_cut(tmp_path):
    import wandb

    rows = [{"text": letter * 30_000} for letter in "abc"]
    with wandb.init(mode="offline", dir=tmp_path, reinit="create_new") as run:
        for row in rows:
            run.log(row)
    [file] = wandb_files.run_files(tmp_path)
    assert [{"text": row["text"]} for row in wandb_files.history(file)] == rows
    (cut := tmp_path / "cut").write_bytes(file.read_bytes().partition(b"c" * 100)[0])
    assert len(wandb_files.history(cut)) == 2
    assert wandb_files.exit_code(cut) is None
