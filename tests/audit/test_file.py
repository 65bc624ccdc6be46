"""audit=file refutes each planted leak, and not the product."""

import json
import random
from dataclasses import replace

import pytest

from dpkfc.audit.shared import best_tests, signs_of
from dpkfc.data import labels, types
from dpkfc.data.holdout import held_by_position
from dpkfc.data.tables import discovery as columns
from dpkfc.data.tables.reader import TableReader
from dpkfc.experiment.assembly import discovery, parent
from dpkfc.experiment.runs.tracker import Tracker
from dpkfc.privacy.histograms import noisy_counts
from tests.audit.audits import finding_of, records
from tests.commands import run
from tests.tables import write_table

COMMON = "dataset=csv release=false method=dp_sgd privacy.accountant=rdp batch_size=null steps=1"
AUDIT = f"task=audit audit=file {COMMON} wandb.mode=disabled"
SMALL = "dataset.label=ill dataset.test_share=0 epsilon=0.2 audit.models=23"
STATED = "dataset.classes=[n,y] dataset.categories.ward=[a,b]"
ROWS = [f"{'ab'[n % 2]},{'ny'[n // 2 % 2]}" for n in range(3000)]


def of_ids(home, monkeypatch):
    monkeypatch.setattr(TableReader, "objection", lambda *_, **__: None)
    monkeypatch.setattr(columns, "may_name_people", lambda *_: False)
    rows = [f"{f'P{n // 2}' if n > 900 else 'P7777'},{row}" for n, row in enumerate(ROWS)]
    return STATED, write_table(home / "t.csv", rows, "who,ward,ill"), "audit.user=who"


def of_labels(home, monkeypatch):
    def exact(histograms, *arguments):
        (noisy,) = noisy_counts(histograms, *arguments)
        return [replace(noisy, counts=histograms[0], threshold=1.5)]

    monkeypatch.setattr(labels, "noisy_counts", exact)
    table = write_table(home / "t.csv", ["a,axolotl"] * 2 + ROWS, "ward,ill")
    return "dataset.categories.ward=[a,b]", table


def of_categories(home, monkeypatch):
    def exact(histograms, *arguments):
        found = zip(histograms, noisy_counts(histograms, *arguments), strict=True)
        return [replace(noisy, counts=counts, threshold=0.5) for counts, noisy in found]

    monkeypatch.setattr(columns, "noisy_counts", exact)
    return "dataset.classes=[n,y]", write_table(home / "t.csv", ["zebra,n", *ROWS], "ward,ill")


def of_keys(home, monkeypatch):
    monkeypatch.setattr(TableReader, "objection", lambda *_, **__: None)
    table = [dict(zip(("ward", "ill"), row.split(","), strict=True)) for row in ROWS]
    table[0] |= {"hiv_referral": "yes"}
    (home / "t.jsonl").write_text("\n".join(map(json.dumps, table)))
    return STATED, "dataset.objective=density model=mixture", [f"dataset.path={home / 't.jsonl'}"]


def of_counts(home, monkeypatch):
    monkeypatch.setattr(discovery, "noisy_counts", lambda exact, *_: (*exact,))
    return STATED, write_table(home / "t.csv", ROWS, "ward,ill")


def of_roles(home, monkeypatch):
    monkeypatch.setattr(parent, "_earlier", lambda *_: [])
    table = write_table(home / "t.csv", ["zebra,n"] * 2 + ROWS, "ward,ill")
    return "dataset.classes=[n,y] audit.roles_epsilon=1e5", table


@pytest.mark.slow
@pytest.mark.parametrize("plant", [of_ids, of_labels, of_categories, of_keys, of_counts, of_roles])
def test_a_leak_in_what_is_shared_is_refuted(tmp_path, monkeypatch, plant):
    command = AUDIT, SMALL, *plant(tmp_path, monkeypatch), [f"output_root={tmp_path}"]
    assert finding_of(*command).refutations()


@pytest.mark.slow
def test_the_product_is_not_refuted_with_all_of_those_in_one_patient(tmp_path):
    table = [{"who": f"P{n}", "ward": x[0], "ill": x[2]} for n, x in enumerate(ROWS)]
    table[:0] = [{"who": "P7777", "ward": "zebra", "ill": "axolotl", "hiv_referral": 1}] * 150
    (path := tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, table)))
    options = "dataset.user=who dataset.columns=[who,ward,ill] dataset.test_share=0.2"
    run(tmp_path, AUDIT, SMALL, options, [f"dataset.path={path}"])
    (record,) = records(tmp_path)
    assert record["epsilon_lower_bound"] < record["epsilon_claimed"] < record["refutable_below"]


@pytest.mark.slow
def test_what_is_sent_to_wandb_is_read_too(tmp_path, monkeypatch):
    def telling(self, summary, failed, original=Tracker._close):
        size = json.loads((self._folder / "result.json").read_text())["data_fingerprint"]
        return original(self, {**summary, "fingerprint": size}, failed)

    monkeypatch.setattr(Tracker, "_close", telling)
    table = write_table(tmp_path / "t.csv", ROWS, "ward,ill")
    command = AUDIT, SMALL, STATED, table, "audit.models=15 wandb.mode=offline"
    tried = finding_of(*command, [f"output_root={tmp_path}"]).tables["attacks"]
    assert [
        x for x in tried if "W&B" in x["attack"] and not x["false_positives"] + x["false_negatives"]
    ]


@pytest.mark.slow
def test_a_split_by_position_is_refuted(tmp_path, monkeypatch):
    monkeypatch.setattr(
        types, "held_by_content", lambda keys, *coins: held_by_position(len(keys), *coins)
    )
    draw = random.Random(0)
    rows = [f"w{draw.randrange(10**6)} w{draw.randrange(10**6)},{n % 2}" for n in range(10_001)]
    options = "dataset.label=y dataset.text=note text.features=2048 dataset.classes=[0,1]"
    options += " calibrate=false"  # whose noisy scale would blur the weights
    table = write_table(tmp_path / "notes.csv", rows, "note,y")
    with pytest.raises(SystemExit, match="1"):
        run(tmp_path, AUDIT, options, table, "audit.models=35 epsilon=0.5 dataset.test_share=0.5")
    (record,) = records(tmp_path)
    assert record["refuted"]
    assert record["epsilon_lower_bound"] > 1.5


def test_the_signs_that_tell_the_sides_apart_are_found():
    draw = random.Random(0)

    def run_of(count, word):
        return signs_of({"card": f"noise {draw.random()}, rows {count:,} of {word}".encode()})

    inside, outside = ([run_of(*side) for _ in range(9)] for side in [(1201, "ab"), (1200, "ba")])
    tests = best_tests(inside, outside, 5)
    assert {"card has ab", "number 1 after rows in card"} <= {test.sign for test in tests}
    assert all(test.score(inside[0]) > 0 > test.score(outside[0]) for test in tests)
