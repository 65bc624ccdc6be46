"""What a release on private data must not show, and must not spend for nothing."""

import json
import random

import numpy as np
import pandas as pd
import pytest
import yaml
from PIL import Image

from dpkfc.privacy.ledger.place import ledger_root
from dpkfc.privacy.ledger.store import Ledger
from tests.commands import folders, result_of, run, train
from tests.tables import ROLES, VISIT_COLUMNS, VISITS, patients, visits, write_table

ONE_RELEASE = "privacy.accountant=rdp wandb.mode=disabled method=dp_sgd"
QUICK = f"steps=3 {ONE_RELEASE}"
TABLE = f"{QUICK} dataset=csv dataset.label=ill"


def refusal(capsys, home, *command):
    with pytest.raises(SystemExit, match="2"):
        run(home / "refused", *command)
    assert not (home / "refused").exists()
    return capsys.readouterr().err


def is_free():
    return not Ledger(ledger_root()).accounts()


def exported(folder):
    run(folder, "task=export", [f"task.model={folder}", f"task.output={folder / 'shipped'}"])
    return b"".join(path.read_bytes() for path in (folder / "shipped").iterdir()).lower()


def stays_with_a_long_one(form):
    draw = random.Random(0)
    people = [*range(1000, 2000)] * 2 + [1777] * 150
    return [
        f"{form.format(n)},{draw.randrange(20, 90)},{draw.choice('ab')},{draw.choice('ny')}"
        for n in people
    ]


@pytest.mark.parametrize(
    ("heading", "form"),
    [
        *[("Patient ID", "{}"), ("who", "P{}"), ("x", "{}"), ("case_no", "7{}1")],
        *[("Surname", "B{} C"), ("CHI", "7{}31"), ("x", "943 {} 11")],
    ],
)
def test_ids_that_repeat_are_refused_and_never_become_categories(tmp_path, capsys, heading, form):
    table = write_table(tmp_path / "t.csv", stays_with_a_long_one(form), f"{heading},age,ward,ill")
    assert "looks like ids" in refusal(capsys, tmp_path, TABLE, table)
    assert "looks like ids" in refusal(capsys, tmp_path, TABLE, table, "task=synthesize")
    assert is_free()
    folder = train(tmp_path, TABLE, table, "dataset.unit=row epsilon=8")
    assert [*yaml.safe_load((folder / "roles.yaml").read_text())["categories"]] == ["ward"]


@pytest.mark.parametrize(
    ("heading", "people"),
    [
        ("Patient Identifier", 60),
        ("study_id", 60),
        ("pseudonym", 60),
        ("who", 40),
        ("patient_id", 8),
    ],
)
def test_a_few_people_with_many_rows_each_are_noticed_too(tmp_path, capsys, heading, people):
    rows = [f"p{310_063 + 97 * (n % people)},{n % 70},{n // 7 % 2}" for n in range(6000)]
    table = write_table(tmp_path / "t.csv", rows, f"{heading},age,ill")
    assert "looks like ids" in refusal(capsys, tmp_path, TABLE, table)
    assert b"p31" not in exported(train(tmp_path, TABLE, table, "dataset.unit=row"))


def test_people_with_several_stays_are_noticed_if_stays_are_the_users(tmp_path, capsys):
    rows = [f"{n // 2},{n // 6},{n % 70},{n // 7 % 2}" for n in range(3000)]
    table = write_table(tmp_path / "t.csv", rows, "stay,patient_id,age,ill")
    assert "user=patient_id" in refusal(capsys, tmp_path, TABLE, table, "dataset.user=stay")


def test_measurements_codes_and_flags_are_not_taken_for_ids(tmp_path):
    draw = np.random.default_rng(0)
    columns = {
        "households": draw.lognormal(6, 0.7, 4000).astype(int),
        "income": draw.integers(20_000, 200_000, 4000),
        "diagnosis": [f"E{n}" for n in draw.zipf(1.5, 4000) % 900],
        "admission_type_id": draw.integers(1, 4, 4000) * 2,
        "PT": draw.integers(10, 25, 4000),
        "name": draw.choice([*"abcdefgh"], 4000),
        "band": draw.choice(["1000-2000", "2000-3000"], 4000),
        "student": draw.choice(["no", "yes"], 4000),
        "ill": draw.integers(2, size=4000),
    }
    pd.DataFrame(columns).to_csv(path := tmp_path / "t.csv", index=False)
    folder = train(tmp_path, TABLE, [f"dataset.path={path}"])
    assert "ignore" not in yaml.safe_load((folder / "roles.yaml").read_text())


def test_an_array_of_ids_is_refused_too(tmp_path, capsys):
    rows = np.arange(400)
    np.savez(path := tmp_path / "a.npz", x=rows[:, None] / 400, y=rows % 2, patient_id=rows // 2)
    command = QUICK, "dataset=npz", [f"dataset.path={path}"]
    assert "dataset.user=patient_id" in refusal(capsys, tmp_path, *command)
    assert result_of(train(tmp_path, *command, "dataset.unit=row"))["unit"] == "example"


def with_labels(kind, home, labels):
    numbers = np.arange(len(labels))
    if kind == "arrays":
        np.savez(home / "a.npz", x=numbers[:, None] / len(labels), y=labels)
        return "dataset=npz", [f"dataset.path={home / 'a.npz'}"]
    if kind == "images":
        for number, label in enumerate(labels):
            (home / "images" / label).mkdir(parents=True, exist_ok=True)
            image = Image.new("RGB", (2, 2), (number % 256, number // 256, 0))
            image.save(home / "images" / label / f"{number}.png")
        options = "dataset=image_folder dataset.height=2 dataset.width=2 model=logreg"
        return options, [f"dataset.path={home / 'images'}"]
    role = "dataset.text=x text.features=64" if kind == "texts" else "dataset.ranges.x=[0,999]"
    rows = [f"{number},{label}" for number, label in enumerate(labels)]
    return TABLE, role, write_table(home / "t.csv", rows, "x,ill")


@pytest.mark.parametrize("kind", ["arrays", "images", "texts", "stated table"])
def test_labels_that_are_not_stated_are_paid_for(tmp_path, kind):
    data = with_labels(kind, tmp_path, ["cat", "dog"] * 200 + ["axolotl"] * 2)
    folder = train(tmp_path / "out", QUICK, *data, "dataset.test_share=0")
    assert result_of(folder)["class_names"] == ["cat", "dog"]
    assert b"axolotl" not in (text := exported(folder))
    assert b"the labels and the columns' roles that were not stated" in text


def test_labels_that_would_mostly_be_lost_are_refused(tmp_path, capsys):
    data = with_labels("arrays", tmp_path, ["a", "b"] * 200 + [f"c{n // 3}" for n in range(90)])
    assert "have labels too rare" in refusal(capsys, tmp_path, QUICK, *data)
    assert is_free()


def test_a_key_that_one_record_has_is_never_shown(tmp_path, capsys):
    records = [{"age": n % 70, "ill": "ny"[n % 2]} for n in range(900)]
    records[450] |= {"hiv_referral": "yes"}
    (path := tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, records)))
    command = ONE_RELEASE, "dataset=csv", [f"dataset.path={path}"]
    for task in (
        "dataset.label=ill",
        "task=synthesize",
        "task=synthesize dataset.ignore=[hiv_referral]",
    ):
        assert "'dataset.columns=[age,ill]'" in refusal(capsys, tmp_path, *command, task)
    folder = train(tmp_path / "out", *command, "task=synthesize dataset.columns=[age,ill]")
    made = pd.read_csv(folder / "sets" / "set1.csv")
    assert [*made] == ["age", "ill"]
    assert len(made) == result_of(folder)["subject"]["noisy_rows"] != 900
    assert b"hiv" not in exported(folder)


def test_a_column_that_one_parquet_file_has_is_never_shown(tmp_path, capsys):
    (folder := tmp_path / "parts").mkdir()
    frame = pd.DataFrame({"age": np.arange(900) % 70, "ill": np.arange(900) % 2})
    frame[:1].assign(hiv_referral=1).to_parquet(folder / "a.parquet")
    frame[1:].to_parquet(folder / "b.parquet")
    command = ONE_RELEASE, "dataset=csv task=synthesize", [f"dataset.path={folder}"]
    assert "'dataset.columns=[age,ill]'" in refusal(capsys, tmp_path, *command)
    assert b"hiv" not in exported(train(tmp_path / "out", *command, "dataset.columns=[age,ill]"))


def test_roles_carry_their_cost(tmp_path, capsys):
    table = write_table(tmp_path / "t.csv", visits(), VISIT_COLUMNS)
    finder = train(tmp_path / "a", VISITS, table, "epsilon=8 epochs=2")
    reuse = VISITS, table, "epochs=2 batch_size=null", [f"dataset.roles={finder / 'roles.yaml'}"]
    assert "and those cost" in refusal(capsys, tmp_path, *reuse, "epsilon=0.1")
    carried = result_of(train(tmp_path / "b", *reuse))
    roles = yaml.safe_load((finder / "roles.yaml").read_text())
    (finder / "roles.yaml").write_text(yaml.safe_dump(roles | {"cost": []}))
    stated = result_of(train(tmp_path / "c", *reuse))
    assert 2.99 < carried["epsilon"] <= 3
    assert carried["noise_multiplier"] > 1.1 * stated["noise_multiplier"]
    assert carried["ledger"]["runs"] == 2


def test_a_winner_is_not_released_on_the_people_who_chose_it(tmp_path, capsys):
    table = write_table(tmp_path / "t.csv", patients())
    run(tmp_path / "a", QUICK, ROLES, table, "task=tune task.trials=1")
    (winner,) = tmp_path.glob("a/*/tuning/experiment/*.yaml")
    command = ["-cd", winner.parents[1], f"experiment={winner.stem}"], "wandb.mode=disabled"
    copy = write_table(tmp_path / "copy.csv", patients())
    for data in (table, copy):
        assert "chosen by exact scores" in refusal(capsys, tmp_path, *command, data)
    others = write_table(tmp_path / "others.csv", patients(seed=1))
    assert result_of(train(tmp_path / "b", *command, others, "dataset.unrelated=true"))["epsilon"]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (visits(60), "epsilon=1 dataset.budget=1", "no label has enough rows"),
        (visits(200), "epsilon=0.5 dataset.classes=[no,yes]", "no column has enough rows"),
        (
            visits(60),
            "epsilon=1 dataset.label=weight dataset.objective=regression",
            "too few rows for its range",
        ),
        (visits(900), "+model._target_=torch.nn.LazyLinear +model.out_features=2", "_target_"),
    ],
    ids=range(4),
)
def test_a_run_that_would_spend_for_nothing_is_refused(tmp_path, capsys, rows, options, message):
    table = write_table(tmp_path / "t.csv", rows, VISIT_COLUMNS)
    for how in ("", "dry_run=true"):
        assert message in refusal(capsys, tmp_path, TABLE, table, options, how)
    assert is_free()
    assert not folders(tmp_path)


def test_what_no_epsilon_covers_is_refused(tmp_path, capsys):
    table = write_table(tmp_path / "t.csv", patients())
    write_table(tmp_path / "test.csv", patients()[:50] + patients(200, seed=1))
    overlapping = [f"dataset.test_path={tmp_path / 'test.csv'}"]
    for options, message in [("shots=5", "reads every label"), (overlapping, "holds rows of the")]:
        assert message in refusal(capsys, tmp_path, QUICK, ROLES, table, options)
    assert is_free()
