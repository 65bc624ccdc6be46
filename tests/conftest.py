import contextlib
import functools
import gc
import os
import random
from pathlib import Path
from types import SimpleNamespace

import pytest
import submitit  # noqa: F401 (its import resets logging, which under capsys closes pytest's stream)
import torch
from hypothesis import HealthCheck, settings

from dpkfc.errors import UsageError
from dpkfc.experiment.assembly.devices import choose_device
from dpkfc.experiment.config.yaml_files import COMPOSITIONS
from dpkfc.privacy import streams
from tests.commands import PLUGINS, config_of
from tests.oracle import PRECONDITIONERS

COMPOSITIONS[PLUGINS.resolve(),] = {}  # no test edits that folder

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")

gc.set_threshold(50_000)  # collections over the imported libraries are slow

# Tests run side by side, and never reach the W&B service or the model hub.
torch.set_num_threads(1)
os.environ.update(OMP_NUM_THREADS="1", WANDB_MODE="offline", HF_HUB_OFFLINE="1")
os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")  # page faults slow each start
# Or each of the tests' many processes compiles dpkfc anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parent / "startup"), os.environ.get("PYTHONPATH")])
)


@pytest.fixture(autouse=True)
def _seed(request, monkeypatch):
    """Secret keys differ from each other, but are the same whenever a test runs."""
    torch.manual_seed(0)
    entropy = random.Random(request.node.nodeid)
    monkeypatch.setattr(streams, "secrets", SimpleNamespace(token_bytes=entropy.randbytes))


@pytest.fixture(autouse=True)
def _own_cache(tmp_path_factory, monkeypatch):
    home = tmp_path_factory.getbasetemp()
    home = home.parent if "PYTEST_XDIST_WORKER" in os.environ else home  # one for all workers
    monkeypatch.setenv("XDG_CACHE_HOME", str(home / "cache"))
    monkeypatch.setenv("DPKFC_LEDGERS", str(tmp_path_factory.mktemp("ledgers")))


@pytest.fixture(params=PRECONDITIONERS)
def kind(request):
    """Each kind of preconditioner, and none."""
    return request.param


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef):
    if fixturedef.scope != "function":  # or it would depend on the test that ran before
        torch.manual_seed(0)


@functools.cache
def _find_gpu():
    """Asks dpkfc, which alone knows of a simulated one."""
    for name in ("cuda", "mps"):
        with contextlib.suppress(UsageError):
            return name, choose_device(config_of(f"device={name}"))
    return None


@pytest.fixture
def gpu_name():
    return _find_gpu()[0]


@pytest.fixture
def gpu():
    return _find_gpu()[1]


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, not skip, without a GPU")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not _find_gpu():
        if item.config.getoption("require_gpu"):
            pytest.exit("torch sees no GPU here", returncode=1)
        pytest.skip("no GPU")


def pytest_collection_finish():
    gc.freeze()  # the libraries are imported by now, and no later collection need walk them


def pytest_sessionfinish():
    gc.unfreeze()  # or torch reports its own objects as leaked


def pytest_collection_modifyitems(items):
    """Tests that wait on other processes go first, so that the quick ones fill their idle time."""
    waiting = {"test_slurm", "test_local", "test_distributed", "test_install", "test_notebooks"}
    items.sort(key=lambda item: item.path.stem not in waiting)
