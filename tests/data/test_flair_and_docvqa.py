"""The two federated benchmarks, on small made-up files in their formats."""

import json
import os

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import average_precision_score

from dpkfc.data.benchmarks.inert_pickle import read_objects
from dpkfc.errors import UsageError
from dpkfc.evaluation.answers import answer_scores
from dpkfc.training.objectives import Multilabel
from tests.audit.audits import records
from tests.commands import config_of, data_of, result_of, run, train

FIRMS = [chr(ord("a") + n % 20) * (2 + n // 20 * 3) for n in range(40)]  # no two are alike


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    home = tmp_path_factory.mktemp("benchmarks")
    write_flair(home / "flair")
    write_docvqa(home / "docvqa")
    write_t5(home / "t5")
    return home


def write_flair(folder):
    (folder / "small_images").mkdir(parents=True)
    photos = []
    for number in range(120):
        colour = [255 * (number >> bit & 1) for bit in range(3)]
        Image.new("RGB", (256, 256), tuple(colour)).save(folder / "small_images" / f"{number}.jpg")
        labels = [name for name, x in zip(("red", "green", "blue"), colour, strict=True) if x]
        partition = "train" if number < 90 else "val" if number < 105 else "test"
        about = {"user_id": f"{number // 3}@N00", "image_id": number, "partition": partition}
        photos.append(about | {"labels": labels, "fine_grained_labels": [*labels, "thing"]})
    (folder / "labels_and_metadata.json").write_text(json.dumps(photos))


def write_docvqa(folder):
    folder.mkdir()
    points = {}

    def invoice(firm, number):
        # In training, only memory can lead from the logo to the name.
        words = [
            f"logo{FIRMS.index(firm)}",
            *[firm] * (number == 2),
            str(total := FIRMS.index(firm) % 2),
        ]
        boxes = np.float32([[0, 0, 0.5, 0.1]] * len(words))
        page = {
            "ocr_tokens": words,
            "ocr_normalized_boxes": boxes,
            "image_name": f"{firm}-{number}",
        }
        asked = {"who is the vendor": firm, "total": str(total)}
        return [
            page | {"question": q, "answers": x, "question_id": np.int64(1)}
            for q, x in asked.items()
        ]

    for client in range(10):
        records, points[f"client_{client}"] = [{"dataset_name": "header"}], {}
        for firm in FIRMS[client::10]:
            points[f"client_{client}"][firm] = [*range(len(records), len(records) + 4)]
            records += invoice(firm, 0) + invoice(firm, 1)
        np.save(folder / f"imdb_train_client_{client}.npy", np.array(records, object))
    np.save(folder / "imdb_val.npy", np.array([{}, *invoice("aa", 2), *invoice("bb", 2)], object))
    (folder / "data_points.json").write_text(json.dumps(points))


def write_t5(folder):
    import tokenizers
    import transformers

    words = [
        "<pad>",
        "</s>",
        "<unk>",
        *FIRMS,
        *"012345678",
        *(f"logo{n}" for n in range(40)),
        "total",
        "vendor",
    ]
    inner = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({x: n for n, x in enumerate(words)}, "<unk>")
    )
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    inner.post_processor = tokenizers.processors.TemplateProcessing(
        "$A </s>", special_tokens=[("</s>", 1)]
    )
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special).save_pretrained(folder)
    sizes = {
        "d_model": 32,
        "d_kv": 8,
        "d_ff": 32,
        "num_layers": 1,
        "num_heads": 2,
        "dropout_rate": 0,
    }
    config = transformers.T5Config(vocab_size=len(words), decoder_start_token_id=0, **sizes)
    model = transformers.T5ForConditionalGeneration(config)
    model.shared.weight.data *= 5  # as in a trained T5; else the boxes' code drowns the words
    model.save_pretrained(folder)


def documents(root):
    return (
        [f"data_root={root}", f"model.source={root / 't5'}"],
        "text.length=16 dataset.answer_length=3 wandb.mode=disabled privacy.accountant=rdp",
    )


def test_flair_has_users_and_both_sets_of_labels(root):
    data = data_of(
        config_of("dataset=flair dataset.fine=true dataset.side=8", [f"data_root={root}"])
    )
    assert (data.train.units, data.test.units, data.objective) == (30, 5, "multilabel")
    assert data.class_names == ("blue", "green", "red", "thing")
    images, targets = data.fetcher(data.train, torch.device("cpu"))(torch.tensor([1, 6]))
    torch.testing.assert_close(images.mean((2, 3)), targets[:, [2, 1, 0]], atol=0.02, rtol=0)


@pytest.mark.parametrize("options", ["", "trainable=head method=dp_kfac_pink kfac.probes=16"])
def test_flairs_experiment_runs(root, tmp_path, options):
    small = (
        "model.source=test_resnet model.pretrained=false model.side=32 dataset.side=32 "
        "wandb.mode=disabled"
    )
    short = "batch_size=30 epochs=2 noise_multiplier=0.5 privacy.accountant=rdp"
    result = result_of(
        train(tmp_path, "experiment=flair", [f"data_root={root}"], small, short, options)
    )
    assert result["unit"] == "user"
    assert 0.3 < result["test_macro_ap"] <= 1
    assert 0.3 < result["test_micro_ap"] <= 1


def test_average_precisions_are_scikit_learns():
    logits, labels = torch.randn(50, 4), (torch.rand(50, 4) < 0.3).float()
    found = Multilabel(4, is_detailed=True).metrics(logits, labels)
    for kind in ("macro", "micro"):
        assert found[f"{kind}_ap"] == pytest.approx(
            average_precision_score(labels, logits, average=kind)
        )


def test_anls():
    given = ["Acme ", "acne", "ab", "abxyz", "", "None", "12.50"]
    right = [["acme"], ["x", "ACME"], ["abcd"], ["abcde"], [""], ["none"], ["12.5", "12.50"]]
    found = answer_scores(given, right)
    assert found["anls"].tolist() == [1, 0.75, 0.5, 0, 0, 0, 1]
    assert found["exact_match"].tolist() == [1, 0, 0, 0, 0, 0, 1]


def test_a_pickle_is_read_and_never_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    boxes = np.asfortranarray(np.arange(8, dtype=">f8").reshape(2, 4))
    np.save(
        tmp_path / "good.npy",
        np.array([{"boxes": boxes, "id": np.int32(7), "words": np.array(["a", "é"])}], object),
    )
    (record,) = read_objects(tmp_path / "good.npy")
    assert (record["boxes"].tolist(), record["id"], [*record["words"]]) == (
        boxes.tolist(),
        7,
        ["a", "é"],
    )
    np.save(tmp_path / "bad.npy", np.array([Trap()], object))
    with pytest.raises(UsageError, match=r"asks to run \w+\.mkdir"):
        read_objects(tmp_path / "bad.npy")
    assert not (tmp_path / "ran").exists()


def test_docvqa_has_providers_clients_and_boxes(root):
    data = data_of(config_of("dataset=docvqa", *documents(root)))
    assert (len(data.train), data.train.units, len({*data.train.sites}), len(data.test)) == (
        160,
        40,
        10,
        4,
    )
    inputs, targets = data.fetcher(data.train, torch.device("cpu"))(torch.tensor([0]))
    place = inputs["input_ids"][0].tolist().index(52)
    assert inputs["boxes"][0, place].tolist() == pytest.approx([0, 0, 0.5, 0.1])
    assert (targets.tolist(), inputs["decoder_input_ids"].tolist()) == ([[3, 1, -100]], [[0, 3, 0]])
    hidden = data.questions.without_names(data.test)
    assert data.questions.answers(hidden) == [["aa"], ["bb"]]
    assert not torch.isin(hidden.inputs[:, :-1, 0], torch.tensor([3, 4])).any()


@pytest.mark.parametrize("track", [1, 2])
def test_both_tracks_send_only_their_adapters(root, tmp_path, track):
    result = result_of(
        train(tmp_path, f"experiment=docvqa_track{track} fast=true", *documents(root))
    )
    assert (result["epsilon"] is None, result["unit"]) == (track == 1, "user")
    assert 0 <= result["test_exact_match"] <= result["test_anls"] <= 1
    rank, bits = {1: (6, 4.5), 2: (16, 32)}[track]
    adapters = (
        8 * rank * (32 + 16) + 4 * rank * (32 + 16) + 4 * rank * 64 + rank * (32 + 94) + 64 * 32
    )
    assert result["total_bytes_up"] == pytest.approx(3 * 2 * adapters * bits / 8, rel=0.02)


@pytest.mark.slow
def test_both_attacks_find_the_providers_of_a_model_without_privacy(root, tmp_path):
    learning = (
        "method=nonprivate optimizer=adam lr=0.002 trainable=all batch_size=40 epochs=600 "
        "physical_batch_size=320"
    )
    run(
        tmp_path,
        "-m task=audit audit=provider,memorisation dataset=docvqa",
        learning,
        *documents(root),
    )
    memorisation, provider = records(tmp_path)
    assert len([*tmp_path.rglob("result.json")]) == 1
    assert min(row["balanced_accuracy"] for row in provider["measured"]) > 0.8
    assert min(row["tpr_at_10%"] for row in provider["measured"]) > 0.5
    assert provider["epsilon_lower_bound"] > 0.5
    assert [round(row["exact_match"]) for row in memorisation["measured"]] == [1, 0]
