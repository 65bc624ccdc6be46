"""What the second released commit has paid for is never paid for again, though defaults differ."""

import pickle
import shutil
import sys

import pytest
import yaml

import dpkfc
from dpkfc.data.schema import Schema
from dpkfc.privacy.ledger.place import ledger_root
from dpkfc.privacy.ledger.store import Ledger
from tests import released, user_programs
from tests.commands import PLUGINS, drop_receipts, folders, result_of, run, train
from tests.tables import ROLES, VISIT_COLUMNS, patients, visits, write_table

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("upgrade"),
    pytest.mark.skipif(sys.version_info >= (3, 12), reason="that commit runs on Python 3.11 alone"),
]
SHARED = f"-cd {PLUGINS} privacy.accountant=rdp kfac.probes=32 wandb.mode=disabled"
TABLE = f"{ROLES} dataset.classes=[no,yes] dataset.path=HOME/table.csv"
CURVE = "task=curve dataset=csv dataset.label=dose model.steps=2 dataset.ranges.age=[0,100]"
CURVE += " dataset.ranges.dose=[0,1]"
WEIGHED = "dataset=csv dataset.label=ill dataset.ranges.weight=[0,200] dataset.other=[weight]"
CASES = {  # name: (overrides, the step at which it is interrupted)
    "discovered": ("dataset=csv dataset.label=ill dataset.path=HOME/visits.csv method=dp_sgd", 0),
    "with_a_rate": (f"{TABLE} lr=0.3", 0),
    "stopped": (f"{TABLE} lr=0.3 model=scripted", 3),
    "benchmark": ("release=true model=logreg epochs=1", 0),
    "posterior": (f"{TABLE} task=posterior steps=30", 0),
    "in_kilograms": (f"{WEIGHED} dataset.path=HOME/weights.csv steps=2", 0),
    "curve": (f"{CURVE} dataset.path=HOME/table.csv", 0),
    "tuned": (f"{TABLE} task=tune task.trials=1 epochs=1 model=mlp", 0),
    "selected": (f"{TABLE} task=select task.trials=8 steps=2", 0),
    "selected_rate": (f"{TABLE} task=select task.trials=8 steps=2 lr=0.3", 0),
}
SCRIPT = f"""
import os, sys
from tests.commands import folders, run
home = sys.argv[1]
os.environ["DPKFC_LEDGERS"] = home + "/ledgers"
for name, (overrides, step) in {CASES!r}.items():
    os.environ["SIGNAL_AT"] = str(step)
    try:
        run(home + "/" + name, {SHARED!r}, overrides.replace("HOME", home))
    except SystemExit as stop:
        assert step and stop.code == 130
trained = folders(home + "/discovered")[0]
run(home, f"task=export task.model={{trained}} task.output={{home}}/shipped")
import pathlib, pickle, runpy
programs, home = runpy.run_path({user_programs.__file__!r}), pathlib.Path(home)
for name in ("opacus", "trainer"):
    (home / name).mkdir()
    programs[name](home / name, 4)
fitted = programs["estimator"]()
(home / "fitted").write_bytes(pickle.dumps([fitted, fitted.predict_proba(programs["FRAME"])]))
"""


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    home, checkout = tmp_path_factory.mktemp("written"), tmp_path_factory.mktemp("released")
    write_table(home / "table.csv", patients())
    write_table(home / "visits.csv", visits(), VISIT_COLUMNS)
    weights = [f"{50 + n / 8} kg,{'yes' if n % 3 else 'no'}" for n in range(600)]
    write_table(home / "weights.csv", weights, "weight,ill")  # which that commit took for words
    released.unpack(checkout, released.SECOND)
    released.execute(checkout, SCRIPT, home)
    return home


@pytest.fixture
def old(written, tmp_path):
    """Copies the ledger and a case's runs, and gives the command that made them."""

    def copy(name):
        shutil.copytree(written / "ledgers", ledger_root(), dirs_exist_ok=True)
        drop_receipts(written)
        shutil.copytree(written / name, tmp_path / "out")
        return tmp_path / "out", SHARED, CASES.get(name, ("",))[0].replace("HOME", str(written))

    return copy


def charges():
    return [x.reservation for account in Ledger(ledger_root()).accounts() for x in account.entries]


@pytest.mark.parametrize("sweep", ["", "-m"])
@pytest.mark.parametrize(
    "name", ["discovered", "with_a_rate", "benchmark", "posterior", "curve", "in_kilograms"]
)
def test_a_finished_release_is_reported(old, name, sweep):
    command = old(name)
    (folder,), before = folders(command[0]), charges()
    result = result_of(folder)
    assert train(*command, sweep) == folder
    assert (result_of(folder), charges()) == (result, before)


@pytest.mark.parametrize("sweep", ["", "-m"])
def test_a_stopped_release_goes_on_under_its_stored_settings(old, sweep):
    command = old("stopped")
    (folder,), before = folders(command[0]), charges()
    planned = result_of(folder)
    assert train(*command, sweep) == folder
    result = result_of(folder)
    assert (result["status"], result["steps_lost"], charges()) == ("complete", 0, before)
    same = planned["settings"] | {"kfac.trace_damping": 0}  # which a number for lr once implied
    assert (result["settings"], result["steps"]) == (same, planned["steps_planned"])
    assert result["subject"]["trained_rows"] == planned["subject"]["trained_rows"]
    assert (result["method"], result["settings"]["batch_size"]) == ("dp_kfac_pink", 128)
    assert train(*command) == folder


@pytest.mark.parametrize("other", ["lr=0.4", "lr=auto", "method=dp_sgd", "epsilon=2", "seed=1", ""])
def test_another_command_gets_a_run_of_its_own(old, other):
    root, shared, overrides = old("with_a_rate")
    run(root, shared, overrides.replace("lr=0.3", "lr=0.3" * bool(other)), other)
    assert len(folders(root)) == 2


def test_a_search_under_other_defaults_is_refused_until_its_settings_are_stated(old, capsys):
    command, before = old("tuned"), charges()
    with pytest.raises(SystemExit, match="2"):
        run(*command)
    assert "would pay again" in capsys.readouterr().err
    run(*command, "method=dp_kfac_pink lr=4 clip=0.1 batch_size=128 delta=1e-5")
    assert charges() == before
    winner = max(command[0].glob("*/tuning/experiment/*.yaml"), key=lambda x: x.stat().st_mtime)
    assert yaml.safe_load(winner.read_text())["model"]["hidden"] == [512, 256]


@pytest.mark.parametrize("name", ["selected", "selected_rate"])
def test_a_selection_is_reported(old, name, capsys):
    command, before = old(name), charges()
    (folder,) = folders(command[0])
    assert (train(*command), charges()) == (folder, before)
    assert "costs nothing more" in capsys.readouterr().out


def test_stating_the_automatic_delta_finds_a_release_too(old):
    (folder,) = folders((command := old("discovered"))[0])
    assert train(*command, "delta=auto") == folder


def test_its_export_its_roles_and_its_config_open(old, written, tmp_path):
    command = old("discovered")
    (folder,) = folders(command[0])
    assert len(dpkfc.load(written / "shipped").predict(written / "visits.csv")) == 3000
    again = train(tmp_path / "again", *command[1:], f"dataset.roles={folder / 'roles.yaml'}")
    assert Schema.load(folder).encoder == Schema.load(again).encoder
    assert "whose weights or roles this one uses" in (again / "privacy.md").read_text()
    assert result_of(again)["ledger"]["runs"] == 2
    moved = shutil.copy(folder / "roles.yaml", tmp_path)
    with pytest.raises(SystemExit, match="2"):
        run(tmp_path / "moved", *command[1:], f"dataset.roles={moved}")
    assert train(command[0], f"--config-path {folder} ledger_root={ledger_root()}") == folder


@pytest.mark.parametrize("name", ["opacus", "trainer"])
def test_a_stopped_program_finishes_on_what_it_has_paid(old, name):
    home, before = old(name)[0], charges()
    assert getattr(user_programs, name)(home) == pytest.approx(2, abs=0.01)
    assert charges() == before


def test_an_account_knows_an_extract_of_its_file(old, written, tmp_path, capsys):
    old("discovered")
    extract = write_table(tmp_path / "extract.csv", visits()[:400], VISIT_COLUMNS)
    run(tmp_path, "task=ledger dataset=csv", extract)
    assert "account visits_csv" in capsys.readouterr().out


def test_a_pickled_estimator_predicts_as_it_did(written):
    fitted, expected = pickle.loads((written / "fitted").read_bytes())
    assert (fitted.predict_proba(user_programs.FRAME) == expected).all()
