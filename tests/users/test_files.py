"""From a file with users to the statement, the ledger and the audits."""

import gzip
import json
import re
import struct

import numpy as np
import pytest
import torch
from PIL import Image

import dpkfc
from dpkfc.errors import UsageError
from tests.audit import faults
from tests.audit.audits import audit, failed, finding_of
from tests.commands import config_of, data_of, folders, result_of, run, train, write_idx
from tests.tables import STAYS, VISIT_COLUMNS, VISITS, stays, visits, write_table

SEEDED = "release=false lr=1.0 batch_size=40 epochs=2 privacy.accountant=rdp kfac.probes=64"


def loaded(path, rows, *more):
    return data_of(config_of(STAYS, write_table(path, rows), *more))


def test_removing_a_user_changes_no_other_users_side(tmp_path):
    rows = stays()
    whole = loaded(tmp_path / "a.csv", rows, "validation=0.2")
    gone = rows[0].partition(",")[0]
    rest = loaded(
        tmp_path / "b.csv",
        [x for x in rows[::-1] if not x.startswith(f"{gone},")],
        "validation=0.2",
    )
    sides = [{name: {*x.users} for name, x in data.splits.items()} for data in (whole, rest)]
    assert sum(map(len, sides[0].values())) == len(set().union(*sides[0].values())) == 200
    assert sum(len(sides[0][name] ^ sides[1][name]) for name in sides[0]) == 1


def test_ids_that_differ_in_case_or_padding_are_one_user(tmp_path):
    rows = [f"{x},50,0.5,east,yes" for x in ("Ann", " ann ", "007", "7", "7.0", "bob")]
    with pytest.warns(UserWarning, match=r"count as one, as in rows \d and \d"):
        assert (
            loaded(
                tmp_path / "a.csv", rows, "dataset.classes=[yes,no] dataset.test_share=0"
            ).train.units
            == 3
        )


@pytest.mark.parametrize(
    ("cell", "message"),
    [("", "row 4: column id has no id"), ("N/A", "no id"), ("1.23457E+11", "rounded")],
)
def test_a_missing_or_rounded_id_is_refused(tmp_path, cell, message):
    rows = stays(20)
    with pytest.raises(UsageError, match=message):
        loaded(tmp_path / "a.csv", [*rows[:2], f"{cell},50,0.5,east,yes", *rows[2:]])


def test_a_user_in_two_splits_is_refused(tmp_path):
    write_table(tmp_path / "test.csv", [*stays(10, seed=1), stays()[0].upper()])
    with pytest.raises(UsageError, match="a user is in both"):
        loaded(tmp_path / "a.csv", stays(), f"dataset.test_path={tmp_path / 'test.csv'}")


def test_a_raw_file_trains_by_user_and_shows_no_count_of_rows(tmp_path, capsys):
    rows = [f"u{n // 3},{row.partition(',')[2]}" for n, row in enumerate(visits(9000))]
    # Many rows of one user must not make a category.
    rows += ["lone,50,Secret,2021-05-05,n,60,no"] * 4321
    table = write_table(tmp_path / "a.csv", rows, VISIT_COLUMNS)
    folder = train(tmp_path, VISITS, table, "dataset.user=ID dataset.rows_per_user=8")
    result, statement = result_of(folder), (folder / "privacy.md").read_text()
    assert (result["unit"], result["ledger"]["unit"]) == ("user", "user")
    assert result["subject"]["noisy_users"] == pytest.approx(0.8 * 3001, abs=150)
    assert result["test_auc"] > 0.7
    assert "add or remove one user" in statement
    assert "at most 8 of their rows" in statement
    assert "secret" not in (folder / "roles.yaml").read_text()
    assert not re.search(
        r"\d rows|Rows trained|trained_rows",
        capsys.readouterr().out + statement + json.dumps(result),
    )
    run(tmp_path, "task=export", [f"task.model={folder}", f"task.output={tmp_path / 'out'}"])
    assert "for each user" in (tmp_path / "out" / "README.md").read_text()


@pytest.mark.slow
def test_runs_with_different_units_add_up_only_for_a_row(tmp_path):
    table, totals = write_table(tmp_path / "a.csv", stays()), []
    by_row = STAYS.replace("dataset.user=id", "dataset.ignore=[id]")
    for number, reader in enumerate((STAYS, f"{STAYS} privacy.sampling=examples", by_row)):
        folder = train(tmp_path / str(number), reader, table, "epsilon=1 epochs=3")
        totals.append(result_of(folder)["ledger"])
    assert [(x["unit"], x["has_mixed_units"]) for x in totals] == [("user", False)] * 2 + [
        ("example", True)
    ]
    assert 1.4 < totals[1]["epsilon"] < 1.7
    assert totals[2]["epsilon"] > 2 * totals[1]["epsilon"]


def test_arrays_and_images_have_users(tmp_path):
    x, y, who = np.random.rand(40, 3), np.arange(40) % 2, np.arange(40) // 4
    np.savez(
        tmp_path / "a.npz", x=x, y=y, who=who, x_test=x[:4], y_test=y[:4], who_test=[10, 10, 11, 11]
    )
    data = data_of(
        config_of("dataset=npz dataset.user=who", [f"dataset.path={tmp_path / 'a.npz'}"])
    )
    assert (data.train.units, data.test.units) == (10, 2)
    for place, form in {"folder": "{}/p{}/{}.png", "prefix": "{}/p{}_{}.png"}.items():
        for number in range(12):
            (
                path := tmp_path / place / form.format("ab"[number % 2], number // 4, number)
            ).parent.mkdir(parents=True, exist_ok=True)
            Image.new("L", (4, 4), number).save(path)
        reader = "dataset=image_folder dataset.test_share=0", [f"dataset.path={tmp_path / place}"]
        assert (
            data_of(config_of(*reader, f"dataset.user={place}")).train.owners.bincount().tolist()
            == [4] * 3
        )
    with pytest.raises(UsageError, match="names no user"):
        data_of(config_of(*reader, "dataset.user=folder"))


def test_qmnist_is_mnist_by_writer(tmp_path):
    files = write_idx(tmp_path / "mnist")
    (tmp_path / "qmnist").mkdir()
    for ours, theirs, first in (("train", "train", 0), ("test", "t10k", 100)):
        digits = files[f"{theirs}-labels-idx1-ubyte"].numpy()
        columns = np.zeros((400, 8), ">i4")
        columns[: len(digits), 0], columns[:, 2] = digits, first + np.arange(400) // 10
        content = struct.pack(">3I", 0xC02, 400, 8) + columns.tobytes()
        (tmp_path / "qmnist" / f"qmnist-{ours}-labels-idx2-int.gz").write_bytes(
            gzip.compress(content)
        )
    folder = train(
        tmp_path,
        "dataset=qmnist batch_size=10 fast=true wandb.mode=disabled",
        [f"data_root={tmp_path}"],
    )
    assert result_of(folder)["sampling_rate"] == 10 / 30
    assert result_of(folder)["unit"] == "user"


@pytest.mark.parametrize(
    "options",
    [
        "",
        "method=dp_fedavg_kfac",
        "method=dp_kfac_private",
        "privacy=tree",
        "privacy.sampling=examples dataset.rows_per_user=3",
    ],
)
def test_the_mechanism_audit_does_not_refute_users(tmp_path, options):
    table = write_table(tmp_path / "a.csv", stays())
    finding = finding_of(STAYS, table, SEEDED, "task=audit audit.steps=16", options)
    assert not finding.refutations()
    assert finding.bound(0.05) > 0.2


def test_the_mechanism_audit_refutes_clipping_by_row(tmp_path, monkeypatch):
    faults.clipping_by_row(monkeypatch)
    finding = finding_of(
        STAYS, write_table(tmp_path / "a.csv", stays()), SEEDED, "task=audit audit.steps=16"
    )
    assert "gradient sensitivity" in failed(finding)
    assert finding.bound(0.05) > finding.epsilon_claimed


@pytest.mark.parametrize(
    "options",
    [
        "audit=one_run audit.canaries=60",
        "audit=membership audit.models=4",
        "audit=file audit.models=5",
        "audit=clipbkd audit.models=5",
    ],
)
def test_the_other_audits_take_the_user_as_their_unit(tmp_path, options):
    table = write_table(tmp_path / "a.csv", rows := stays())
    assert not audit(tmp_path, STAYS, table, SEEDED, "method=dp_sgd", options)["refuted"]
    results = [json.loads(path.read_text()) for path in tmp_path.rglob("result.json")]
    assert {x["unit"] for x in results} <= {"user"}
    if "file" in options:
        sizes = {len(path.read_text().splitlines()) for path in tmp_path.rglob("_files/*/*.jsonl")}
        own = sum(row.partition(",")[0] == rows[0].partition(",")[0] for row in rows)
        assert sizes == {len(rows), len(rows) - own}
    elif results:  # whoever is left out, the number of users stays
        assert len({x["sampling_rate"] for x in results}) <= 1 + ("clipbkd" in options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("shots=5", "bounds none"),
        ("method=dp_fedavg privacy.sampling=examples", "privacy.sampling=users"),
        ("privacy=bisr privacy.sampling=examples", "Bisr cannot bound a user"),
        ("dataset.user=null dataset.ignore=[id] dataset.rows_per_user=2", "need users"),
        ("dataset.user=patient", "has no column patient"),
        ("dataset.user=ward", "more than one role"),
        ("task=analyze", "single rows"),
    ],
)
def test_what_cannot_bound_a_user_is_refused(tmp_path, capsys, options, message):
    with pytest.raises(SystemExit):
        run(tmp_path, STAYS, write_table(tmp_path / "a.csv", stays()), SEEDED, options)
    assert message in capsys.readouterr().err
    assert not folders(tmp_path)


def test_a_user_with_a_million_rows_costs_a_step_only_their_cap():
    who = np.concatenate([np.arange(1, 41), np.zeros(10**6, int)])
    x, y, read = torch.zeros(len(who), 2), torch.zeros(len(who)).long(), []
    model = torch.nn.Linear(2, 2)
    loss_fn, optimizer = (
        torch.nn.CrossEntropyLoss(reduction="none"),
        torch.optim.SGD(model.parameters()),
    )
    private = dpkfc.make_private(
        model, optimizer, loss_fn, users=who, batch_size=41, epochs=2, clip=1, noise_multiplier=1
    )
    for batch in private.batches():
        read.append(len(batch))
        private.step(x[batch], y[batch])
    assert read == [40 + 1024] * 2
