"""What the first released commit wrote still opens."""

import shutil

import pytest
import torch
from torch import nn

import dpkfc
from tests import released
from tests.commands import (
    PLUGINS,
    config_of,
    drop_receipts,
    folders,
    result_of,
    run,
    train,
    weights_of,
)
from tests.tables import ROLES, patients, write_table

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("released")]

SHORT = "epochs=2 privacy.accountant=rdp kfac.probes=64 wandb.mode=disabled"
RUN = ["-cd", PLUGINS], SHORT, "model=scripted"
CASES = {  # name: (overrides, the step at which it is interrupted)
    "finished": ("release=true", 0),
    "unfinished_release": ("release=true", 5),
    "own_finished": (f"{ROLES} dataset.path=TABLE validation=0.1", 0),
    "own_unfinished": (f"{ROLES} dataset.path=TABLE", 3),
    "own_test_set": (f"{ROLES} dataset.path=TABLE dataset.test_path=TABLE", 3),
    "tuned": ("task=tune task.trials=1 diagnostics=true", 0),
}
SCRIPT = f"""
import os, sys, torch
from tests.commands import PLUGINS, QUICK, run
home = sys.argv[1]
for name, (overrides, step) in {CASES!r}.items():
    os.environ["SIGNAL_AT"] = str(step)
    try:
        overrides = overrides.replace("TABLE", home + "/table.csv")
        run(home + "/" + name, ["-cd", PLUGINS], QUICK, "model=scripted", overrides)
    except SystemExit as stop:
        assert step and stop.code == 130
import dpkfc.privacy.noise
dpkfc.privacy.noise.GaussianNoise.add_to = lambda *arguments: None
torch.manual_seed(0)
model, x, y = torch.nn.Linear(4, 2), torch.randn(50, 4), torch.randint(2, (50,))
private = dpkfc.make_private(
    model, torch.optim.SGD(model.parameters(), 1.0), torch.nn.CrossEntropyLoss(reduction="none"),
    dataset_size=50, batch_size=10, epochs=2, noise_multiplier=2.0, clip=1.0, seed=3,
    preconditioner=dpkfc.Kfac(dpkfc.WhiteNoise((4,))),
)
for batch in private.batches():
    private.step(x[batch], y[batch])
    if private.steps_taken == 3:
        torch.save([private.state_dict(), model.state_dict(), x, y], home + "/state.pt")
torch.save([model.state_dict(), private.epsilon()], home + "/end.pt")
"""


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    home, checkout = tmp_path_factory.mktemp("written"), tmp_path_factory.mktemp("released")
    write_table(home / "table.csv", patients())
    released.unpack(checkout, released.FIRST)
    released.execute(checkout, SCRIPT, home)
    return home


@pytest.fixture
def old(written, tmp_path):
    """Copies a case's folder. Gives the run, and the command that made it."""

    def copy(name):
        drop_receipts(written)
        shutil.copytree(written / name, tmp_path / "out")
        (folder,) = folders(tmp_path / "out")
        overrides = CASES[name][0].replace("TABLE", str(written / "table.csv"))
        return folder, (tmp_path / "out", *RUN, overrides)

    return copy


@pytest.mark.parametrize("name", ["finished", "own_finished"])
def test_a_finished_run_is_found_reported_and_continued(old, name, capsys, tmp_path):
    folder, command = old(name)
    before = result_of(folder)
    weights = {name: x.clone() for name, x in weights_of(folder).items()}  # they map the file
    assert train(*command) == folder
    output = capsys.readouterr()
    assert "already complete" in output.out
    assert ("by their position" in output.err) == (name == "own_finished")
    assert result_of(folder) == before
    run(command[0], "task=report dry_run=true")
    assert f"{100 * before['test_accuracy']:.2f}" in capsys.readouterr().out

    (path := folder / "model.safetensors").write_bytes(path.read_bytes()[:-5])
    assert train(*command) == folder
    torch.testing.assert_close(weights_of(folder), weights, rtol=0, atol=0)

    child = train(tmp_path / "child", *command[1:], "epsilon=5", [f"parent.path={folder}"])
    statement = (child / "privacy.md").read_text()
    assert "earlier runs on this data" in statement
    assert ("by position" in statement) == (name == "own_finished")


@pytest.mark.parametrize("name", ["unfinished_release", "own_test_set"])
def test_a_release_run_on_the_same_rows_resumes_and_is_charged_once(old, name, capsys):
    folder, command = old(name)
    for _ in range(2):
        assert train(*command) == folder
    assert f"resuming at step {CASES[name][1]}" in capsys.readouterr().out
    result = result_of(folder)
    assert (result["status"], result["steps_lost"]) == ("complete", 0)
    assert result["epsilon_total"] == pytest.approx(result["epsilon"])


@pytest.mark.parametrize("sweep", ["", "-m"])
def test_an_unfinished_run_is_never_resumed_on_another_split(old, sweep, capsys):
    folder, command = old("own_unfinished")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(SystemExit, match="2"):
        run(*command, sweep)
    assert "by their position" in capsys.readouterr().err
    run(*command, "rerun=true")
    run(*command)
    assert "already complete" in capsys.readouterr().out
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_winner_does_not_seed_the_noise_on_own_data(written):
    (path,) = written.glob("tuned/default/tuning/experiment/*.yaml")
    assert "release: false" in path.read_text()
    homes = [PLUGINS, path.parents[1]]
    assert not config_of(f"experiment={path.stem}", folders=homes).release
    with pytest.warns(UserWarning, match="does not carry over"):
        config = config_of(f"experiment={path.stem} dataset=csv", folders=homes)
    assert (config.release, config.diagnostics) == (True, False)


def test_a_state_dict_resumes_to_the_same_weights(written, monkeypatch):
    """Seeded noise and rounding may change between versions. Batches and the estimate may not."""
    monkeypatch.setattr("dpkfc.privacy.noise.GaussianNoise.add_to", lambda *arguments: None)
    state, weights, x, y = torch.load(written / "state.pt")
    (model := nn.Linear(4, 2)).load_state_dict(weights)
    private = dpkfc.make_private(
        model,
        torch.optim.SGD(model.parameters(), 1.0),
        nn.CrossEntropyLoss(reduction="none"),
        dataset_size=50,
        batch_size=10,
        epochs=2,
        noise_multiplier=2.0,
        clip=1.0,
        seed=3,
        preconditioner=dpkfc.Kfac(dpkfc.WhiteNoise((4,))),
    )
    private.load_state_dict(state)
    for batch in private.batches():
        private.step(x[batch], y[batch])
    weights, epsilon = torch.load(written / "end.pt")
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=1e-6)
    assert private.epsilon() == epsilon
