"""Install the project into a new environment, which borrows this one's dependencies."""

import subprocess
import sys
import sysconfig
from pathlib import Path

from uv import find_uv_bin

from tests.commands import ROOT


def uv(*arguments):
    subprocess.run([find_uv_bin(), "--quiet", *map(str, arguments)], check=True, timeout=300)


def build_wheel(folder):
    uv("build", "--out-dir", folder, ROOT)  # from the source distribution, as for a release
    return next(folder.glob("*.whl"))


def install(source, folder):
    """Returns the `dpkfc` command."""
    uv("venv", "--python", sys.executable, folder)
    uv("pip", "install", "--no-deps", "--compile-bytecode", "--python", folder, source)
    # A folder named in a .pth file is searched last, and its own .pth files are not read.
    (packages,) = Path(folder).glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return [folder / "bin" / "dpkfc"]
