"""A file from a later version is refused by its format's version, and a release is found again."""

import hmac
import json

import pytest

from dpkfc.data.tables.roles import Roles
from dpkfc.errors import UsageError
from dpkfc.experiment.runs.folder import RunFolder
from dpkfc.privacy.ledger.journal import Journal
from dpkfc.privacy.ledger.store import Ledger
from tests.commands import QUICK, folders, run, train
from tests.layers import small_cnn
from tests.oracle import cross_entropy
from tests.training.test_devices import private_for


def test_later_formats_are_refused(tmp_path):
    for name in ("config.yaml", "roles.yaml"):
        (tmp_path / name).write_text("format_version: 99\n")
    private = private_for(small_cnn(), cross_entropy, 4)
    for read in (
        RunFolder(tmp_path).config,
        lambda: Roles.read(tmp_path / "roles.yaml"),
        lambda: private.load_state_dict(private.state_dict() | {"format_version": 2}),
    ):
        with pytest.raises(UsageError, match="Upgrade dpkfc"):
            read()


def test_a_release_outlasts_a_change_of_any_default(tmp_path, monkeypatch):
    folder = train(tmp_path, QUICK, "release=true")
    monkeypatch.setattr("dpkfc.experiment.config.identity.RESULTS_VERSION", 99)
    assert train(tmp_path, QUICK, "release=true") == folder
    run(tmp_path, QUICK.replace("epochs=2", ""), "release=true steps=3")
    assert len(folders(tmp_path)) == 2


@pytest.mark.parametrize("more", ["augment.views=2", "public_share=0.2", "optimizer.momentum=0.5"])
def test_a_key_that_the_stored_release_left_alone_gives_a_new_run(tmp_path, more):
    run(tmp_path, QUICK, "release=true")
    run(tmp_path, QUICK, "release=true", more)
    assert len(folders(tmp_path)) == 2


def test_the_ledgers_first_salt_and_tally_of_steps_still_count(tmp_path):
    (tmp_path / ".salt").write_text(secret := "1" * 64)
    assert (
        Ledger(tmp_path).salted("rows") == hmac.new(secret.encode(), b"rows", "sha256").hexdigest()
    )
    (tmp_path / "steps").mkdir()
    (tmp_path / "steps" / "credit").write_text("...")
    journal = Journal(tmp_path / "steps" / "credit.json")
    assert [journal.begin_step(most=4) for _ in range(3)] == [True, True, False]
    assert journal.read().steps == 5


@pytest.mark.parametrize(
    ("stated", "damping", "loss"),
    [
        ({"lr": 4.0, "clip": 0.1}, 0, "plain"),
        ({"lr": "auto", "clip": "auto"}, None, None),
        ({"lr": 4.0, "clip": "auto", "dataset": {"user": "id"}}, None, None),
        ({"lr": 4.0, "clip": 0.1, "format_version": 2}, None, None),
    ],
)
def test_a_stored_config_keeps_its_damping_and_its_loss(tmp_path, stated, damping, loss):
    usual = {"dataset": {}, "model": {"name": "logreg"}, "kfac": {"trace_damping": None}}
    (tmp_path / "config.yaml").write_text(json.dumps(usual | stated))
    found = RunFolder(tmp_path).config()
    assert (found["kfac"]["trace_damping"], found.get("loss")) == (damping, loss)
