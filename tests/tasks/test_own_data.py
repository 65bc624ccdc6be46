"""What a run on a user's own data says, and what it lets out."""

import json

import pytest
import safetensors

from dpkfc.experiment.assembly.reading import read
from tests.commands import QUICK, config_of, data_of, metrics_of, result_of, run, train
from tests.report import wandb_files
from tests.tables import ROLES, patients, write_table

RUN = f"{QUICK} {ROLES}"


@pytest.fixture
def table(tmp_path):
    return write_table(tmp_path / "visits.csv", patients())


def experiment(tmp_path, text):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "mine.yaml").write_text(f"# @package _global_\n{text}")
    return [tmp_path]


@pytest.mark.filterwarnings("ignore:.*does not carry over")
@pytest.mark.parametrize(
    ("text", "overrides", "release"),
    [
        ("dataset: {name: csv}", "", True),
        ("dataset: {name: csv}", "dataset=mnist", True),
        ("dataset: {name: csv}", "release=false", False),
        ("dataset: {name: mnist}", "dataset=csv", False),
        ("dataset: {name: csv}\nrelease: false", "", False),
        ("release: false", "dataset=csv", False),
        ("defaults: [{override /dataset: csv}]\nrelease: false", "", False),
        ("defaults: [{override /dataset: mnist}]\nrelease: false", "dataset=csv", True),
        (
            "defaults: [{override /dataset: mnist}]\nrelease: false",
            "dataset=npz release=false",
            False,
        ),
    ],
)
def test_seeding_follows_the_resolved_data_set(tmp_path, text, overrides, release):
    homes = experiment(tmp_path, text)
    assert config_of("experiment=mine", overrides, folders=homes).release == release


@pytest.mark.slow
@pytest.mark.parametrize("tuned_on", ["digits", "own"])
def test_a_winner_carries_neither_seeding_nor_diagnostics(tmp_path, table, tuned_on):
    data = [ROLES, table] if tuned_on == "own" else []
    run(tmp_path, QUICK, *data, "task=tune task.trials=1 release=false diagnostics=true")
    (path,) = tmp_path.glob("default/tuning/experiment/*.yaml")
    config = config_of(f"experiment={path.stem} dataset=csv", folders=[path.parents[1]])
    assert (config.release, config.diagnostics) == (True, False)


@pytest.mark.parametrize(
    ("overrides", "warning"),
    [
        ("", ""),
        ("dataset.classes=[no,yes]", ""),
        ("release=false", "regenerate"),
    ],
)
def test_a_run_says_what_it_read_and_what_is_unprotected(
    tmp_path, table, capsys, overrides, warning
):
    folder = train(tmp_path, RUN, table, overrides)
    output, data = capsys.readouterr(), data_of(config_of(RUN, table))
    read = f"read 600 rows: {len(data.train)} to train on, {len(data.test)} held out for testing\n"
    if not warning:
        count = result_of(folder)["subject"]["noisy_rows"]
        read = f"about {count} rows to train on (a noisy count, +-24), and others are held out\n"
    assert output.out.startswith(f"{read}2 classes: no, yes\n")
    assert warning in output.err
    assert bool(warning) == bool(output.err)
    assert result_of(folder)["class_names"] == ["no", "yes"]
    assert ("The set of labels" in (folder / "privacy.md").read_text()) == bool(warning)


def test_all_rows_can_be_trained_on(tmp_path, table, capsys):
    result = result_of(train(tmp_path, RUN, table, "dataset.test_share=0 batch_size=128"))
    count = result["subject"]["noisy_rows"]
    assert count == pytest.approx(600, abs=100)
    assert (result["sampling_rate"], result["test_accuracy"]) == (128 / count, None)
    run(tmp_path, "task=report")
    assert "held no rows out" in capsys.readouterr().out


@pytest.mark.slow
def test_a_release_shows_no_hash_metric_or_name_where_it_should_not(tmp_path, table):
    overrides = "wandb.mode=offline public_share=0.2 method=dp_kfac_public"
    overrides += " batch_size=128"
    folder, config = (
        train(tmp_path / "out", RUN, table, overrides),
        config_of(RUN, table, overrides),
    )
    run(tmp_path / "out", "task=report")
    files = [path for path in folder.parent.rglob("*") if path.is_file() and not path.is_symlink()]
    everything = b"".join(path.read_bytes() for path in files)
    for data in (data_of(config), read(config).source, data_of(config).public):
        assert data.fingerprint[:8].encode() not in everything
    assert train(tmp_path / "b", RUN, table, overrides).name == folder.name
    elsewhere = [f"ledger_root={tmp_path}/ledgers"]
    assert train(tmp_path / "c", RUN, table, overrides, elsewhere).name != folder.name

    shown = [folder, *folder.iterdir(), folder.parent / "report"]
    assert [path for path in shown if path.stat().st_mode & 0o077] == []
    with safetensors.safe_open(folder / "checkpoint.safetensors", "pt") as checkpoint:
        tree = dict(json.loads(checkpoint.metadata()["tree"])["dict"])
    assert (tree["metrics"], tree["seconds"]) == ({"list": []}, 0)

    (path,) = wandb_files.run_files(folder)
    for text in ("ward", "east", "dose", "visits", "test_"):
        assert text.encode() not in path.read_bytes()
    history = wandb_files.history(path)
    assert [row["_step"] for row in history] == list(range(1, len(metrics_of(folder)) + 1))
    assert [row["epoch"] for row in history] == [round(x["epoch"], 1) for x in metrics_of(folder)]
    assert not {"step", "steps", "noise_multiplier"} & {*history[0], *wandb_files.summary(path)}


def test_a_public_table_with_private_rows_is_noticed(tmp_path, table, capsys):
    def command(rows):
        path = write_table(tmp_path / "public.csv", rows)[0].replace("dataset", "public_options")
        return tmp_path, RUN, table, "public=csv method=dp_kfac_public dry_run=true", [path]

    for shared in (300, 30):
        with pytest.raises(SystemExit, match="2"):
            run(*command(patients(300, seed=1) + patients()[:shared]))
        assert "holds examples of the private set" in capsys.readouterr().err
    run(*command(patients(seed=1)))
    assert capsys.readouterr().err == ""


def test_rows_that_are_equal_by_chance_only_warn(tmp_path, capsys):
    def coarse(rows):
        return [",".join([*(cells := row.split(","))[:2], "0", *cells[3:]]) for row in rows]

    private = write_table(tmp_path / "private.csv", coarse(patients(60)))
    write_table(tmp_path / "public.csv", coarse(patients(60, seed=1)))
    public = "public=csv method=dp_kfac_public", [f"public_options.path={tmp_path}/public.csv"]
    run(tmp_path, RUN, private, *public, "dry_run=true batch_size=8")
    assert "can be chance" in capsys.readouterr().err
