"""An exported model predicts from raw rows, and holds nothing that may not leave."""

import csv
import json
import re
import shutil
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import dpkfc
from tests import standins
from tests.commands import QUICK, finish, result_of, run, start, train
from tests.tables import ROLES, VISIT_COLUMNS, VISITS, patients, visits, write_table

pytestmark = pytest.mark.xdist_group("shipping")


def export(folder, output, *more):
    run(output.parent, "task=export", [f"task.model={folder}", f"task.output={output}"], *more)
    return output


def predict(model, source, *more):
    output = source.parent / "scores.csv"
    run(
        source.parent,
        "task=predict",
        [f"task.model={model}", f"task.input={source}", f"task.output={output}"],
        *more,
    )
    with output.open(newline="") as file:
        return list(csv.DictReader(file))


def assert_reproduces(folder, shipped, source):
    found, result = dpkfc.load(shipped).evaluate(source), result_of(folder)
    assert found == pytest.approx({name: result[f"test_{name}"] for name in found}, abs=1e-4)
    assert len(found) > 3


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    home = tmp_path_factory.mktemp("secret_place")
    write_table(home / "test.csv", visits(500, seed=1), VISIT_COLUMNS)
    table = write_table(home / "visits.csv", visits(), VISIT_COLUMNS)
    places = [f"dataset.test_path={home / 'test.csv'}", f"ledger_root={home / 'ledgers'}"]
    folder = train(home / "out", VISITS, table, places)
    return folder, export(folder, home / "shipped"), home / "test.csv"


def test_an_export_holds_only_what_may_leave(trained):
    folder, shipped, _ = trained
    result, files = result_of(folder), {x.name: x.read_bytes() for x in shipped.iterdir()}
    assert files.keys() == {
        "README.md",
        "model.json",
        "model.safetensors",
        "privacy.md",
        "schema.json",
    }
    secrets = (
        "secret_place",
        result["data_fingerprint"][:8],
        folder.name[-10:],
        f"{result['test_auc']:.4f}",
    )
    # The discovery costs about 0.78, and can have the AUC's four digits by chance.
    searched = [re.sub(rb"\| epsilon [\d.]+ \|", b"", content) for content in files.values()]
    assert not [x for x in secrets if any(x.encode() in content for content in searched)]
    statement = files["privacy.md"].decode()
    for part in (
        "| visits |",
        result["weights_sha256"],
        f"on, with noise | {result['subject']['noisy_rows']} |",
        "over 1 run",
    ):
        assert part in statement
    assert dpkfc.load(shipped).statement == statement
    card, auc = files["README.md"].decode(), result["noisy_scores"]["auc"]
    assert "=1+1, east, west" in card
    assert f"| AUC | {auc['value']:.3f} ({auc['low']:.3f} to {auc['high']:.3f}) |" in card
    assert auc["low"] < result["test_auc"] < auc["high"]
    found = f"{100 * result['attack_tpr']['0.01']:g}% at 1%"
    assert all(found in text and "others wrongly accused" in text for text in (card, statement))


@pytest.mark.slow
def test_another_process_reproduces_the_held_out_metrics_from_the_raw_rows(trained, tmp_path):
    folder, shipped, test = trained
    moved = shutil.copytree(shipped, tmp_path / "elsewhere")
    paths = [f"task.model={moved}", f"task.input={test}", f"task.output={tmp_path / 'scores.json'}"]
    assert "a constant" in finish(start(tmp_path, "task=evaluate", paths, cwd=tmp_path))
    found, result = json.loads((tmp_path / "scores.json").read_text()), result_of(folder)
    assert found == pytest.approx({key: result[key] for key in found}, abs=1e-6)


def test_columns_are_matched_by_name_and_odd_cells_are_scored(trained, tmp_path):
    _, shipped, test = trained
    model, frame = dpkfc.load(shipped), pd.read_csv(test)
    expected = model.predict_proba(test)
    shuffled = frame[frame.columns[::-1]].rename(columns=str.upper).drop(columns=["ILL", "NAME"])
    np.testing.assert_allclose(
        model.predict_proba(shuffled.assign(SEEN=pd.to_datetime(frame.seen))), expected
    )
    assert model.classes == ["no", "yes"]
    assert model.predict(frame).tolist() == [model.classes[n] for n in expected.argmax(1)]

    write_table(
        new := tmp_path / "new.csv",
        ["=cmd(),,mars,,", "@b,70,East,2022-01-01,75"],
        "id,age,ward,seen,weight",
    )
    rows = predict(shipped, new, "task.keep=[id]")
    assert [*rows[0]] == ["id", "prediction", "probability_no", "probability_yes", "unseen"]
    assert [row["unseen"] for row in rows] == ["age;seen;ward;weight", ""]
    assert [row["id"] for row in rows] == ["'=cmd()", "'@b"]
    assert all(0 < float(row["probability_yes"]) < 1 for row in rows)
    with pytest.raises(dpkfc.UsageError, match="has no column age"):
        model.predict(frame.drop(columns="Age"))


def test_what_cannot_be_trusted_is_refused(trained, tmp_path, capsys):
    folder, shipped, test = trained
    table = write_table(tmp_path / "t.csv", patients())
    seeded = train(tmp_path / "seeded", QUICK, ROLES, table, "release=false")
    trial = train(tmp_path / "trial", QUICK, ROLES, table, "trial=true validation=0.2")
    damaged = shutil.copytree(shipped, tmp_path / "damaged")
    (damaged / "model.safetensors").write_bytes(
        (shipped / "model.safetensors").read_bytes()[:-1] + b"x"
    )
    for action, message in [
        (lambda: export(seeded, tmp_path / "a"), "noise from a seed"),
        (lambda: export(trial, tmp_path / "a"), "is a trial of a search"),
        (lambda: export(folder, shipped), "is in use"),
        (lambda: export(folder.parent, tmp_path / "a"), "It holds these runs"),
        (lambda: predict(damaged, test), "is damaged"),
        (lambda: predict(shipped, test, [f"task.output={test}"]), "would replace the input"),
    ]:
        with pytest.raises(SystemExit, match="2"):
            action()
        assert message in capsys.readouterr().err
    assert not (tmp_path / "a").exists()
    forced = export(seeded, tmp_path / "a", "task.allow_seeded=true")
    assert "no privacy guarantee" in (forced / "README.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        "dataset.label=[ill,old] dataset.objective=multilabel dataset.ignore=[tags,id]",
        "dataset.label=tags dataset.objective=multilabel dataset.classes=[=a,b] "
        "dataset.ignore=[ill,old,id]",
        "dataset.label=age dataset.objective=regression model=mlp dataset.ignore=[id]",
        "dataset.text=tags text.features=32 dataset.ignore=[id]",
        "dataset.text=tags text.features=32 dataset.ignore=[id,age,ward,seen,name,weight,old]",
    ],
)
def test_every_kind_of_table_ships(tmp_path, options):
    rows = []
    for row in visits(2000):
        is_old = float(row.split(",")[1]) > 55
        rows.append(f"{row},{is_old},{';'.join(['=a'] * is_old + ['b'] * row.endswith('yes'))}")
    table = write_table(tmp_path / "t.csv", rows[500:], VISIT_COLUMNS + ",old,tags")
    write_table(path := tmp_path / "test.csv", rows := rows[:500], VISIT_COLUMNS + ",old,tags")
    folder = train(
        tmp_path / "out", VISITS, table, options, "epsilon=8", [f"dataset.test_path={path}"]
    )
    assert_reproduces(folder, shipped := export(folder, tmp_path / "shipped"), path)
    result = result_of(folder)
    assert result.get("test_auc", result.get("test_r2")) > 0.7
    scores = predict(shipped, path)
    assert len(scores) == len(rows)
    assert not any(row["prediction"].startswith("=") for row in scores)


def test_images_ship(tmp_path):
    for index in range(80):
        folder = tmp_path / ["images", "others"][index // 40] / ["dark", "light"][index % 2]
        folder.mkdir(parents=True, exist_ok=True)
        Image.new("L", (9, 7), index + 150 * (index % 2)).save(folder / f"{index:02}.png")
    paths = [f"dataset.path={tmp_path / 'others'}", f"dataset.test_path={tmp_path / 'images'}"]
    folder = train(
        tmp_path / "out",
        QUICK,
        "dataset=image_folder model=cnn dataset.height=8 batch_size=20",
        paths,
    )
    assert_reproduces(folder, shipped := export(folder, tmp_path / "shipped"), tmp_path / "images")
    assert [row["file"] for row in predict(shipped, tmp_path / "images")][:2] == [
        "dark/00.png",
        "dark/02.png",
    ]


@pytest.mark.parametrize(
    ("options", "targets"),
    [
        ("", lambda x: x.argmax(1)),
        ("dataset.objective=regression dataset.target_range=[-3,3]", lambda x: x[:, 0]),
        ("dataset.objective=multilabel", lambda x: x > 0),
    ],
)
def test_arrays_ship(tmp_path, options, targets):
    x = torch.randn(300, 3).numpy()
    np.savez(path := tmp_path / "a.npz", x=x, y=targets(x))
    np.savez(others := tmp_path / "b.npz", x=-x, y=targets(-x))
    folder = train(
        tmp_path / "out",
        QUICK,
        "dataset=npz",
        options,
        [f"dataset.path={others}", f"dataset.test_path={path}"],
    )
    assert_reproduces(folder, shipped := export(folder, tmp_path / "shipped"), path)
    model = dpkfc.load(shipped)
    assert model.predict(x).tolist() == model.predict(path).tolist()
    with pytest.raises(dpkfc.UsageError, match=r"shape \(2,\)"):
        model.predict(x[:, :2])


def test_a_pretrained_text_model_ships_without_its_source(tmp_path):
    standins.write_bert(source := tmp_path / "secret_place")
    table = write_table(
        path := tmp_path / "t.csv", ["a good film,yes", "bad bad,no"] * 20, "note,y"
    )
    options = (
        "dataset=csv dataset.label=y dataset.text=note model=hf trainable=lora batch_size=20 "
        "text.length=8"
    )
    folder = train(
        tmp_path / "out",
        QUICK,
        options,
        table,
        [f"model.source={source}", f"dataset.test_path={path}"],
    )
    shipped = export(folder, tmp_path / "shipped")
    shutil.rmtree(tmp_path / "secret_place")
    assert not any(b"secret_place" in x.read_bytes() for x in shipped.rglob("*") if x.is_file())
    assert_reproduces(folder, shipped, path)
    assert dpkfc.load(shipped).predict_proba(["a good film"]).shape == (1, 2)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it limits the address space")
def test_running_out_of_memory_gives_a_message(tmp_path):
    program = (
        "import resource, dpkfc.tasks.train, dpkfc.cli; "
        "resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31)); dpkfc.cli.main()"
    )
    wide = (
        QUICK,
        ROLES,
        write_table(tmp_path / "t.csv", patients()),
        "dataset.ignore=[] dataset.buckets.id=4000000",
    )
    output = finish(start(tmp_path, *wide, command=[sys.executable, "-c", program]), code=2)
    assert "the memory ran out" in output
    assert "Traceback" not in output
