"""What keeps a GPU busy: few launches, batches that fill it, and rows that are read ahead."""

import json
import threading

import pytest
import torch

from dpkfc.engine.ahead import ReadAhead
from dpkfc.engine.batches import to_device
from tests.commands import run
from tests.layers import small_cnn, small_images
from tests.oracle import cross_entropy
from tests.training.test_devices import private_for

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _only_cuda(gpu_name):
    if gpu_name != "cuda":
        pytest.skip("these are CUDA's paths")


@pytest.mark.parametrize(
    ("command", "most"),
    [
        ("task=benchmark model=cnn batch_size=32", 2.5),
        ("experiment=benchmark_bert dataset.vocabulary=500 batch_size=8", 2.5),
        ("experiment=benchmark_llama model.width=64 dataset.vocabulary=500 dataset.length=16", 1.3),
    ],
    ids=["cnn", "bert", "lora"],
)
def test_dp_kfc_launches_few_more_kernels_than_a_plain_step(gpu, tmp_path, capsys, command, most):
    options = "dataset.size=400 kfac.probes=8 task.steps=1 task.runs=1 task.memory=false"
    one = "task.contenders=[dp_kfac_pink] task.memory_format=channels_last"
    run(tmp_path, command, options, one, "device=cuda")
    (path,) = tmp_path.glob("*/benchmark-*.json")
    plain, private = json.loads(path.read_text())["results"]
    assert private["launches"] <= most * plain["launches"]
    assert private["waits"] == plain["waits"]  # transformers looks at its masks
    assert private["estimates"]["L4"]["device"] > plain["estimates"]["L4"]["device"] > 0
    assert "estimated from the recorded operations" in capsys.readouterr().out


@pytest.mark.parametrize("stated", [None, 7])
def test_the_physical_batch_grows_to_the_free_memory_unless_it_is_stated(gpu, stated):
    private = private_for(small_cnn().to(gpu), cross_entropy, 40, physical_batch_size=stated)
    x, y = small_images(40)
    torch.get_device_module(gpu).reset_peak_memory_stats()
    for batch in private.batches():
        private.step(x[batch], y[batch])
    assert private.physical_batch_size == 7 if stated else private.physical_batch_size > 320


def test_every_batch_but_the_first_is_read_ahead_and_the_weights_are_the_same(gpu):
    (x, y), readers = small_images(40), []

    def read(rows):
        readers.append(threading.current_thread())
        return x[rows], y[rows]

    def weights(fetch):
        torch.manual_seed(0)
        private = private_for(
            small_cnn().to(gpu), cross_entropy, 40, seed=0, physical_batch_size=15
        )
        for _ in private.batches():
            private.step_with(fetch)
        return [p.cpu() for p in private.model.parameters()]

    ahead = weights(ReadAhead(read, lambda *batch: [to_device(x, gpu) for x in batch], gpu))
    assert [reader is threading.main_thread() for reader in readers] == [True] + [False] * 26
    torch.testing.assert_close(ahead, weights(read), rtol=1e-3, atol=1e-4)
