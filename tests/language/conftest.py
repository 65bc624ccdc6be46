import json

import pytest

from tests.standins import write_llama


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def on(tmp_path, llama):
    """Write rows as JSON Lines, and give the words of a command that reads them."""

    def command(rows, source=llama):
        (path := tmp_path / "rows.jsonl").write_text("".join(f"{json.dumps(x)}\n" for x in rows))
        fixed = ["dataset=text", "text.length=80", "wandb.mode=disabled", "privacy.accountant=rdp"]
        return [*fixed, f"dataset.path={path}", f"model.source={source}"]

    return command
