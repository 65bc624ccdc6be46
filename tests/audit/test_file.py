import random

import pytest

from dpkfc.data import types
from dpkfc.data.holdout import held_by_position
from tests.audit.audits import records
from tests.commands import run
from tests.tables import write_table

AUDIT = (
    "task=audit audit=file audit.models=30 dataset=csv dataset.label=y dataset.text=note "
    "text.features=2048 release=false method=dp_sgd epsilon=0.5 privacy.accountant=rdp "
    "batch_size=null epochs=1 physical_batch_size=4096 wandb.mode=disabled"
)


@pytest.fixture
def notes(tmp_path):
    draw = random.Random(0)
    rows = [f"w{draw.randrange(10**6)} w{draw.randrange(10**6)},{n % 2}" for n in range(10_001)]
    return write_table(tmp_path / "notes.csv", rows, "note,y"), ["dataset.test_share=0.5"]


@pytest.mark.slow
def test_the_product_is_not_refuted(tmp_path, notes):
    run(tmp_path, AUDIT, *notes)
    (record,) = records(tmp_path)
    assert record["epsilon_lower_bound"] < record["epsilon_claimed"] < record["refutable_below"]


@pytest.mark.slow
def test_a_split_by_position_is_refuted(tmp_path, notes, monkeypatch):
    monkeypatch.setattr(
        types, "held_by_content", lambda keys, *coins: held_by_position(len(keys), *coins)
    )
    with pytest.raises(SystemExit, match="1"):
        run(tmp_path, AUDIT, *notes)
    (record,) = records(tmp_path)
    assert record["refuted"]
    assert record["epsilon_lower_bound"] > 1.5
