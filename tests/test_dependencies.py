"""What the source imports is declared, and what is declared is imported."""

import ast
import re
import sys
import tomllib
from importlib import metadata

from tests.commands import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
# Trainer and h5netcdf need these, and leave it to us to ask for them.
INDIRECT = {"accelerate", "h5py"}
NODES = [
    node
    for path in (ROOT / "dpkfc").rglob("*.py")
    for node in ast.walk(ast.parse(path.read_text("utf-8")))
]
# The tests do without bitsandbytes, which peft would import in every process.
HOMES = {**metadata.packages_distributions(), "bitsandbytes": ["bitsandbytes"]}


def names(requirements):
    return {re.match(r"[\w-]+", x)[0].lower().replace("_", "-") for x in requirements}


def homes(module):
    return names(HOMES[module.partition(".")[0]])


def required():
    """The (module, extra) of each call of `require` that spells both out."""
    calls = [x for x in NODES if isinstance(x, ast.Call) and getattr(x.func, "id", "") == "require"]
    pairs = [[getattr(argument, "value", None) for argument in call.args] for call in calls]
    return [(module, extra) for module, extra in pairs if isinstance(module, str)]


def imported():
    modules = [x.module for x in NODES if isinstance(x, ast.ImportFrom)]
    modules += [alias.name for x in NODES if isinstance(x, ast.Import) for alias in x.names]
    return {x.partition(".")[0] for x in modules} - sys.stdlib_module_names - {"dpkfc"}


def test_every_import_is_declared():
    declared = names(PROJECT["dependencies"]).union(*map(names, EXTRAS.values()))
    assert [module for module in imported() if not homes(module) & declared] == []


def test_a_missing_module_names_an_extra_that_has_it():
    assert [pair for pair in required() if not homes(pair[0]) & names(EXTRAS[pair[1]])] == []


def test_every_dependency_is_used():
    words = {x.value for x in NODES if isinstance(x, ast.Constant) and isinstance(x.value, str)}
    modules = imported() | ({x.partition(".")[0] for x in words} & HOMES.keys())
    declared = names(PROJECT["dependencies"]).union(*map(names, EXTRAS.values()))
    assert declared - set().union(*map(homes, modules)) == INDIRECT
