import json

import pytest
import torch
from scipy import stats

from dpkfc.errors import UsageError
from dpkfc.experiment.benchmark.device import check_device
from dpkfc.experiment.benchmark.meters import peak_bytes_of
from dpkfc.privacy.noise import GaussianNoise
from tests.audit import faults
from tests.commands import QUICK, result_of, run, train
from tests.layers import small_cnn, small_images
from tests.oracle import cross_entropy


def budget(tmp_path, capsys, *parts):
    capsys.readouterr()
    run(tmp_path, *parts, "task=budget task.epsilons=[]")
    lines = capsys.readouterr().out.partition("\n\n")[0].splitlines()
    return dict(line.split()[:2] for line in lines)


def test_budget_starts_from_a_risk_and_compares_epsilons(tmp_path, capsys):
    setting = "task=budget task.dataset_size=1000 batch_size=null steps=4"
    run(tmp_path, setting, "task.tpr=0.05 task.epsilons=[1,8]")
    output = capsys.readouterr().out
    noise = float(output.partition("noise_multiplier")[2].split()[0])
    assert 0.048 < stats.norm.cdf(stats.norm.ppf(0.01) + 2 / noise) <= 0.05
    assert [line.split()[0] for line in output.splitlines()[-3:]] == ["epsilon", "1", "8"]
    assert "others wrongly accused" in output


@pytest.mark.parametrize(
    ("data", "size", "delta"),
    [("digits", 60_000, 1e-5), ("digits", 200_000, 5e-7), ("npz dataset.path=a", 26_000, 3e-6)],
)
def test_delta_follows_the_size(tmp_path, capsys, data, size, delta):
    setting = f"dataset={data} task.dataset_size={size} batch_size=null steps=1"
    assert float(budget(tmp_path, capsys, setting)["delta"]) == delta


def test_budget_in_both_directions(tmp_path, capsys):
    setting = "task.dataset_size=100000 batch_size=1000 epochs=10"
    assert budget(tmp_path, capsys, setting, "noise_multiplier=1")["epsilon"] == "1.829"  # 1.8282
    answer = budget(tmp_path, capsys, setting, "epsilon=2.1014 privacy.accountant=rdp")
    assert float(answer["noise_multiplier"]) == pytest.approx(1, abs=2e-4)
    assert answer["steps"] == "1000"
    assert list(tmp_path.iterdir()) == []


def test_budget_is_what_training_uses(tmp_path, capsys):
    result, answer = result_of(train(tmp_path, QUICK)), budget(tmp_path, capsys, QUICK)
    assert (float(answer["noise_multiplier"]), int(answer["steps"])) == (
        result["noise_multiplier"],
        result["steps"],
    )


@pytest.mark.slow
def test_the_benchmark_measures_every_contender(tmp_path, capsys):
    run(
        tmp_path,
        "task=benchmark fast=true dataset.size=200 dataset.side=8 batch_size=16",
        "physical_batch_size=12 kfac.probes=16",
    )
    (path,) = tmp_path.glob("default/benchmark-*.json")
    results = {entry["name"]: entry for entry in json.loads(path.read_text())["results"]}
    assert results.keys() >= {
        "nonprivate",
        "dp_sgd",
        "dp_kfac_pink",
        "opacus_ghost",
        "opacus_hooks",
    }
    for name, entry in results.items():
        assert entry["error"] is None
        assert entry["seconds"] > entry["refresh_seconds"]
        assert (entry["refresh_seconds"] > 0) == ("kfac" in name)
        assert entry["peak_bytes"] > 3 * 4 * 22_000  # weights, gradients and momentum
        assert len(entry["ratios"]) == 2
    assert results["nonprivate"]["ratios"] == [1, 1]
    assert results["dp_kfac_pink"]["launches"] > results["dp_sgd"]["launches"]
    assert "checked on cpu" in capsys.readouterr().out


def no_noise(patch):
    patch.setattr(GaussianNoise, "add_to", lambda self, sums, step: None)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (faults.one_parameter_unclipped, "clipped sum is off"),
        (no_noise, "deviation"),
    ],
)
def test_a_device_that_computes_wrongly_is_named(monkeypatch, fault, message):
    fault(monkeypatch)
    with pytest.raises(UsageError, match=message):
        check_device(small_cnn(), cross_entropy, *small_images(3))


def test_the_memory_meter_finds_the_peak_and_not_the_total():
    def work():
        kept = torch.empty(1000, dtype=torch.uint8)
        for size in (5000, 9000, 2000):
            torch.empty(size, dtype=torch.uint8)
        del kept

    assert peak_bytes_of(work, torch.device("cpu")) == 10_000
