"""Other mechanisms, public phases, parent runs and shots, from the command line."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

from dpkfc.errors import UsageError
from dpkfc.experiment.assembly.parent import history
from dpkfc.experiment.assembly.reading import read
from dpkfc.privacy.accounting import epsilon_bound
from tests.commands import (
    PLUGINS,
    QUICK,
    config_of,
    data_of,
    folders,
    metrics_of,
    result_of,
    run,
    train,
    weights_of,
)

BLOBS = (["-cd", PLUGINS], "dataset=blobs batch_size=64")


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit):
        run(*arguments)
    return " ".join(capsys.readouterr().err.split())


@pytest.mark.slow
@pytest.mark.parametrize("method", ["dp_sgd", "dp_kfac_private"])
@pytest.mark.parametrize(
    "privacy",
    [
        "plrv",
        "tree",
        "tree privacy.k=100",
        "bisr",
        "shuffle",
        "individual epochs=20 batch_size=null",
    ],
)
def test_every_mechanism_learns_within_its_budget(tmp_path, privacy, method):
    folder = train(tmp_path, QUICK, f"epochs=4 epsilon=8 lr=4 method={method} privacy={privacy}")
    result, statement = result_of(folder), (folder / "privacy.md").read_text()
    assert 7.99 < result["epsilon"] <= 8
    assert result["test_accuracy"] > 0.7
    assert ("zero-out" in statement) == (privacy != "plrv")
    assert (
        ("PLRV" in statement)
        == (result["accountant"] == "integer_rdp")
        == ("plrv" in privacy or "k=" in privacy)
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("privacy=plrv privacy.accountant=pld", "not valid for PLRV"),
        ("privacy=bisr privacy.k=100", "has no accounting for"),
        ("privacy=individual batch_size=100", "needs full batches"),
        ("shots=500", "training examples of class"),
        ("public_phase.steps=5", "other classes"),
        ("public_phase.patience=2 public_share=0.1", "needs public_phase.steps"),
        ("public_mix=0.5 public=digits", "is the private set itself"),
        ("public_share=1e-9", "leaves no public examples"),
        ("parent.path=nowhere", "has no weights"),
        ("dataset=e2e", "needs a model that writes"),
    ],
)
def test_what_cannot_be_accounted_or_built_is_refused(tmp_path, capsys, overrides, message):
    assert message in refusal(capsys, tmp_path, QUICK, overrides)
    assert not folders(tmp_path)


def test_public_rows_leave_the_private_set_and_its_accounting(tmp_path, capsys):
    overrides = "public_share=0.2 public_phase.steps=400 public_phase.patience=1"
    overrides += " optimizer=adamw lr=0.01 public_phase.lr=0.03"
    config, whole = config_of(QUICK, overrides), data_of(config_of(QUICK)).train
    private, public = data_of(config).train, data_of(config).public.train
    assert torch.equal(private.origin[1], ~public.origin[1])
    assert len(private) + len(public) == len(whole)
    folder = train(tmp_path, QUICK, overrides)
    at_the_switch, result = metrics_of(folder)[0], result_of(folder)
    assert (at_the_switch["step"], at_the_switch["epsilon_spent"]) == (0, 0)
    assert at_the_switch["test_accuracy"] > 0.8
    assert result["sampling_rate"] == 256 / len(private)
    assert 1 < int(capsys.readouterr().out.partition("public phase: ")[2].split()[0]) < 400
    assert "All of the rows declared public" in (folder / "privacy.md").read_text()


def test_a_child_starts_from_its_parent_and_their_budgets_compose(tmp_path, capsys):
    parent = train(tmp_path / "a", QUICK, "noise_multiplier=2")
    child = train(tmp_path / "b", QUICK, "noise_multiplier=2", [f"parent.path={parent}"])
    last = train(tmp_path / "c", QUICK, "noise_multiplier=2", [f"parent.path={child}"])
    first = result_of(parent)
    assert metrics_of(child)[0]["test_loss"] == first["test_loss"]
    for runs, folder in enumerate((parent, child, last), 1):
        expected = epsilon_bound(2, first["sampling_rate"], runs * first["steps"], 1e-5, "rdp")
        assert result_of(folder)["epsilon"] == pytest.approx(expected.epsilon)
    assert "The earlier runs on this data" in (last / "privacy.md").read_text()
    assert "Raise epsilon" in refusal(capsys, tmp_path, QUICK, "epsilon=1", [f"parent.path={last}"])
    assert "from a seed" in refusal(
        capsys, tmp_path, QUICK, "release=true", [f"parent.path={last}"]
    )
    assert "do not fit" in refusal(capsys, tmp_path, QUICK, "model=mlp", [f"parent.path={last}"])


def test_a_child_does_not_replay_its_parents_noise(tmp_path):
    noise = (
        ["-cd", PLUGINS],
        QUICK,
        "model=scripted model.flat=true method=dp_sgd noise_multiplier=1",
    )
    start = weights_of(train(tmp_path / "start", *noise, "lr=1e-12"))["1.weight"]
    parent = train(tmp_path / "a", *noise)
    child = train(tmp_path / "b", *noise, [f"parent.path={parent}"])
    ends = [weights_of(folder)["1.weight"] for folder in (parent, child)]
    moves = torch.stack([ends[0] - start, ends[1] - ends[0]]).flatten(1)
    assert moves.corrcoef()[0, 1].abs() < 0.1


@pytest.mark.parametrize(
    ("earlier", "message"),
    [
        ("method=nonprivate", "without a guarantee"),
        ("public_share=0.1", "took rows as public"),
        ("shots=30", "its shots alone"),
    ],
)
def test_a_parent_that_read_the_data_openly_is_refused(tmp_path, capsys, earlier, message):
    parent = [f"parent.path={train(tmp_path / 'a', QUICK, earlier)}"]
    for overrides in ("seed=1", "validation=0.1 split_seed=1 parent.other_data=[digits]"):
        assert message in refusal(capsys, tmp_path, QUICK, "epsilon=8", parent, overrides)


def test_a_child_with_the_same_public_rows_may_hold_others_out(tmp_path):
    parent = train(tmp_path, QUICK, "public_share=0.1")
    child = config_of(QUICK, "public_share=0.1 validation=0.2", [f"parent.path={parent}"])
    steps, calibration = history(child, read(child)).releases
    assert steps.rate < calibration.rate == 1


def test_a_declaration_clears_only_the_data_that_it_names(tmp_path):
    def files(name, seed):
        random = np.random.default_rng(seed)
        np.savez(tmp_path / name, x=random.random((400, 4), "float32"), y=np.arange(400) % 2)
        return (
            QUICK,
            "dataset=npz model=logreg release=false noise_multiplier=2",
            [f"dataset.path={tmp_path / name}"],
        )

    ours, theirs, _ = files("ours.npz", 0), files("theirs.npz", 1), files("open.npz", 2)
    public = "public=npz public_phase.steps=1", [f"public_options.path={tmp_path / 'open.npz'}"]
    first = train(tmp_path / "a", *ours, *public)
    apart = "parent.other_data=[ours.npz,open.npz]"
    second = train(tmp_path / "b", *theirs, apart, [f"parent.path={first}"])

    def composed(data, declared):
        overrides = f"validation=0.1 split_seed=1 parent.other_data=[{declared}]"
        config = config_of(*data, overrides, [f"parent.path={second}"])
        return len(history(config, read(config)).releases)

    assert composed(ours, "") == 2
    assert composed(ours, "theirs.npz") == composed(ours, "theirs.npz,ours.npz") == 1
    assert composed(files("new.npz", 3), "theirs.npz,open.npz") == 1
    with pytest.raises(UsageError, match=r"other_data=\[open.npz\]"):
        composed(theirs, "ours.npz")
    with pytest.raises(UsageError, match="no earlier run read"):
        composed(ours, "thiers.npz")


def test_public_rows_do_not_excuse_a_private_vocabulary(tmp_path, capsys):
    rows = "".join(f"a long note on patient {n} of this ward,{n % 2}\n" for n in range(400))
    for name in ("notes", "copy"):
        (tmp_path / f"{name}.csv").write_text("text,label\n" + rows)
    words = "dataset=csv dataset.text=text dataset.label=label text.words=public public=csv"
    paths = [f"dataset.path={tmp_path}/notes.csv", f"public_options.path={tmp_path}/copy.csv"]
    assert "holds examples" in refusal(capsys, tmp_path, QUICK, words, paths, "public_share=0.1")


def test_results_name_zero_out_neighbours_and_count_whole_epochs(tmp_path, capsys):
    folder = train(tmp_path, QUICK, "privacy=tree batch_size=1024 epochs=3")
    assert (result_of(folder)["adjacency"], result_of(folder)["sampling_rate"]) == (
        "zero-out",
        None,
    )
    assert [row["epoch"] for row in metrics_of(folder)] == [1, 2, 3]
    assert "zero-out" in capsys.readouterr().out
    run(tmp_path, "task=report")
    assert "zero-out neighbours" in next(tmp_path.rglob("report.md")).read_text().replace("\\", "")


def test_transfer_from_other_data_has_a_new_head_and_the_whole_budget(tmp_path, capsys):
    parent = train(
        tmp_path / "a",
        *BLOBS,
        QUICK,
        "model=mlp dataset.features=64 method=nonprivate release=false",
    )
    child = (QUICK, "model=mlp lr=1e-12", [f"parent.path={parent}"])
    assert "parent.other_data=[blobs]" in refusal(capsys, tmp_path, *child)
    folder = train(tmp_path / "b", *child, "parent.other_data=[blobs]")
    torch.testing.assert_close(weights_of(folder)["1.weight"], weights_of(parent)["1.weight"])
    assert len(weights_of(folder)["5.bias"]) == 10
    assert metrics_of(folder)[0]["epsilon_spent"] == 0
    assert len(json.loads((folder / "lineage.json").read_text())["readings"]) == 2


@pytest.mark.slow
def test_shots_are_nested_and_make_a_curve(tmp_path):
    few, more = (data_of(config_of(f"shots={n}")).train for n in (2, 5))
    assert more.targets.bincount().tolist() == [5] * 10
    assert all((more.inputs == row).flatten(1).all(1).any() for row in few.inputs)
    for shots in (2, 5):
        run(tmp_path, QUICK, f"shots={shots} batch_size=null")
    assert "The choice of the shots" in (folders(tmp_path)[0] / "privacy.md").read_text()
    run(tmp_path, "task=report")
    assert len(list(tmp_path.rglob("*shots.png"))) == 1


def analysis(tmp_path, kind, overrides):
    run(tmp_path, QUICK, f"task=analyze task.kind={kind}", overrides)
    (path,) = tmp_path.rglob(f"{kind}.csv")
    assert path.with_name("figure.png").exists()
    return pd.read_csv(path), path.parents[1].name


def test_individual_epsilons_stay_below_the_guarantee(tmp_path):
    overrides = "privacy=individual privacy.accountant=pld epochs=20 batch_size=null clip=5 lr=0.3"
    table, place = analysis(tmp_path, "individual", overrides)
    assert place == "nonprivate"
    assert table["class"].nunique() == 10
    assert table.epsilon.min() < 2.5
    assert 2.99 < table.epsilon.max() <= 3


@pytest.mark.slow
def test_public_analyses_are_open_to_a_release(tmp_path):
    overrides = "release=true public_share=0.2 public_phase.steps=200 clip=0.1"
    table, place = analysis(tmp_path, "curvature", overrides)
    assert place == "analyses"
    assert table.trace[1] < table.trace[0]
    table, _ = analysis(tmp_path, "variance", overrides)
    assert table.sampling.is_monotonic_decreasing
    assert table.sampling.iloc[-1] == 0
    assert table.noise.tolist() == pytest.approx(
        650 * (0.1 * table.noise_multiplier / table.batch_size) ** 2
    )
