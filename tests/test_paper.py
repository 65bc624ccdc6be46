"""Every experiment of the paper takes a few steps, on stand-ins for its data and weights."""

import numpy as np
import pytest

from dpkfc.data.benchmarks import cifar, medical
from dpkfc.experiment.config.compose import Composer
from dpkfc.experiment.config.grid import grid
from dpkfc.experiment.report.comparison import compare
from dpkfc.experiment.report.runs import load_runs
from dpkfc.experiment.report.tables import summary_table
from tests import standins
from tests.commands import folders, result_of, run, write_idx
from tests.data.test_cifar_and_medical import write_cifar
from tests.report.sweeps import add_run

COMPOSER = Composer()
SWEEPS = sorted(name for name in COMPOSER.files.options("sweeps") if name.startswith("paper_"))
SMALL = "fast=true batch_size=2 kfac.probes=4 kfac.rank=4 wandb.mode=disabled"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    for name in ("mnist", "fashion_mnist"):
        write_idx(root / name, count=40)
    for name, layout in (("cifar10", cifar.CIFAR10), ("cifar100", cifar.CIFAR100)):
        write_cifar(root / name, layout, ground=len(name))
    (root / "medmnist").mkdir()
    chance = np.random.default_rng(0)
    for name in medical.MIXED:
        kinds = {
            "images": chance.integers(256, size=(4, 28, 28), dtype=np.uint8),
            "labels": [0, 1] * 2,
        }
        arrays = {f"{part}_{k}": v for part in ("train", "val", "test") for k, v in kinds.items()}
        np.savez(root / "medmnist" / f"{name}.npz", **arrays)
    for name in ("imdb", "sst2", "ag_news", "stackoverflow"):
        getattr(standins, f"write_{name}")(root / name)
    standins.write_bert(root / "bert")
    return root


@pytest.mark.slow
@pytest.mark.parametrize("sweep", SWEEPS)
def test_every_method_and_data_set_of_a_sweep_runs(tmp_path, root, monkeypatch, sweep):
    monkeypatch.setenv("HOME", str(tmp_path))  # medmnist makes a folder there
    weights = {
        "paper_cifar100": ["model.pretrained=false"],
        "paper_sst2": [f"model.source={root / 'bert'}"],
        "paper_stackoverflow": [f"model.source={root / 'bert'}"],
    }
    points = grid(COMPOSER, [f"sweeps={sweep}", "seed=0", "epsilon=2"])
    for point in points:
        chosen = [f"{key}={value}" for key, value in point.items()]
        run(tmp_path, chosen, SMALL, weights.get(sweep, []), [f"data_root={root}"])
    results = [result_of(folder) for folder in folders(tmp_path)]
    assert len(results) == len(points)
    for result in results:
        assert (result["status"], result["experiment"]) == ("complete", sweep)
        if result["method"] in ("nonprivate", "dp_kfac_oracle"):
            assert result["epsilon"] is None
        else:
            assert 1.9 < result["epsilon"] <= 2


@pytest.mark.parametrize("kind", ["spectrum", "tracking", "snr"])
def test_every_analysis_runs(tmp_path, root, kind):
    options = f"experiment=paper_{kind} task.rows=8 task.lanczos_steps=2 task.widest=20"
    run(tmp_path, options, SMALL, [f"data_root={root}"])
    assert len(list(tmp_path.glob(f"*/nonprivate/{kind}-*/figure.pdf"))) == 1


def test_a_report_has_the_published_figure_beside_ours(tmp_path):
    for options in ("epsilon=1", "epsilon=4", "method=nonprivate"):
        add_run(tmp_path, f"experiment=paper_mnist {options}")
    add_run(tmp_path, "dataset=mnist method=dp_sgd epsilon=1")
    table = summary_table(*compare(load_runs([tmp_path])).panels)
    assert table.header[-1] == "published (%)"
    assert [row[-1] for row in table.rows] == ["", "94.2", "", "98.8"]
