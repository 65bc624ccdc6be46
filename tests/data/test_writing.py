import json
import math

import pytest
import torch
from torch.nn import functional

from dpkfc import UsageError
from dpkfc.data.benchmarks.writing import DART, E2E
from dpkfc.evaluation.evaluator import Evaluator
from dpkfc.evaluation.generation import overlap_scores, write_texts
from dpkfc.experiment.assembly.assemble import build_model
from dpkfc.experiment.assembly.devices import CPU
from dpkfc.training.objectives import NextToken
from tests.commands import config_of, data_of, metrics_of, result_of, run, train
from tests.standins import write_gpt2

PAIRS = [
    ("Al", "it is a pub"),
    ("Al", "it is a pub ok"),
    ("Café", "it is a pub"),
    ("Bo", "it is a pub"),
]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    root = tmp_path_factory.mktemp("writing")
    records = [
        {"tripleset": [[name, "IS", "x"]], "annotations": [{"text": text}]} for name, text in PAIRS
    ]
    rows = "".join(f'"name[{name}], is[x]",{text}\n' for name, text in PAIRS)
    for publisher, name in ((E2E, "e2e"), (DART, "dart")):
        (root / name).mkdir()
        for split, (file, _) in publisher.files.items():
            copies = 16 if split == "train" else 1
            text = "mr,ref\n" + rows * copies if name == "e2e" else json.dumps(records * copies)
            (root / name / file).write_text(text, "utf-8")
    model = write_gpt2(root / "gpt2")
    return [f"data_root={root}", f"model.source={model}", "text.length=40", "wandb.mode=disabled"]


@pytest.mark.parametrize(("name", "source"), [("e2e", "name: Al, is: x"), ("dart", "Al: IS: x")])
def test_only_the_reference_has_a_loss_and_references_are_grouped(small, name, source):
    data = data_of(config_of(small, f"dataset={name} dataset.rows=10"))
    inputs, targets = data.fetcher(data.test, CPU)(torch.tensor([0]))
    decode = data.prompts.tokenizer.decode
    assert len(data.train) == 10
    assert decode(targets[targets >= 0]) == "it is a pub<|endoftext|>"
    whole = decode(inputs["input_ids"][inputs["attention_mask"] == 1])
    assert whole == f"{source}<|endoftext|>it is a pub<|endoftext|>"
    assert data.prompts.references == [
        ["it is a pub", "it is a pub ok"],
        ["it is a pub"],
        ["it is a pub"],
    ]


@pytest.mark.parametrize(
    ("publisher", "content"),
    [
        (E2E, b""),
        (E2E, b"mr,ref\nno facts,text\n"),
        (E2E, b"mr,ref\n\xff"),
        (DART, b"{"),
        (DART, b"[{}]"),
        (DART, b"[]"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, publisher, content):
    (tmp_path / (name := publisher.files["train"][0])).write_bytes(content)
    with pytest.raises(UsageError, match=f"{name} cannot be read"):
        publisher.pairs(tmp_path, "train")


def test_batched_decoding_and_perplexity_equal_a_loop(small):
    config = config_of(small, "dataset=e2e trainable=all")
    data = data_of(config)
    model, prompts = build_model(config, data, CPU, False).eval(), data.prompts
    with torch.no_grad():
        for weight in model.parameters():  # or it repeats one letter
            weight.normal_(std=0.5)
    expected, losses = [], []
    for prompt, references in zip(prompts.ids, prompts.references, strict=True):
        ids = list(prompt)
        while len(ids) < 40 and (ids == prompt or ids[-1] != 256):
            ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
        expected.append(
            prompts.tokenizer.decode(ids[len(prompt) :], skip_special_tokens=True).strip()
        )
        for reference in references:
            whole = torch.tensor([*prompt, *prompts.tokenizer.encode(reference), 256])
            logits = model(whole[None]).logits[0, len(prompt) - 1 : -1]
            losses += functional.cross_entropy(
                logits, whole[len(prompt) :], reduction="none"
            ).tolist()
    assert write_texts(model, prompts, 1, None) == expected
    found = Evaluator(NextToken(data.classes), 3)(
        model, data.fetcher(data.test, CPU), torch.arange(4)
    )
    assert found["perplexity"] == pytest.approx(math.exp(sum(losses) / len(losses)), rel=1e-4)


def test_scores_use_every_reference():
    references = [["no match at all", "a b c d e"], ["f g h i j"]]
    assert overlap_scores(["a b c d e", "f g h i j"], references) == pytest.approx(
        {"bleu": 100, "rouge_l": 100}
    )
    short = overlap_scores(["a b c d e", "f g h i"], references)
    assert short == pytest.approx({"bleu": 100 * math.exp(1 - 10 / 9), "rouge_l": 100 * 17 / 18})


@pytest.mark.slow
def test_a_model_learns_to_write(small, tmp_path, capsys):
    options = "trainable=all optimizer=adam batch_size=32 epochs=30 eval_epochs=30 eval_start=true"
    rate = "lr=0.01"  # auto would take these random weights for pretrained ones
    folder = train(
        tmp_path, small, "dataset=e2e noise_multiplier=0.1 kfac.probes=16", options, rate
    )
    before, after = metrics_of(folder)[0], result_of(folder)
    assert before["test_bleu"] == 0
    assert after["test_bleu"] > 80
    assert after["test_perplexity"] < 2 < 100 < before["test_perplexity"]
    assert len((folder / "texts.jsonl").read_text().splitlines()) == 3
    run(tmp_path, "task=report")
    assert "ROUGE-L" in (tmp_path / "default/report/report.md").read_text()


def test_lora_trains_on_dart_with_beams(small, tmp_path):
    folder = train(
        tmp_path, small, "dataset=dart fast=true batch_size=8 text.beams=2 kfac.probes=8"
    )
    assert result_of(folder)["settings"]["trainable"] == "lora"
    assert 0 <= result_of(folder)["test_rouge_l"] < 50
