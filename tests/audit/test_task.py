import json
import shutil

import pandas as pd
import pytest
import torch

from dpkfc.audit import bounds
from dpkfc.data import Split
from dpkfc.data.edits import Edit
from dpkfc.engine.batches import take
from dpkfc.errors import UsageError
from dpkfc.tasks.audited import AuditedRun
from dpkfc.training.objectives import OBJECTIVES
from tests.audit import faults
from tests.audit.audits import SMALL, audit, finding_of, records
from tests.commands import QUICK, config_of, data_of, run
from tests.report import wandb_files
from tests.standins import write_bert, write_sst2

LEAKY = "method=nonprivate model=mlp lr=0.1"
FEW = {
    "mechanism": "",
    "one_run": "audit.canaries=20",
    "clipbkd": "audit.models=5",
    "membership": "audit.models=4",
}


@pytest.mark.slow
def test_an_audit_is_saved_tracked_and_reported(tmp_path, capsys):
    record = audit(tmp_path, SMALL, "wandb.mode=offline epsilon=2")
    assert 1.5 < record["epsilon_lower_bound"] < record["epsilon_claimed"] <= 2
    assert (record["confidence"], record["refuted"], record["format_version"]) == (0.95, False, 1)
    (folder,) = tmp_path.glob("default/audits/mechanism-*")
    assert (folder / "figure.pdf").read_bytes().startswith(b"%PDF")
    (path,) = wandb_files.run_files(folder)
    assert wandb_files.summary(path)["epsilon_lower_bound"] == record["epsilon_lower_bound"]
    assert wandb_files.run_info(path).job_type == "audit"
    assert list(path.parent.rglob("audit_figure*.png"))

    capsys.readouterr()
    run(tmp_path, "task=report")
    assert f"{record['epsilon_lower_bound']:.3g}" in capsys.readouterr().out
    page = (tmp_path / "default/report/report.html").read_text()
    assert "not refuted" in page
    assert f'<img alt="{folder.name}"' in page
    assert "## Audits" in (tmp_path / "default/report/report.md").read_text()

    (folder / "audit.json").write_text(json.dumps(record | {"refuted": "no"}))
    run(tmp_path, "task=report")
    assert "its audit.json has a bad refuted" in capsys.readouterr().out


@pytest.mark.slow
def test_a_refuted_claim_exits_non_zero_after_the_whole_grid(tmp_path, monkeypatch, capsys):
    faults.preconditioning_after_clipping(monkeypatch)
    with pytest.raises(SystemExit, match="1"):
        run(tmp_path, "-m task=audit", SMALL, "method=dp_kfac_pink,dp_sgd")
    assert "REFUTED: epsilon is at least" in capsys.readouterr().err
    verdicts = {record["method"]: record["refuted"] for record in records(tmp_path)}
    assert verdicts == {"dp_kfac_pink": True, "dp_sgd": False}
    run(tmp_path, "task=report")
    assert "(refuted): epsilon is at least" in capsys.readouterr().out


@pytest.mark.slow
def test_one_run_finds_canaries_in_proportion_to_the_noise(monkeypatch):
    options = SMALL, "audit=one_run model=mlp batch_size=727 epochs=8 audit.canaries=300"
    exposed = finding_of(*options, LEAKY, "epochs=30")
    assert all(row["correct"] >= 55 for row in exposed.tables["attacks"][::2])
    assert exposed.bound(0.05) > 2
    assert finding_of(*options, "epsilon=1").refutations() == []
    monkeypatch.setattr(faults.GaussianNoise, "add_to", lambda *unused: None)
    assert finding_of(*options, "epsilon=1").refutations()


@pytest.mark.slow
def test_the_poison_shows_without_noise_and_not_with_it(tmp_path):
    options = QUICK, "audit=clipbkd audit.models=15 audit.copies=8"
    exposed = audit(tmp_path / "plain", *options, "method=nonprivate")
    errors = [exposed["measured"][0][key] for key in ("false_positives", "false_negatives")]
    expected = bounds.from_errors(*errors, 12, 1e-5, 0.05, copies=8)  # 3 a side set the threshold
    assert 0 < exposed["epsilon_lower_bound"] == pytest.approx(expected)
    hidden = audit(tmp_path / "private", *options, "audit.models=5 epsilon=0.1")
    assert (hidden["epsilon_lower_bound"], hidden["refuted"]) == (0, False)
    plans = [json.loads(p.read_text()) for p in tmp_path.glob("private/*/audits/*/*/result.json")]
    assert sorted(plan["sampling_rate"] for plan in plans) == [256 / 1462] * 10 + [256 / 1454]


@pytest.mark.slow
def test_membership_is_inferred_from_an_overfitted_model_and_resumes(tmp_path):
    options = QUICK, LEAKY, "audit=membership audit.per_class=[5] batch_size=16 epochs=20"
    loss, lira = audit(tmp_path, *options, "audit.models=8")["measured"]
    assert lira["tpr_at_1%"] > max(0.08, loss["tpr_at_1%"])
    (folder,) = tmp_path.glob("default/audits/membership-*")
    classes = pd.read_csv(folder / "classes.csv")
    assert len(classes) == 20
    assert classes.examples.mean() == pytest.approx(5, abs=0.5)

    lost, *kept = sorted(tmp_path.glob("default/audits/models/*/result.json"))
    shutil.rmtree(lost.parent)
    written = [path.stat().st_mtime_ns for path in kept]
    assert audit(tmp_path, *options, "audit.models=8")["measured"] == [loss, lira]
    assert [path.stat().st_mtime_ns for path in kept] == written


@pytest.mark.slow
@pytest.mark.parametrize("kind", FEW)
def test_every_audit_takes_tokens_and_a_frozen_backbone(tmp_path, capsys, kind):
    write_sst2(tmp_path / "data" / "sst2")
    places = [f"data_root={tmp_path / 'data'}", f"model.source={write_bert(tmp_path / 'bert')}"]
    options = f"dataset=sst2 model=hf text.length=16 batch_size=16 audit={kind} {FEW[kind]}"
    record = audit(tmp_path / "out", QUICK, options, places)
    assert record["epsilon_lower_bound"] <= record["epsilon_claimed"]
    assert not record["refuted"]
    too_small = kind != "mechanism"
    assert ("verdict: not tested" in capsys.readouterr().out) == too_small


@pytest.mark.parametrize(
    ("objective", "targets"),
    [
        ("classification", torch.tensor([2, 1])),
        ("multilabel", torch.ones(2, 3)),
        ("next_token", torch.ones(2, 4).long()),
    ],
)
def test_a_blank_has_no_gradient(objective, targets):
    logits = torch.randn(
        *targets.shape, *([] if targets.is_floating_point() else [3]), requires_grad=True
    )
    targets[1] = -100
    OBJECTIVES[objective](3).loss(logits, targets).sum().backward()
    assert logits.grad[0].any()
    assert not logits.grad[1].any()


def test_an_edit_keeps_blanks_and_adds_rows(tmp_path):
    config = config_of(QUICK, [f"output_root={tmp_path}"])
    whole = data_of(config).train
    added = Split(take(whole.inputs, [9]) + 0.5, torch.tensor([7]))
    model = AuditedRun(config, torch.device("cpu")).model(
        "any", Edit(torch.tensor([3, 5]), 2, added)
    )
    edited = data_of(model.config).train
    assert edited.targets.tolist() == [*whole.targets[[3, 5]].tolist(), -100, -100, 7]
    assert torch.equal(edited.inputs[[0, 1, 4]], torch.cat([whole.inputs[[3, 5]], added.inputs]))
    (path,) = tmp_path.rglob("_edits/*")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(UsageError, match="cannot be used"):
        data_of(model.config)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("audit=membership release=true", "release=true forbids"),
        ("audit=one_run launcher=slurm", "nothing to submit"),
        ("audit=one_run audit.canaries=9999", "more than the 1454 examples"),
        ("audit=membership audit.per_class=[2]", "more than the 39 examples"),
        ("audit.stesp=3", "Did you mean audit.steps"),
        ("task.confidence=95", "task.confidence=95 is not valid"),
        ("-m task=audit,train", "a command of its own"),
    ],
)
def test_bad_input_is_refused(tmp_path, capsys, options, message):
    with pytest.raises(SystemExit, match="2"):
        run(tmp_path, "task=audit", QUICK, options)
    assert message in capsys.readouterr().err
    assert not records(tmp_path)
