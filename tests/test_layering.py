"""Each package imports only from those below it, and few see the whole config."""

import ast
from graphlib import TopologicalSorter

import pytest

from tests.commands import ROOT

LAYERS = [  # from the bottom up; those on one line know nothing of each other
    "errors allocator escape version",
    "checks files extras terminal options",
    "registry pretrained engine migrations waiting",
    "precondition privacy",
    "training data",
    "models evaluation",
    "releases",
    "runs",
    "shipping",
    "report sweep benchmark",
    "analysis audit config tuning",
    "assembly",
    "tasks",
    "cli integrations",
]
HEIGHT = {name: height for height, line in enumerate(LAYERS) for name in line.split()}
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "dpkfc").rglob("*.py")
}


def imports_of(module):
    """Those inside functions and for type checking count too."""
    found = set()
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in FILES else node.module for name in names}
    return found & FILES.keys()


GRAPH = {
    module: imports_of(module) for module in FILES if module not in ("dpkfc", "dpkfc.experiment")
}


def package_of(module):
    """The packages inside `experiment` each have their own place."""
    return module.replace(".experiment.", ".").split(".")[1]


def importing(wanted):
    return {package_of(module) for module, imports in GRAPH.items() if wanted in imports}


@pytest.mark.parametrize("package", sorted({*map(package_of, GRAPH)}))
def test_imports_point_downwards(package):
    upwards = [
        f"{module} imports {other}"
        for module, imports in GRAPH.items()
        for other in imports
        if package_of(module) == package != package_of(other)
        and HEIGHT[package_of(other)] >= HEIGHT[package]
    ]
    assert package in HEIGHT
    assert not upwards


def test_no_modules_import_each_other_in_a_cycle():
    assert {*TopologicalSorter(GRAPH).static_order()} == GRAPH.keys()


def test_only_the_builders_and_the_tasks_see_the_whole_config():
    assert importing("dpkfc.experiment.config.schema") == {"config", "assembly", "tasks"}
