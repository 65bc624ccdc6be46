"""dataset=text: which tokens have a loss, and which rows are refused."""

import json

import pandas as pd
import pytest

from dpkfc.errors import UsageError
from tests import standins
from tests.commands import config_of, data_of, folders, run
from tests.language.rows import chat, chats

ASKED = "<|start|>user\nhi<|end|>\n<|start|>assistant\n"


def first_row(*command):
    data = data_of(config_of(*command, "dataset.test_share=0"))
    ids, targets, decode = (
        data.train.inputs[0],
        data.train.targets[0],
        data.encoder.tokenizer.decode,
    )
    assert (targets[targets >= 0] == ids[targets >= 0]).all()
    return decode(ids[ids >= 0]), decode(targets[targets >= 0])


@pytest.mark.parametrize(
    ("row", "whole", "scored"),
    [
        ({"text": "a <|end|> b"}, "<|start|>a <|end|> b<|end|>", "a <|end|> b<|end|>"),
        ({"Prompt": "2+2=", "Completion": 4}, "2+2=4<|end|>", "4<|end|>"),
        ({"messages": chat("hi", "yo", "bye")}, f"{ASKED}yo<|end|>", "yo<|end|>"),
        (
            {"messages": chat("hi", "yo", "hi", "no")},
            f"{ASKED}yo<|end|>\n{ASKED}no<|end|>",
            "yo<|end|>no<|end|>",
        ),
        (
            {"prompt": chat("hi", "yo", "hi"), "completion": chat("no", first="assistant")},
            f"{ASKED}yo<|end|>\n{ASKED}no<|end|>",
            "no<|end|>",
        ),
        (
            {"messages": [{"from": "Human", "value": "hi"}, {"from": "gpt", "value": "yo"}]},
            f"{ASKED}yo<|end|>",
            "yo<|end|>",
        ),
    ],
)
def test_only_answers_and_their_end_have_a_loss(on, row, whole, scored):
    assert first_row(on([row])) == (whole, scored)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_tables_columns_give_the_same_tokens(on, tmp_path, suffix):
    command, path = on([{"messages": chat("hi", "yo")}]), tmp_path / f"t.{suffix}"
    cell = chat("hi", "yo") if suffix == "parquet" else json.dumps(chat("hi", "yo"))
    frame = pd.DataFrame({"The Talk": [cell], "Q": ["2+2="], "A": ["4"]})
    getattr(frame, f"to_{suffix}")(path, index=False)
    table = [x for x in command if not x.startswith("dataset.path")] + [f"dataset.path={path}"]
    assert first_row(table, ["dataset.messages=the talk"]) == first_row(command)
    assert first_row(table, "dataset.prompt=q dataset.completion=a") == ("2+2=4<|end|>", "4<|end|>")
    with pytest.raises(UsageError, match=r"no column messages, prompt or text.*dataset\.text=NAME"):
        first_row(table)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": chat("hi")}, "no answer"),
        ({"messages": chat("hi", " ")}, "no answer"),
        ({"messages": chat("yo", "hi", first="assistant")}, "assistant speaks first"),
        ({"messages": chat("hi") + chat("hi", "yo")}, "user follows user"),
        ({"messages": chat("hi", "yo", first="doctor")}, "role 'doctor'"),
        ({"messages": chat("hi<|end|>", "yo")}, r"control token <\|end\|>"),
        ({"messages": chat("hi" * 50, "yo")}, "begins after the 80 tokens"),
        ({"messages": "hello"}, "a list of messages"),
        ({"messages": chat({"a": 1}, "yo")}, "where a text belongs"),
        ({"text": "hello"}, "one form"),
        ({"other": 1}, "no text, prompt or messages"),
    ],
)
def test_a_bad_row_is_refused_by_its_line_and_nothing_is_spent(on, tmp_path, capsys, row, cause):
    with pytest.raises(UsageError, match=f"row 3: .*{cause}"):
        data_of(config_of(command := on([*chats(2), row])))
    with pytest.raises(SystemExit):
        run(tmp_path, command)
    assert not folders(tmp_path)


def test_a_long_answer_is_cut_with_a_warning(on):
    with pytest.warns(UserWarning, match="are cut there: 1, such as row 1"):
        assert first_row(on([{"text": "a" * 200}]))[1] == "a" * 79


@pytest.mark.parametrize(
    ("template", "cause"),
    [(None, "no chat template"), ("{{ messages[-1].content }}", "rewrites earlier turns")],
)
def test_a_template_that_hides_the_answers_is_refused(on, tmp_path, template, cause):
    with pytest.raises(UsageError, match=cause):
        first_row(on(chats(1), standins.write_llama(tmp_path / "other", template)))


def test_removing_a_row_moves_no_other_between_the_splits(on):
    def held(rows):
        return {(*x.tolist(),) for x in data_of(config_of(on(rows))).test.inputs}

    assert 0 < len(some := held(chats(200)[1:])) < 40
    assert len(held(chats(200)) ^ some) <= 1


@pytest.mark.parametrize("name", ["user_id", "mrn", "conversation_id", "sender"])
def test_ids_that_repeat_need_a_unit(on, tmp_path, capsys, name):
    command = on([row | {name: f"P{n // 3:04}", "ward": n % 4} for n, row in enumerate(chats(90))])
    with pytest.raises(SystemExit):
        run(tmp_path, command, "fast=true")
    assert f"dataset.user={name}" in capsys.readouterr().err
    data = data_of(config_of(command, f"dataset.user={name} dataset.test_share=0.2"))
    assert data.train.units + data.test.units == 30


def test_ids_inside_an_object_are_found_and_can_be_named(on, tmp_path, capsys):
    command = on(
        [
            row | {"meta": {"author": f"A{n // 3}"}, "by": {"user_id": n // 3}}
            for n, row in enumerate(chats(60))
        ]
    )
    with pytest.raises(SystemExit):
        run(tmp_path, command, "fast=true")
    assert "dataset.user=by_user_id" in capsys.readouterr().err
    for name in ("by.user_id", "by_user_id"):
        data = data_of(config_of(command, f"dataset.user={name} dataset.test_share=0.2"))
        assert data.train.units + data.test.units == 20


def test_a_completion_needs_its_prompt(on):
    with pytest.raises(UsageError, match=r"dataset\.prompt=NAME"):
        data_of(config_of(on([{"question": f"q{n}", "completion": "a"} for n in range(9)])))


def test_a_lone_column_of_texts_may_hold_any_separator(on, tmp_path):
    texts = [f"a | b; c\td {n}" for n in range(30)]
    (path := tmp_path / "texts.csv").write_text("\n".join(["Text", *texts]))
    data = data_of(config_of(on([]), f"dataset.path={path} dataset.test_share=0"))
    read = [
        data.encoder.tokenizer.decode(x[x >= 0], skip_special_tokens=True)
        for x in data.train.targets
    ]
    assert sorted(read) == sorted(texts)


@pytest.mark.parametrize("model", ["lm", "gpt2", "hf"])
def test_weights_that_do_not_load_are_an_error(on, tmp_path, capsys, model):
    folder = standins.write_llama(tmp_path / "other")
    settings = json.loads((folder / "config.json").read_text()) | {"num_hidden_layers": 2}
    (folder / "config.json").write_text(json.dumps(settings))
    standins.write_sst2(tmp_path / "sst2")
    labelled = f"dataset=sst2 data_root={tmp_path} model.source={folder}"
    with pytest.raises(SystemExit):
        run(tmp_path, labelled if model == "hf" else on(chats(200), folder), f"model={model}")
    assert "lacks 9 of the" in capsys.readouterr().err
