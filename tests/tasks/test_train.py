import json
import os
import pty
import shutil
import subprocess

import pytest
import torch
import yaml

from dpkfc import registry
from dpkfc.experiment.assembly.assemble import build_model
from dpkfc.experiment.assembly.devices import CPU
from dpkfc.experiment.config.compose import Composer
from dpkfc.experiment.runs.leading import scores_of
from dpkfc.privacy.accounting import epsilon_bound
from dpkfc.privacy.rounding import format_epsilon
from tests.commands import (
    LAUNCH,
    ONE_OF_EACH_KIND,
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
    words,
    write_idx,
)

METHODS = sorted(Composer().files.options("method"))
PRIVATE = [method for method in METHODS if method not in ("nonprivate", "dp_kfac_oracle")]
MINE = ["-cd", PLUGINS]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "optimizer"),
    [
        (method, optimizer)
        for method in METHODS
        for optimizer in Composer().files.options("optimizer")
        if "fedavg" not in method and (optimizer == "sgd" or method in ONE_OF_EACH_KIND)
    ],
)
def test_every_method_learns_and_every_kind_with_every_optimizer(tmp_path, method, optimizer):
    folder = train(
        tmp_path,
        f"method={method} optimizer={optimizer} noise_multiplier=1",
        "epochs=14 eval_epochs=14 kfac.refresh_epochs=7 kfac.probes=128 wandb.mode=disabled",
    )
    assert result_of(folder)["test_accuracy"] > 0.8


@pytest.mark.parametrize(
    "choice",
    [
        "method=dp_fedavg_kfac optimizer=sgd",
        *(f"method=dp_fedavg optimizer={name}" for name in ("sgd", "adam", "adamw", "adambc")),
    ],
)
def test_local_steps_learn_with_every_optimizer_that_they_take(tmp_path, choice):
    """Each row is a user with a pass of their own, so the model is a small one."""
    folder = train(
        tmp_path,
        f"{choice} model=logreg noise_multiplier=1 batch_size=64 epochs=4 eval_epochs=4",
        "kfac.refresh_epochs=null kfac.probes=128 wandb.mode=disabled",
    )
    assert result_of(folder)["test_accuracy"] > 0.8


@pytest.mark.parametrize(("privacy", "share"), [("gaussian", 1), ("banded privacy.bands=2", 0.271)])
def test_adam_warms_up_under_banded_noise(tmp_path, privacy, share):
    options = "optimizer=adam lr=0.01 lr_schedule=constant steps=3 batch_size=64"
    folder = train(
        tmp_path, "model=logreg method=dp_sgd wandb.mode=disabled", options, f"privacy={privacy}"
    )
    assert metrics_of(folder)[-1]["lr"] == pytest.approx(0.01 * share)


def test_the_run_folder(tmp_path, capsys):
    folder = train(
        tmp_path,
        "epsilon=2 epochs=2 batch_size=256 validation=0.1 wandb.mode=disabled",
        "privacy=gaussian calibrate=false",
    )
    assert {path.name for path in folder.iterdir()} == {
        *("config.yaml", "metrics.jsonl", "run.log", "privacy.md", "schema.json", "result.json"),
        *("checkpoint.safetensors", "model.safetensors", "lineage.json", "details.json"),
    }
    result, rows = result_of(folder), metrics_of(folder)
    config = config_of("validation=0.1")
    data = data_of(config)
    assert (
        result.items()
        >= {
            "format_version": 1,
            "status": "complete",
            "dataset": "digits",
            "model": "cnn",
            "method": "dp_kfac_pink",
            "seed": 0,
            "epsilon_target": 2,
            "delta": 1e-5,
            "secure_noise": False,
            "sampling_rate": 256 / len(data.train),
        }.items()
    )
    spent = epsilon_bound(
        result["noise_multiplier"], result["sampling_rate"], result["steps"], 1e-5
    ).epsilon
    assert 1.98 < result["epsilon"] == rows[-1]["epsilon_spent"] == spent <= 2
    assert not [key for row in rows for key in row if "train" in key or "norm" in key]
    assert yaml.safe_load((folder / "config.yaml").read_text())["epsilon"] == 2

    model = registry.models.build(config.model, data)
    model.load_state_dict(weights_of(folder))
    correct = model(data.test.inputs / 8 - 1).argmax(1) == data.test.targets
    assert result["test_accuracy"] == pytest.approx(float(correct.float().mean()))

    statement = (folder / "privacy.md").read_text()
    for text in (
        f"epsilon = {format_epsilon(spent)},",
        "add or remove",
        "Poisson",
        "regenerate",
        "chosen by exact scores",
        "What an attacker can do",
        "sweep",
    ):
        assert text in statement
    output = capsys.readouterr().out
    assert f"step {result['steps']}/{result['steps']}" in output
    assert f"{result['test_accuracy']:.2%}" in output
    assert "\x1b" not in output


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar(tmp_path):
    ours, theirs = pty.openpty()
    command = words(LAUNCH, QUICK, [f"output_root={tmp_path}"])
    subprocess.run(
        command,
        stdout=theirs,
        check=True,
        env=os.environ | {"TERM": "xterm", "COLUMNS": "120"},
        timeout=200,
    )
    output = os.read(ours, 2**16).decode()
    os.close(ours), os.close(theirs)
    assert "━" in output
    assert "step 6/12" not in output


@pytest.mark.parametrize(
    "overrides", ["method=nonprivate", "noise_multiplier=0", "method=dp_kfac_oracle"]
)
def test_a_run_without_noise_claims_no_epsilon(tmp_path, overrides):
    folder = train(tmp_path, QUICK, overrides)
    assert result_of(folder)["epsilon"] is None
    assert {row["epsilon_spent"] for row in metrics_of(folder)} == {None}
    assert "no privacy guarantee" in (folder / "privacy.md").read_text()


def test_the_oracle_has_the_noise_of_its_epsilon_and_shows_none(tmp_path, capsys):
    for overrides in (
        "method=dp_sgd epsilon=2",
        "method=dp_kfac_oracle epsilon=1",
        "method=dp_kfac_oracle epsilon=2",
    ):
        run(tmp_path, QUICK, overrides)
    output = capsys.readouterr().out
    assert "epsilon" not in output[
        output.index("training: digits-logreg-dp_kfac_oracle") :
    ].replace(str(tmp_path), "")
    _, oracle, sgd = map(result_of, folders(tmp_path))
    assert oracle["noise_multiplier"] == sgd["noise_multiplier"]
    assert (oracle["epsilon_target"], oracle["delta"], oracle["settings"].get("epsilon")) == (
        None,
        None,
        None,
    )
    run(tmp_path, "task=report")
    rows = [line for line in capsys.readouterr().out.splitlines() if "dp_kfac_oracle" in line]
    assert len(rows) == 2
    assert all(row.startswith("no guarantee") for row in rows)


def test_a_finished_run_is_skipped_and_a_rerun_keeps_the_old_one(tmp_path, capsys):
    folder = train(tmp_path, QUICK)
    before = (folder / "result.json").read_text()
    assert train(tmp_path, QUICK, "physical_batch_size=9") == folder
    assert "already complete" in capsys.readouterr().out
    assert (folder / "result.json").read_text() == before
    assert train(tmp_path, QUICK, "rerun=true") == folder
    (old,) = (folder.parent / "_superseded").iterdir()
    assert (old / "result.json").read_text() == before
    torch.testing.assert_close(weights_of(old), weights_of(folder), rtol=0, atol=0)


def test_release_runs_differ_and_store_no_secret(tmp_path):
    one, other = (
        train(tmp_path / name, QUICK, f"release=true dataset.ledger={name}") for name in "ab"
    )
    assert not torch.equal(weights_of(one)["1.weight"], weights_of(other)["1.weight"])
    assert result_of(one)["secure_noise"]
    assert "ChaCha20" in (one / "privacy.md").read_text()
    assert (
        len({(x / "privacy.md").read_text().partition("## Subject")[0] for x in (one, other)}) == 1
    )
    assert json.loads((one / "ledger.json").read_text()).keys() == {
        "format_version",
        "steps",
        "reservation",
    }


@pytest.mark.parametrize("release", ["true", "false"])
@pytest.mark.parametrize("method", PRIVATE)
def test_zero_gradients_move_the_weights_by_the_stated_noise(tmp_path, method, release):
    overrides = f"model=scripted model.flat=true method={method} release={release}"
    overrides += " noise_multiplier=7 clip=0.3 lr=1 epochs=0.01"
    folder = train(tmp_path, MINE, QUICK, overrides)
    config = config_of(overrides, folders=[PLUGINS])
    before = build_model(config, data_of(config), CPU, False).state_dict()
    moved = torch.cat(
        [(weight - before[name]).flatten() for name, weight in weights_of(folder).items()]
    )
    assert result_of(folder)["steps"] == 1
    assert float(moved.std()) == pytest.approx(7 * 0.3 / 256, rel=0.08)


def test_huge_noise_gives_chance_accuracy(tmp_path):
    assert result_of(train(tmp_path, QUICK, "noise_multiplier=1000"))["test_accuracy"] < 0.25


@pytest.mark.slow
@pytest.mark.parametrize("method", PRIVATE)
def test_the_engines_agree(tmp_path, method):
    ours, theirs = (
        weights_of(
            train(
                tmp_path / engine,
                QUICK,
                f"model=cnn fast=true method={method} engine={engine} physical_batch_size=100",
                "calibrate=false",  # which would magnify the last layer's rounding
            )
        )
        for engine in ("one_pass", "opacus")
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-4)


@pytest.mark.parametrize(
    "overrides",
    [
        "experiment=paper_mnist method=dp_kfac_public",
        "experiment=paper_adadps method=adadps",
        "experiment=paper_transfer method=dp_kfac_public",
        "dataset=fashion_mnist model=tanh_cnn precision=bfloat16 clipping=automatic",
        "model=mlp model.hidden=[16] trainable=bias",
        "model=tiny_vit trainable=film",
        "dataset=random_tokens dataset.size=200 dataset.vocabulary=50 dataset.length=8 "
        "model=small_bert model.layers=1 model.width=64",
    ],
)
def test_smoke(tmp_path, overrides):
    for name in ("mnist", "fashion_mnist"):
        write_idx(tmp_path / "data" / name)
    folder = train(
        tmp_path / "out",
        [f"data_root={tmp_path / 'data'}"],
        overrides,
        "fast=true batch_size=32 noise_multiplier=1 kfac.probes=32 wandb.mode=disabled",
    )
    assert (result_of(folder)["status"], result_of(folder)["steps"]) == ("complete", 3)


@pytest.mark.slow
def test_lora_weights_load_into_the_plain_model(tmp_path):
    folder, config = (
        train(tmp_path, QUICK, "model=tiny_vit trainable=lora"),
        config_of("model=tiny_vit"),
    )
    data = data_of(config)
    model = build_model(config, data, CPU, False)
    changed = {
        name
        for name, weight in weights_of(folder).items()
        if not torch.equal(weight, model.state_dict()[name])
    }
    assert "blocks.0.qkv.weight" in changed
    assert "positions" not in changed
    model.load_state_dict(weights_of(folder))
    loss = torch.nn.functional.cross_entropy(
        model(data.pixels(data.test.inputs)), data.test.targets
    )
    assert result_of(folder)["test_loss"] == pytest.approx(loss.item(), rel=1e-4)


def test_diagnostics_are_labelled_and_change_nothing(tmp_path):
    plain, logged = (
        train(tmp_path / flag, MINE, QUICK, f"model=scripted diagnostics={flag}")
        for flag in ("false", "true")
    )
    added = metrics_of(logged)[0].keys() - metrics_of(plain)[0].keys()
    scored = scores_of(metrics_of(plain)[0]).keys() - {"constant_beaten"}
    assert scored > {"loss", "accuracy"}
    names = *(f"train_{name}" for name in scored), "median_norm", "clipped_share"
    assert added == {f"nonprivate/{name}" for name in names}
    assert "nonprivate/" in (logged / "privacy.md").read_text()
    torch.testing.assert_close(weights_of(plain), weights_of(logged), rtol=0, atol=0)


def test_a_users_own_data_model_and_method(tmp_path):
    folder = train(
        tmp_path,
        MINE,
        QUICK,
        "dataset=blobs dataset.features=9 release=false",
        "model=scripted method=uniform_kfac batch_size=100",
    )
    assert result_of(folder)["test_accuracy"] > 0.8
    assert weights_of(folder)["1.weight"].shape == (32, 9)
    assert config_of("dataset=blobs", folders=[PLUGINS]).release


BAD_INPUT = {
    "method=dp_sdg": "Did you mean dp_sgd",
    "dataset=imagenet": "Choose from",
    "epsilom=1": "unknown key epsilom. Did you mean epsilon",
    "kfac.dampng=1": "Did you mean kfac.damping",
    "optimizer.momentun=0": "Did you mean optimizer.momentum",
    "launcher.partition=gpu": "unknown key launcher.partition",
    "epsilon": "key=value",
    "epsilon=0": "epsilon=0 is not valid: it must be greater than 0",
    "epsilon=-1": "greater than 0",
    "epsilon=nan": "epsilon=nan is not valid",
    "delta=inf": "finite",
    "epsilon=abc": "epsilon='abc' is not valid",
    "epsilon=true": "epsilon=True is not valid",
    "epsilon=null": "method=nonprivate",
    "epsilon=[1": "cannot read",
    "lr=${nothing}": "nothing",
    "epsilon=1 noise_multiplier=1": "only one",
    "delta=0": "delta=0",
    "delta=1": "less than 1",
    "batch_size=5000": "batch_size=5000 is larger than the data",
    "batch_size=1.5": "batch_size=1.5",
    "model=tanh_cnn": "model=tanh_cnn needs images of at least",
    "model=small_bert": "needs texts",
    "method=dp_kfac_public public=digits": "public=digits is the private set itself",
    "method=adadps public=null": "needs public data",
    "release=true diagnostics=true": "release=true forbids",
    "release=true method=nonprivate": "release=true needs noise",
    "release=true method=dp_kfac_oracle": "release=true forbids",
    "task=budget method=dp_kfac_oracle": "has no budget",
    "method=dp_kfac_pink_public kfac.side=input": "needs side=both",
    "device=cuda:99": "device=cpu",
    "device=tpu": "device=tpu is not valid",
    "name=../up": "one folder",
    "seed=0,1": "Add -m",
    "seed=range(1,5,0)": "cannot read",
    "seed=[5,6]": "without brackets",
    "method.name=dp_sgd": "Use method=dp_sgd",
    "plugins.mine=.x": "no module's name",
    "wandb.tags.x=a": "cannot set wandb.tags.x",
    "noise_multiplier=1e-200": "noise_multiplier",
    "task=budget model.depth=1": "unknown key model.depth",
    "task=status output_root=a,b": "has no runs in",
    "task=benchmark dry_run=true": "dry_run",
    "launcher=slurm": "Add -m",
    "hydra/launcher=submitit_slurm": "Add -m to submit it",
    "plugins.mine=no_such_module": "--config-dir",
    "validation=1e-9": "no validation examples",
    "trainable=film": "nothing to train",
    "task=status name=absent": "name=absent has no runs",
}


def refusal(capsys, output_root, *parts):
    with pytest.raises(SystemExit) as stop:
        run(output_root, *parts)
    message = capsys.readouterr().err
    assert stop.value.code == 2
    assert message.startswith("error: ")
    assert len(message.splitlines()) <= 2
    return message


@pytest.mark.parametrize("overrides", BAD_INPUT)
def test_bad_input_stops_before_training(tmp_path, capsys, overrides):
    assert BAD_INPUT[overrides] in refusal(capsys, tmp_path, QUICK, overrides)
    assert list(tmp_path.iterdir()) == []


def test_an_unwritable_output_folder(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert "output_root" in refusal(capsys, tmp_path / "file", QUICK)


def test_the_private_files_cannot_be_public_under_another_name(tmp_path, capsys):
    write_idx(tmp_path / "mnist")
    shutil.copytree(tmp_path / "mnist", tmp_path / "fashion_mnist")
    message = refusal(
        capsys, tmp_path, QUICK, "dataset=mnist method=dp_kfac_public", [f"data_root={tmp_path}"]
    )
    assert "holds examples of the private set" in message
    assert folders(tmp_path) == []


def test_a_large_delta_warns(tmp_path, capsys):
    train(tmp_path, QUICK, "delta=0.01")
    assert "warning: delta=0.01 is above 1/N" in capsys.readouterr().err
