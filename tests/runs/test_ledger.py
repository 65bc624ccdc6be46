"""One budget for a data set."""

import json
import math
import os
import random
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dpkfc
from dpkfc.errors import UsageError
from dpkfc.experiment.runs.checkpoint import load_checkpoint
from dpkfc.privacy.accounting import Releases, compose
from dpkfc.privacy.ledger.account import Entry
from dpkfc.privacy.ledger.store import Claim, Ledger, Subject
from dpkfc.privacy.rounding import format_epsilon
from dpkfc.training import auto, sizes
from tests.commands import PLUGINS, QUICK, drop_receipts, folders, result_of, run, train, weights_of
from tests.oracle import cross_entropy
from tests.processes import spawn
from tests.tables import HEADER, ROLES, patients, write_table

RUN = f"{QUICK} {ROLES} method=dp_sgd epsilon=1 lr=4 batch_size=128"


@pytest.fixture
def table(tmp_path):
    return write_table(tmp_path / "visits.csv", patients())


def accounts():
    return Ledger(Path(os.environ["DPKFC_LEDGERS"])).accounts()


def forget(home, monkeypatch):
    monkeypatch.setenv("DPKFC_LEDGERS", str(home / "another ledger"))
    drop_receipts(home)


def refusal(capsys, *command):
    with pytest.raises(SystemExit, match="2"):
        run(*command)
    return capsys.readouterr().err


def test_runs_add_up_wherever_a_total_is_shown(tmp_path, table, capsys):
    first = result_of(train(tmp_path / "a", RUN, table))
    assert first["epsilon_total"] == first["epsilon"]
    run(tmp_path / "b", RUN, table, "dry_run=true")
    planned = capsys.readouterr().out.splitlines()[-1]
    folder = train(tmp_path / "b", RUN, table)
    second = result_of(folder)
    both = Releases(second["noise_multiplier"], second["sampling_rate"], 2 * second["steps"])
    assert compose((both,), 1e-5).epsilon < second["epsilon_total"] < 2 * second["epsilon"]
    total = f"epsilon {format_epsilon(second['epsilon_total'])} at delta 1.02e-05 over 2 runs"
    likely = float(planned.split("epsilon ")[1].split()[0])
    assert likely == pytest.approx(second["epsilon_total"], abs=0.02)
    texts = [(folder / "privacy.md").read_text(), capsys.readouterr().out.split("\n\n")[1]]
    for command in (["task=report"], ["task=ledger dataset=csv", table]):
        run(tmp_path / "b", *command)
        texts.append(capsys.readouterr().out)
    texts.append((folder.parent / "report" / "report.html").read_text())
    assert [total in text for text in texts] == [True] * 5
    assert "attack_tpr of all runs" in texts[3]
    assert texts[3].count(first["run_id"]) == 2


def test_a_rerun_and_a_deleted_run_are_charged_again_and_a_resume_is_not(
    tmp_path, table, monkeypatch
):
    command = tmp_path / "out", ["-cd", PLUGINS], RUN, "model=scripted", table
    with monkeypatch.context() as patch:
        patch.setenv("SIGNAL_AT", "3")
        with pytest.raises(SystemExit, match="130"):
            run(*command, "dataset.budget=1")
    run(*command)
    run(*command)
    assert len(accounts()[0].entries) == 1
    forget(tmp_path, monkeypatch)
    for extra in ("name=b", "name=b rerun=true"):
        run(*command, extra)
    shutil.rmtree(tmp_path / "out" / "b")
    run(*command, "name=b")
    assert len(accounts()[0].entries) == 3


def test_a_first_run_may_take_the_whole_budget(tmp_path, table, capsys):
    folder = train(tmp_path / "out", RUN, table, "privacy.accountant=pld dataset.budget=1")
    assert 0.99 < result_of(folder)["epsilon_total"] <= 1
    for extra in ("epsilon=0.2", "privacy.accountant=pld rerun=true"):
        assert "Nothing is left" in refusal(capsys, tmp_path / "out", RUN, table, extra)
    assert "cannot change" in refusal(capsys, tmp_path / "out", RUN, table, "dataset.budget=9")
    assert folders(tmp_path / "out") == [folder]
    assert len(list(folder.parent.glob("[!.]*"))) == 1


@pytest.mark.parametrize("many", ["-m seed=0,1,2 lr=1,2", "task=tune task.trials=6"])
def test_a_sweep_that_would_overdraw_is_refused_with_what_is_left(tmp_path, table, capsys, many):
    message = refusal(capsys, tmp_path / "out", RUN, table, "dataset.budget=2", many)
    assert "these 6 runs" in message
    assert not (tmp_path / "out").exists()
    assert accounts() == []
    each = message.split("6 runs of epsilon ")[1].split()[0]
    run(tmp_path / "out", RUN, table, f"dataset.budget=2 epsilon={each} dry_run=true", many)
    assert 1.7 < float(capsys.readouterr().out.split("then be epsilon ")[1].split()[0]) <= 2


@pytest.mark.slow
def test_each_trial_is_charged_once(tmp_path, table):
    for trials in (2, 3, 3):
        run(tmp_path, RUN, table, f"task=tune task.trials={trials} dataset.budget=2")
    assert len(accounts()[0].entries) == 3


@pytest.mark.slow
def test_eight_processes_at_once_never_overdraw(tmp_path, table):
    command = RUN, table, "dataset.budget=2 dataset.classes=[no,yes]"
    processes = [spawn(run, tmp_path / f"{n}", *command, f"seed={n}") for n in range(8)]
    for process in processes:
        process.join()
    assert (
        sorted(process.exitcode for process in processes) == [0] * 4 + [2] * 4
    )  # a fifth would pass 2
    (account,) = accounts()
    assert account.total().epsilon <= 2
    assert {Path(entry.folder) for entry in account.entries} == {
        path.parent for path in tmp_path.glob("*/*/*/ledger.json")
    }


def corrected(rows):
    return [rows[0].replace("yes", "YES").replace("no", "yes").replace("YES", "no"), *rows[1:]]


VERSIONS = {
    "copied": lambda rows: (rows, HEADER),
    "re-sorted": lambda rows: (sorted(rows, key=lambda row: row.split(",")[1]), HEADER),
    "corrected": lambda rows: (corrected(rows), HEADER),
    "renumbered": lambda rows: ([f"x{row}" for row in rows], HEADER),
    "a part": lambda rows: (rows[:200], HEADER),
    "grown": lambda rows: (patients(2000, seed=1) + rows, HEADER),
    "semicolons": lambda rows: ([x.replace(",", ";") for x in rows], HEADER.replace(",", ";")),
}


@pytest.mark.parametrize("version", VERSIONS)
def test_another_version_of_a_file_finds_its_account(tmp_path, table, version):
    train(tmp_path / "a", RUN, table)
    other = write_table(tmp_path / "other.csv", *VERSIONS[version](patients()))
    assert result_of(train(tmp_path / "b", RUN, other))["ledger"]["runs"] == 2


def test_unrelated_people_stay_apart_and_a_joined_file_is_in_both(tmp_path, table):
    west = write_table(tmp_path / "west.csv", patients(seed=1))
    for name, data in enumerate([table, [*west, "dataset.unrelated=true"], west, table]):
        train(tmp_path / str(name), RUN, data)
    assert [len(account.entries) for account in accounts()] == [2, 2]
    train(tmp_path / "c", RUN, write_table(tmp_path / "both.csv", patients() + patients(seed=1)))
    assert [len(account.entries) for account in accounts()] == [3, 3]


def test_a_name_joins_the_account_of_a_known_file(tmp_path, table, capsys):
    train(tmp_path / "a", RUN, table, "dataset.budget=1.6")
    named = result_of(train(tmp_path / "b", RUN, table, "dataset.ledger=007"))
    assert (named["ledger"]["runs"], named["ledger"]["budget"]) == (2, 1.6)
    assert [len(account.entries) for account in accounts()] == [2, 2]
    assert "past its budget" in refusal(capsys, tmp_path / "c", RUN, table, "dataset.ledger=new")


def test_the_same_users_in_another_file_find_their_account(tmp_path):
    common = f"{QUICK} dataset=csv dataset.label=y dataset.classes=[0,1] batch_size=64"
    for user, column, start in [("who", "a", 0), ("patient", "b", 150)]:
        rows = [f"{n % 200 + start},{n * start % 7},{n // 7 % 2}" for n in range(400 + start)]
        table = write_table(tmp_path / f"{user}.csv", rows, f"{user},{column},y")
        stated = f"dataset.user={user} dataset.ranges.{column}=[0,7]"
        total = result_of(train(tmp_path / user, common, table, stated))["ledger"]
    assert total["runs"] == 2


def test_a_colleague_with_another_ledger_goes_on_from_the_receipt(
    tmp_path, table, monkeypatch, capsys
):
    ours = os.environ["DPKFC_LEDGERS"]
    train(tmp_path / "a", RUN, table, "dataset.budget=1.6")
    monkeypatch.setenv("DPKFC_LEDGERS", str(tmp_path / "theirs"))
    assert result_of(train(tmp_path / "b", RUN, table))["ledger"]["runs"] == 2
    monkeypatch.setenv("DPKFC_LEDGERS", ours)
    assert "over 2 runs (of a budget of 1.6)" in refusal(capsys, tmp_path / "c", RUN, table)


def test_a_run_on_a_copy_reaches_the_receipt_of_the_first_file(tmp_path, table, monkeypatch):
    train(tmp_path / "a", RUN, table)
    copy = write_table(tmp_path / "copy.csv", patients())
    train(tmp_path / "b", RUN, copy, "dataset.unrelated=true")  # which it evidently is not
    monkeypatch.setenv("DPKFC_LEDGERS", str(tmp_path / "theirs"))
    assert result_of(train(tmp_path / "c", RUN, table))["ledger"]["runs"] == 3


def test_a_copy_of_a_stopped_run_takes_no_step_twice(tmp_path, table, monkeypatch, capsys):
    command = ["-cd", PLUGINS], RUN, "model=scripted", table, "calibrate=true"
    with monkeypatch.context() as patch:
        patch.setenv("SIGNAL_AT", "3")
        with pytest.raises(SystemExit, match="130"):
            run(tmp_path / "a", *command)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    stopped = result_of(folders(tmp_path / "a")[0])["steps"]
    saved = load_checkpoint(folders(tmp_path / "b")[0])["model"]
    first, copy = (result_of(train(tmp_path / name, *command)) for name in "ab")
    assert (first["steps_lost"], copy["steps_lost"]) == (0, first["steps"] - stopped)
    assert ("noisy_scores" in first, "noisy_scores" in copy) == (True, False)
    assert capsys.readouterr().err.count("has spent the calibration") == 1
    (folder,) = folders(tmp_path / "b")
    torch.testing.assert_close(weights_of(folder), saved)


def test_a_stopped_run_keeps_what_auto_chose(tmp_path, table, monkeypatch):
    command = ["-cd", PLUGINS], RUN, "model=scripted lr=auto epochs=auto batch_size=auto", table
    with monkeypatch.context() as patch:
        patch.setenv("SIGNAL_AT", "3")
        with pytest.raises(SystemExit, match="130"):
            run(tmp_path, *command)
    before = result_of(folders(tmp_path)[0])
    monkeypatch.setattr(sizes, "_CONVEX_STEPS", (7, 7))
    monkeypatch.setattr(auto, "rounded", lambda value: 7.0)
    after = result_of(train(tmp_path, *command))
    assert (after["steps"], after["lr"]) == (before["steps_planned"], before["lr"])


@pytest.mark.parametrize("name", ["visits.csv", "moved.csv"])
def test_a_correction_between_a_kill_and_a_resume_starts_no_second_budget(
    tmp_path, table, monkeypatch, capsys, name
):
    command = tmp_path / "out", ["-cd", PLUGINS], RUN, "model=scripted"
    with monkeypatch.context() as patch:
        patch.setenv("SIGNAL_AT", "3")
        with pytest.raises(SystemExit, match="130"):
            run(*command, table)
    mended = write_table(tmp_path / name, corrected(patients()))
    assert "had other rows" in refusal(capsys, *command, mended)
    run(*command, mended, "rerun=true")
    assert [len(account.entries) for account in accounts()] == [2]


def test_a_parent_is_counted_once(tmp_path, table, monkeypatch):
    parent = [f"parent.path={train(tmp_path / 'a', RUN, table)}"]
    known = result_of(train(tmp_path / "b", RUN, table, parent, "epsilon=2"))
    forget(tmp_path, monkeypatch)
    unknown = result_of(train(tmp_path / "c", RUN, table, parent, "epsilon=2"))
    totals = [x["epsilon_total"] for x in (known, unknown)]
    assert totals == pytest.approx([2 - 0.06] * 2, rel=0.01)  # the counts' divergences are tiny


def test_a_damaged_account_stops_every_release(tmp_path, table, capsys):
    train(tmp_path / "a", RUN, table)
    (path,) = Path(os.environ["DPKFC_LEDGERS"]).glob("*.json")
    assert json.loads(path.read_text())["format_version"] == 2
    assert not path.stat().st_mode & 0o077
    path.write_text(path.read_text()[:100])
    assert "Restore it" in refusal(capsys, tmp_path / "b", RUN, table)


def gaussian(mu):
    releases = (Releases(1 / mu, 1, 1),)
    about = {"run_id": "", "folder": "", "date": "", "delta": 1e-5, "zero_out": False}
    epsilon = compose(releases, 1e-5).epsilon
    return Entry(reservation=str(random.random()), epsilon=epsilon, releases=releases, **about)


@pytest.mark.slow
@given(
    mus=st.lists(st.sampled_from([0.05, 0.2, 0.5, 1]), min_size=2, max_size=8),
    budget=st.sampled_from([1, 3, 8]),
)
def test_the_filter_admits_what_the_closed_form_allows(tmp_path_factory, mus, budget):
    """A Gaussian release has the divergence order x mu^2 / 2."""
    ledger = Ledger(tmp_path_factory.mktemp("ledger"))
    subject, admitted, order = Subject("t", "here", budget=budget), [], None
    for mu in mus:
        fits = gaussian(mu).epsilon <= budget
        if admitted:
            spent = order * sum(x**2 for x in [*admitted, mu]) / 2
            spent += math.log1p(-1 / order) - math.log(1e-5 * order) / (order - 1)
            fits = spent <= budget
        if not fits:
            with pytest.raises(UsageError, match="past its budget"):
                ledger.reserve(Claim(subject, [gaussian(mu)]))
            continue
        total = ledger.reserve(Claim(subject, [gaussian(mu)]))
        admitted.append(mu)
        order = order or ledger.accounts()[0].order
        assert ledger.accounts()[0].order == order
        assert gaussian(math.hypot(*admitted)).epsilon <= total.epsilon + 1e-6


def test_python_claims_steps_in_blocks_and_a_saved_state_gives_the_rest_back():
    def private():
        model, sizes = torch.nn.Linear(2, 2), {"dataset_size": 10, "batch_size": 5, "epochs": 500}
        optimizer, noise = torch.optim.SGD(model.parameters(), 0.1), {"noise_multiplier": 30}
        return dpkfc.make_private(
            model, optimizer, cross_entropy, clip=1, ledger="a", **sizes, **noise
        )

    def take(run, steps):
        for _, rows in zip(range(steps), run.batches(), strict=False):
            run.step(torch.randn(len(rows), 2), rows % 2)

    take(first := private(), 7)
    (second := private()).load_state_dict(state := first.state_dict())
    assert second.steps_taken == 7
    take(second, 1)  # which claims five, and then is killed
    with pytest.raises(dpkfc.UsageError, match="another process has taken step 8"):
        take(first, 1)
    with pytest.warns(UserWarning, match="5 steps"):
        (third := private()).load_state_dict(state)
    assert third.steps_taken == 12
