"""From a file of chats to a model that others can run, to synthetic rows, and to an audit."""

import json
import re
import shutil

import peft
import pytest
import torch
import transformers as hf
from huggingface_hub import constants

import dpkfc
from dpkfc.data.texts.codes import row_of
from dpkfc.integrations.transformers import PrivateTrainer
from tests.commands import assert_same_run, folders, result_of, run, train, weights_of
from tests.language.rows import chat, chats
from tests.standins import write_llama

LEARNS = "epsilon=50 steps=40 batch_size=32 lr=0.02"


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
def published(llama, tmp_path, monkeypatch):
    """The stand-in, as the hub's cache would hold it."""
    home, commit = tmp_path / "hub/models--us--tiny", "a" * 40
    shutil.copytree(llama, home / "snapshots" / commit)
    (home / "refs").mkdir()
    (home / "refs/main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return "us/tiny"


@pytest.mark.parametrize("form", ["adapter", "whole", "from a folder", "all weights"])
def test_an_export_answers_in_transformers_alone_and_through_its_card(
    on, llama, published, tmp_path, monkeypatch, form
):
    command = on(chats(300), llama if form == "from a folder" else published)
    folder = train(tmp_path / "runs", command, LEARNS, "trainable=all" * (form == "all weights"))
    assert all("lora_" in name for name in weights_of(folder)) == (form != "all weights")
    if form != "from a folder":  # the hub moves on, and the adapter stays with its own base
        home = tmp_path / "hub/models--us--tiny"
        write_llama(home / "snapshots" / ("b" * 40)).joinpath("model.safetensors").unlink()
        (home / "refs/main").write_text("b" * 40)
    shipped, whole = tmp_path / "THIS_FOLDER", "task.format=whole" * (form == "whole")
    run(tmp_path, f"task=export task.model={folder} task.output={shipped}", whole)
    assert (shipped / "adapter_config.json").exists() == (form == "adapter")
    assert not any(str(tmp_path.parent).encode() in x.read_bytes() for x in shipped.iterdir())

    ids = hf.AutoTokenizer.from_pretrained(shipped).apply_chat_template(
        chat("q1"), add_generation_prompt=True, return_tensors="pt"
    )["input_ids"]
    kind = peft.AutoPeftModelForCausalLM if form == "adapter" else hf.AutoModelForCausalLM
    theirs = kind.from_pretrained(shipped)(ids).logits
    for source in (folder, shipped):
        torch.testing.assert_close(dpkfc.load(source).module(ids).logits, theirs, atol=1e-4, rtol=0)

    monkeypatch.chdir(tmp_path)
    *_, code, words = re.findall(r"```\w*\n(.*?)```", (shipped / "README.md").read_text(), re.S)
    exec(code, {})
    asked = [{"id": 1, "messages": chat("q3?", "old")}, {"id": 2, "prompt": "q77"}]
    (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, asked)))
    run(tmp_path, words.removeprefix("dpkfc "))
    answered = lines_of(tmp_path / "answers.jsonl")
    assert [(x["id"], x["answer"]) for x in answered] == [(1, "a pub"), (2, "a pub")]
    assert answered[0]["messages"] == asked[0]["messages"]


@pytest.mark.filterwarnings("ignore:release=false")
@pytest.mark.parametrize("method", ["dp_sgd", "dp_kfac_pink", "nonprivate"])
def test_users_train_and_a_lost_file_of_weights_is_written_again(on, tmp_path, method):
    rows = [row | {"who": n // 3} for n, row in enumerate(chats(120))]
    command = on(rows), f"dataset.user=who release=false steps=3 method={method} kfac.probes=8"
    first, second = (train(tmp_path / name, *command) for name in "ab")
    (second / "model.safetensors").unlink()
    assert_same_run(train(tmp_path / "b", *command), first)
    assert any(x.any() for name, x in weights_of(first).items() if "lora_B" in name)


@pytest.mark.filterwarnings("ignore:release=false")
@pytest.mark.parametrize("second", ["lora", "all"])
@pytest.mark.parametrize("first", ["lora", "all"])
def test_a_child_keeps_what_its_parent_has_learnt(on, llama, tmp_path, first, second):
    command, ids = (on(chats(60)), "release=false steps=2"), torch.arange(5, 15)[None]
    parent = train(tmp_path / "a", *command, f"trainable={first} lr=0.05")
    later = f"trainable={second} lr=1e-9 epsilon=6 parent.path={parent}"
    child = dpkfc.load(train(tmp_path / "b", *command, later)).module(ids).logits
    torch.testing.assert_close(child, dpkfc.load(parent).module(ids).logits, atol=1e-4, rtol=0)
    assert (child - hf.AutoModelForCausalLM.from_pretrained(llama)(ids).logits).abs().max() > 0.01


def test_synthetic_texts_follow_codes_that_are_paid_for(on, tmp_path, capsys):
    kinds = [("east", "aaa"), ("west", "zzz"), ("west", "zzz")] * 150 + [("Al Smith's", "zzz")]
    rows = [{"Ward": ward, "text": f"{text} {n}"} for n, (ward, text) in enumerate(kinds)]
    command = on(rows), "task=synthesize dataset.codes=[Ward] dataset.test_share=0.2 trainable=all"
    run(tmp_path, *command, LEARNS, f"task.rows=90 task.output={tmp_path / 'twins'}")
    made, (folder,) = lines_of(tmp_path / "twins/set1.jsonl"), folders(tmp_path)
    assert {(*row,) for row in made} == {("Ward", "text")}
    assert 45 < sum(row["Ward"] == "west" for row in made) < 75
    assert sum(row["text"].startswith("aaa") == (row["Ward"] == "east") for row in made) > 80
    assert result_of(folder)["epsilon"] <= 50
    assert re.search(r"synthetic +90 .* 100.0%\nuntrained", capsys.readouterr().out)
    assert "not private" in (folder / "comparison.html").read_text()

    run(tmp_path, f"task=export task.model={folder} task.output={tmp_path / 'shipped'}")
    assert not any(b"Smith" in x.read_bytes() for x in (tmp_path / "shipped").iterdir())
    more = f"task.model={tmp_path / 'shipped'} task.rows=5 task.output={tmp_path / 'more'}"
    run(tmp_path, "task=sample", more)
    assert len(lines_of(tmp_path / "more/set1.jsonl")) == 5


@pytest.mark.parametrize(
    ("text", "form", "row"),
    [
        ("User: hi\n\nAssistant: yo\n\nUser: cut", "messages", {"messages": chat("hi", "yo")}),
        ("Prompt: a\n\nCompletion: b", "completion", {"prompt": "a", "completion": "b"}),
        ("Assistant: yo", "messages", None),
        ("User: hi", "replies", None),
        ("so\n\nPrompt: a\n\nCompletion: b", "completion", None),
        (" ", "text", None),
    ],
)
def test_a_written_row_is_read_back_in_the_files_form(text, form, row):
    assert row_of(text, form) == row


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:release=false")
def test_the_audit_finds_canaries_without_privacy_alone(on, tmp_path):
    options = "release=false trainable=all lr=0.02 batch_size=64 epochs=25 audit.canaries=200"
    run(tmp_path, on(chats(100)), "task=audit audit=secrets epsilon=1", options)
    record = json.loads(next(tmp_path.glob("*/*/secrets-*/audit.json")).read_text())
    private, plain, untrained = record["measured"]
    assert not record["refuted"]
    assert plain["found_at_1%"] > 0.5 > 0.15 > max(x["found_at_1%"] for x in (private, untrained))
    assert plain["exposure_x100"] == 7
    assert plain["secrets_extracted"] > untrained["secrets_extracted"] == 0


def trainer_of(llama, home, rows, **options):
    model, tokenizer = (
        hf.AutoModelForCausalLM.from_pretrained(llama),
        hf.AutoTokenizer.from_pretrained(llama),
    )
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "max_steps": 2}
    args = hf.TrainingArguments(str(home), use_cpu=True, optim="sgd", learning_rate=1.0, **sizes)
    return PrivateTrainer(
        model,
        args,
        train_dataset=rows,
        processing_class=tokenizer,
        noise_multiplier=0,
        noise_seed=0,
        **options,
    )


def test_trainer_takes_raw_chats_and_its_fast_loss_is_the_models_own(llama, tmp_path):
    fast, usual = (
        trainer_of(llama, tmp_path / str(x), chats(12), log_unprotected_loss=x)
        for x in (False, True)
    )
    for trainer in (fast, usual):
        trainer.train()
    assert type(fast.gradient) is not type(usual.gradient)
    torch.testing.assert_close(
        fast.model.state_dict(), usual.model.state_dict(), atol=1e-4, rtol=1e-3
    )
    with pytest.raises(dpkfc.UsageError, match="row 1: it has no answer"):
        trainer_of(llama, tmp_path, [*chats(1), {"messages": chat("hi")}, *chats(9)])


def test_padding_on_the_left_changes_nothing_and_packing_is_refused(llama, tmp_path):
    rows, weights = [{"input_ids": [*range(1, 3 + n)]} for n in range(12)], []
    for side in ("left", "right"):
        tokenizer = hf.AutoTokenizer.from_pretrained(llama, padding_side=side)
        collator = hf.DataCollatorForSeq2Seq(tokenizer)
        labelled = [x | {"labels": x["input_ids"]} for x in rows]
        (trainer := trainer_of(llama, tmp_path / side, labelled, data_collator=collator)).train()
        weights.append(trainer.model.state_dict())
    torch.testing.assert_close(*weights)
    with pytest.raises(dpkfc.UsageError, match="packs several examples"):
        trainer_of(llama, tmp_path, rows, data_collator=hf.DataCollatorWithFlattening())


@pytest.mark.filterwarnings("ignore:release=false")
def test_adapters_on_a_base_of_four_bits_learn_resume_and_are_exported(on, tmp_path):
    pytest.importorskip("bitsandbytes", reason="the four-bit extra slows every import of peft")
    wide = write_llama(tmp_path / "wide", hidden_size=64, intermediate_size=128)
    command = on(chats(300), wide), LEARNS, "model.four_bit=true release=false"
    folder = train(tmp_path, *command)
    assert result_of(folder)["test_perplexity"] < 2
    weights = weights_of(folder)
    (folder / "result.json").unlink()  # so that it goes on from its checkpoint
    torch.testing.assert_close(weights_of(train(tmp_path, *command)), weights)
    run(
        tmp_path,
        f"task=export task.model={folder} task.output={tmp_path / 'x'} task.allow_seeded=true",
    )
    assert hf.AutoModelForCausalLM.from_pretrained(tmp_path / "x").dtype == torch.float32
