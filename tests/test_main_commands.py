"""The main commands, once each. `.ci/run` runs them on the lowest versions that we declare too.

It does so first with the core alone, where the tests of the extras skip.
"""

import json
import sys
from importlib.util import find_spec

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import dpkfc
from dpkfc.integrations.sklearn import PrivateClassifier
from dpkfc.privacy.ledger.place import ledger_root
from dpkfc.privacy.ledger.store import Ledger
from tests import standins
from tests.commands import QUICK, folders, result_of, run, train
from tests.layers import small_cnn, small_images
from tests.oracle import cross_entropy
from tests.tables import ROLES, VISIT_COLUMNS, patients, visits, write_table

SHORT = "steps=4 kfac.probes=32 privacy.accountant=rdp wandb.mode=disabled"


def needs(*modules):
    missing = [name for name in modules if not find_spec(name)]
    return pytest.mark.skipif(bool(missing), reason=f"{missing} is not installed")


@pytest.fixture
def table(tmp_path):
    return ROLES, "dataset.classes=[no,yes]", write_table(tmp_path / "a.csv", patients())


def test_the_defaults_train_and_are_tracked_and_reported(tmp_path):
    folder = train(tmp_path, "epochs=8")
    assert result_of(folder)["test_accuracy"] > 0.7
    assert result_of(folder)["epsilon"] == pytest.approx(3, abs=0.01)
    assert [*folder.glob("wandb/offline-run-*")]
    run(tmp_path, "task=report")
    assert "dp_kfac_pink" in (tmp_path / "default/report/report.html").read_text("utf-8")


@pytest.mark.slow
def test_a_sweep(tmp_path, capsys):
    run(tmp_path, "-m", QUICK, "method=dp_sgd,dp_kfac_private")
    run(tmp_path, "task=status")
    assert [result_of(x)["status"] for x in folders(tmp_path)] == ["complete"] * 2
    assert "2 finished" in capsys.readouterr().out


def test_the_help_a_budget_an_audit_and_the_benchmark(tmp_path, capsys):
    run(tmp_path, "--help")
    run(tmp_path, "task=budget epsilon=1")
    run(tmp_path, QUICK, "task=audit audit.steps=8")
    run(tmp_path, "task=benchmark fast=true model=mlp batch_size=8 kfac.probes=32")
    said = capsys.readouterr().out
    assert all(x in said for x in ("noise_multiplier", "epsilon claimed: 3", "checked on cpu"))


@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_a_raw_table_becomes_a_model_that_predicts(tmp_path, capsys, form):
    write_table(tmp_path / "a.csv", visits(), VISIT_COLUMNS)
    pd.read_csv(tmp_path / "a.csv").to_parquet(tmp_path / "a.parquet")
    path, shipped = tmp_path / f"a.{form}", tmp_path / "shipped"
    reading = f"dataset=csv dataset.path={path}"
    folder = train(tmp_path, reading, "dataset.label=ill wandb.mode=disabled")
    run(tmp_path, f"task=export task.model={folder} task.output={shipped}")
    using = f"task.model={shipped} task.input={path}"
    run(tmp_path, f"task=predict {using} task.output={tmp_path / 'scores.csv'}")
    run(tmp_path, f"task=evaluate {using} task.output={tmp_path / 'scores.json'}")
    assert len(pd.read_csv(tmp_path / "scores.csv")) == 3000
    assert json.loads((tmp_path / "scores.json").read_text())["test_auc"] > 0.75
    run(tmp_path, "task=ledger", reading)
    assert folder.name in capsys.readouterr().out


def test_images_and_arrays(tmp_path):
    for number in range(40):
        (folder := tmp_path / "scans" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("L", (9, 9), number).save(folder / f"{number}.png")
    np.savez(tmp_path / "a.npz", x=np.random.default_rng(0).random((40, 3)), y=np.arange(40) % 2)
    for reader, name in (("image_folder", "scans"), ("npz", "a.npz")):
        reading = f"dataset={reader} dataset.path={tmp_path / name} model=logreg"
        assert result_of(train(tmp_path / reader, reading, SHORT))["epsilon"] <= 3


def test_a_posterior(tmp_path, capsys):
    table = write_table(tmp_path / "a.csv", visits(), VISIT_COLUMNS)
    folder = (
        train(
            tmp_path, "dataset=csv dataset.label=ill", table, "task=posterior wandb.mode=disabled"
        )
        / "posterior"
    )
    assert pd.read_csv(folder / "coefficients.csv", index_col=0)["mean"]["age"] > 0
    has_extra = bool(find_spec("h5netcdf"))
    assert (folder / "draws.nc").exists() == has_extra
    assert ("--extra netcdf" in capsys.readouterr().out) != has_extra


@pytest.mark.parametrize(
    "options",
    [
        "",
        "model=mixture steps=20",
        pytest.param(
            "model=aim model.rounds=1 model.bins=2 model.pool=100",
            marks=[needs("mbi"), pytest.mark.slow],
        ),
    ],
)
def test_a_synthetic_table(tmp_path, table, options):
    folder = train(tmp_path, *table, "task=synthesize task.rows=50 wandb.mode=disabled", options)
    assert len(pd.read_csv(folder / "sets" / "set1.csv")) == 50


def test_a_missing_extra_is_named_before_discovery_is_paid_for(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "opendp", None)
    reading = write_table(tmp_path / "a.csv", visits(), VISIT_COLUMNS)
    with pytest.raises(SystemExit, match="2"):
        run(tmp_path, "task=synthesize model=aim dataset=csv dataset.ignore=[id]", reading)
    assert "--extra synthesis" in capsys.readouterr().err
    assert Ledger(ledger_root()).accounts() == []


def test_an_estimator():
    x = pd.DataFrame({"age": np.random.default_rng(0).uniform(20, 90, 2000)})
    fitted = PrivateClassifier().fit(x, x.age > 50)
    assert fitted.score(x, x.age > 50) > 0.9


def test_an_own_loop():
    model, (x, y) = small_cnn(), small_images(40)
    private = dpkfc.make_private(
        model,
        torch.optim.SGD(model.parameters(), 0.1),
        cross_entropy,
        dataset_size=40,
        batch_size=20,
        epochs=2,
        epsilon=1.0,
        clip=0.1,
        preconditioner=dpkfc.Kfac(dpkfc.PinkNoise((1, 8, 8)), probes=32),
    )
    for batch in private.batches():
        private.step(x[batch], y[batch])
    assert private.epsilon() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(
    ("options", "module", "extra"),
    [
        ("task=tune task.trials=2", "optuna", "tune"),
        ("engine=opacus", "opacus", "opacus"),
        ("privacy.accountant=prv", "opacus", "opacus"),
        ("model=scatter_linear", "kymatio", "scattering"),
        ("model=timm model.source=test_resnet model.pretrained=false model.side=32 fast=true "
         "trainable=all batch_size=4", "timm", "vision"),
        ("task=dashboard dry_run=true", "wandb_workspaces", "dashboard"),
    ],
)  # fmt: skip
def test_a_side_feature_runs_or_names_its_extra(tmp_path, capsys, options, module, extra):
    if find_spec(module):
        run(tmp_path, SHORT, "model=logreg", options)
        assert "would publish" in capsys.readouterr().out or [*tmp_path.rglob("model.safetensors")]
    else:
        with pytest.raises(SystemExit, match="2"):
            run(tmp_path, SHORT, "model=logreg", options)
        assert f"--extra {extra}`" in capsys.readouterr().err


@needs("transformers", "peft", "sacrebleu")
def test_a_language_model_with_lora_writes_texts(tmp_path):
    standins.write_e2e(tmp_path / "e2e")
    places = f"data_root={tmp_path} model.source={standins.write_gpt2(tmp_path / 'gpt2')}"
    options = "dataset=e2e model=gpt2 batch_size=8 text.length=40 text.beams=1"
    result = result_of(train(tmp_path / "out", SHORT, places, options))
    assert (result["settings"]["trainable"], result["test_bleu"] >= 0) == ("lora", True)


@needs("transformers", "datasets")
def test_an_encoder_on_a_data_set_in_the_hubs_format(tmp_path):
    texts, labels = zip(*standins.reviews(80), strict=True)
    standins.write_parquet(tmp_path / "reviews" / "train.parquet", text=texts, label=labels)
    reading = f"dataset=hf dataset.source={tmp_path / 'reviews'} dataset.text=text"
    reading += " dataset.test_split=null text.length=16"
    model = f"model=hf model.source={standins.write_bert(tmp_path / 'bert')}"
    assert result_of(train(tmp_path / "out", SHORT, reading, model))["epsilon"] <= 3


@needs("transformers", "accelerate", "peft")
def test_trainer(tmp_path):
    from tests.integrations.test_trainer import trainer_of

    trainer = trainer_of(tmp_path, epsilon=2.0)
    trainer.train()
    assert trainer.epsilon() == pytest.approx(2, abs=0.01)


@needs("flwr")
@pytest.mark.slow
def test_a_real_site(tmp_path):
    from tests.federated.test_sites import Study

    study = Study(tmp_path, names=["north"])
    site = study.start("north")
    try:
        assert result_of(train(tmp_path / "out", *study.command("coordinator")))["epsilon"] <= 3
    finally:
        site.kill()
