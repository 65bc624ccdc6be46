import shutil
import subprocess

import pytest

from tests.commands import ROOT, finish, folders, result_of, start
from tests.installed import build_wheel, install

pytestmark = pytest.mark.slow


def git_url(folder):
    for name in ("dpkfc", "conf", "sweeps"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Test"]):
        subprocess.run([*git, *arguments], check=True)
    return f"git+file://{folder}"


@pytest.mark.parametrize("source", [build_wheel, git_url])
def test_the_installed_command_trains_in_an_unrelated_folder(tmp_path, source):
    command = install(source(tmp_path / "source"), tmp_path / "environment")
    (elsewhere := tmp_path / "elsewhere").mkdir()
    finish(start("outputs", "epochs=8", command=command, cwd=elsewhere))
    (folder,) = folders(elsewhere / "outputs")
    assert result_of(folder)["test_accuracy"] > 0.7
    assert len(list(tmp_path.glob("environment/lib/*/site-packages/dpkfc/sweeps/digits.yaml"))) == 1
    finish(start("outputs", "task=report", command=command, cwd=elsewhere))
    assert "<h1>default</h1>" in (elsewhere / "outputs/default/report/report.html").read_text()
