"""Hugging Face's Trainer, and the examples of the manual."""

import json
import os
import re
import signal

import pytest
import torch
import transformers as hf
from peft import LoraConfig, get_peft_model

import dpkfc
from dpkfc.integrations.transformers import PrivateTrainer
from tests import standins
from tests.commands import ROOT
from tests.oracle import loop
from tests.processes import spawn


def examples_of(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.M | re.S)


def language_model():
    torch.manual_seed(0)
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    return hf.GPT2LMHeadModel(
        hf.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2, use_cache=False, **dropouts)
    )


ROWS = [{"input_ids": [(n + k) % 20 for k in range(3 + n % 2)], "unused": "x"} for n in range(12)]


def padded(rows):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(x["input_ids"]) for x in rows], True, -100)
    return {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long(), "labels": ids}


def trainer_of(home, model=None, args=(), **options):
    stated = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 8}
    stated |= {
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
        "logging_steps": 1,
        **dict(args),
    }
    options = {"accountant": "rdp", "train_dataset": ROWS, "data_collator": padded} | options
    return PrivateTrainer(
        model or language_model(), hf.TrainingArguments(str(home), **stated), **options
    )


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_step_is_the_loops_with_the_models_own_loss_and_any_padding(tmp_path, checkpointing):
    def own_loss(outputs, ids):
        return torch.nn.functional.cross_entropy(outputs.logits[0, :-1], ids[0, 1:])[None]

    ids = [torch.tensor([row["input_ids"]]) for row in ROWS]
    alone = [loop(language_model(), own_loss, x, x, clip=0.5)[0] for x in ids]
    args = {"gradient_accumulation_steps": 6, "max_steps": 1, "optim": "sgd", "learning_rate": 12.0}
    trainer = trainer_of(
        tmp_path,
        None,
        args | {"gradient_checkpointing": checkpointing},
        noise_multiplier=0,
        clip=0.5,
    )
    trainer.train()
    for name, before in language_model().named_parameters():
        moved = before - trainer.model.get_parameter(name)
        torch.testing.assert_close(moved, sum(x[name] for x in alone).float(), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("asked", [False, True])
def test_the_training_loss_is_logged_only_if_asked(tmp_path, asked):
    args = {"eval_strategy": "steps", "eval_steps": 4, "bf16": asked}
    trainer = trainer_of(
        tmp_path, None, args, eval_dataset=ROWS, epsilon=2.0, log_unprotected_loss=asked
    )
    output = trainer.train()
    logs = json.loads((tmp_path / "checkpoint-8" / "trainer_state.json").read_text())["log_history"]
    keys = {key for entry in (*logs, output.metrics) for key in entry}
    assert keys & {"loss", "train_loss", "eval_loss"} == {
        "eval_loss",
        *["loss", "train_loss"] * asked,
    }
    assert (
        logs[0]["epsilon"] < logs[-1]["epsilon"] == trainer.epsilon() == pytest.approx(2, abs=1e-3)
    )


class Kill(hf.TrainerCallback):
    def on_step_end(self, args, state, control, **options):
        if state.global_step == 5:
            os.kill(os.getpid(), signal.SIGKILL)


def with_lora(home, *callbacks, epsilon=2.0):
    model = get_peft_model(
        language_model(), LoraConfig(r=2, fan_in_fan_out=True, task_type="CAUSAL_LM")
    )
    return trainer_of(
        home,
        model,
        {"save_steps": 3},
        epsilon=epsilon,
        callbacks=[*callbacks],
        ledger="notes",
        budget=2.0,
    )


def until_killed(home):
    with_lora(home, Kill()).train()


@pytest.mark.slow
def test_a_killed_run_resumes_and_ends_at_its_budget(tmp_path):
    (broken := with_lora(tmp_path / "broken")).compute_loss = None  # it must spend nothing
    with pytest.raises(TypeError):
        broken.train()
    (process := spawn(until_killed, tmp_path)).join()
    assert process.exitcode == -signal.SIGKILL
    with pytest.raises(dpkfc.UsageError, match="Resume with the same"):
        with_lora(tmp_path, epsilon=1.0).train(resume_from_checkpoint=True)
    with (
        pytest.raises(dpkfc.UsageError, match="budget"),
        pytest.warns(UserWarning, match="earlier private run"),
    ):
        with_lora(tmp_path).train()
    with pytest.warns(UserWarning, match="2 steps were lost"):
        (trainer := with_lora(tmp_path)).train(resume_from_checkpoint=True)
    assert (trainer.state.global_step, trainer.gradient.steps_taken) == (6, 8)
    assert trainer.epsilon() == pytest.approx(2, abs=1e-3)
    trainer.save_model(tmp_path / "final")
    assert "epsilon = 2," in (tmp_path / "final" / "privacy.md").read_text()
    assert (tmp_path / "final" / "adapter_model.safetensors").exists()


@pytest.mark.parametrize("args", [{"label_smoothing_factor": 0.1}, {"auto_find_batch_size": True}])
def test_what_cannot_be_accounted_is_refused(tmp_path, args):
    with pytest.raises(dpkfc.UsageError, match=next(iter(args))):
        trainer_of(tmp_path, None, args, epsilon=1.0)


def test_the_manuals_example_trains(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (code,) = examples_of("trainer.md")
    exec(
        code.replace(
            "distilbert/distilbert-base-uncased", str(standins.write_bert(tmp_path / "bert"))
        ),
        found := {},
    )
    assert found["trainer"].epsilon() == pytest.approx(3, abs=0.01)
    assert (tmp_path / "reviews" / "privacy.md").exists()


@pytest.mark.parametrize("code", examples_of("opacus.md"), ids=["opacus", "lightning"])
@pytest.mark.filterwarnings("ignore")
def test_the_porting_pages_examples_train(code, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(code, found := {"__name__": "example"})
    assert float(capsys.readouterr().out.split()[-1]) == pytest.approx(3, abs=0.01)
    model, x = getattr(found["model"], "net", found["model"]).eval(), found["x"]
    assert (model(x).argmax(1) == (x[:, 0] > 0)).float().mean() > 0.9
