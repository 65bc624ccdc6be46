"""Run the released code, to write the files that every later version has to open."""

import io
import os
import subprocess
import sys
import tarfile

import pytest

from tests.commands import ROOT

FIRST, SECOND = "d9d1376", "62a3b4f"


def unpack(folder, commit):
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit], capture_output=True)
    if archive.returncode and "CI" not in os.environ:
        pytest.skip("this copy lacks the released commit")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")


def execute(checkout, script, *arguments):
    """In a process that imports the released dpkfc and its tests' helpers."""
    check = f"import dpkfc; assert dpkfc.__file__.startswith({str(checkout)!r})\n"
    command = [sys.executable, "-c", check + script, *map(str, arguments)]
    subprocess.run(command, cwd=checkout, check=True, timeout=600)
