"""Run the command line, in this process or in a new one."""

import gzip
import json
import os
import struct
import subprocess
import sys
import time
from pathlib import Path

import torch
from safetensors.torch import load_file

from dpkfc.cli import main
from dpkfc.experiment.assembly.reading import read
from dpkfc.experiment.config.compose import Composer
from dpkfc.experiment.config.grid import grid

ROOT = Path(__file__).parents[1]
PLUGINS = ROOT / "tests" / "plugins"
LAUNCH = [sys.executable, str(ROOT / "launch.py")]
# A quick run: RDP calibrates fastest, and W&B has tests of its own.
QUICK = "model=logreg epochs=2 privacy.accountant=rdp kfac.probes=64 wandb.mode=disabled"
QUICK += " batch_size=256"
# The other built-in methods differ from one of these only in their probes or their local steps.
ONE_OF_EACH_KIND = ("nonprivate", "dp_sgd", "dp_kfac_pink", "dp_kfac_private", "adadps")


def words(*parts):
    """Strings are split at spaces; anything in a list is kept whole."""
    return [str(w) for part in parts for w in (part.split() if isinstance(part, str) else part)]


def config_of(*parts, folders=()):
    composer = Composer(folders)
    (point,) = grid(composer, words(*parts))
    return composer.config(point)


def data_of(config):
    return read(config).data


def run(output_root, *parts):
    main(words([f"output_root={output_root}"], *parts))


def train(output_root, *parts):
    """Returns the folder of the one run under `output_root`."""
    run(output_root, *parts)
    (folder,) = folders(output_root)
    return folder


def start(output_root, *parts, command=LAUNCH, env=None, **options):
    return subprocess.Popen(
        words(command, [f"output_root={output_root}"], *parts),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | (env or {}),
        **options,
    )


def finish(process, code=0, timeout=300):
    try:
        output, _ = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == code, output
    return output


def wait_until(condition, timeout=180):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return value


def folders(output_root):
    return sorted(path.parent for path in Path(output_root).glob("*/*/result.json"))


def result_of(folder):
    return json.loads((folder / "result.json").read_text())


def metrics_of(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def weights_of(folder):
    return load_file(folder / "model.safetensors")


def assert_same_run(folder, reference):
    torch.testing.assert_close(weights_of(folder), weights_of(reference), rtol=0, atol=0)
    assert result_of(folder) | {"seconds": 0} == result_of(reference) | {"seconds": 0}
    assert metrics_of(folder) == metrics_of(reference)


def idx_bytes(tensor):
    header = struct.pack(f">{1 + tensor.ndim}I", 0x800 + tensor.ndim, *tensor.shape)
    return header + tensor.to(torch.uint8).numpy().tobytes()


def write_idx(folder, count=300):
    """Random files in MNIST's format; returns the tensors by file name."""
    folder.mkdir(parents=True, exist_ok=True)
    files = {}
    for prefix, size in (("train", count), ("t10k", 20)):
        files[f"{prefix}-images-idx3-ubyte"] = torch.randint(256, (size, 28, 28))
        files[f"{prefix}-labels-idx1-ubyte"] = torch.randint(10, (size,))
    for name, tensor in files.items():
        (folder / f"{name}.gz").write_bytes(gzip.compress(idx_bytes(tensor)))
    return files


def drop_receipts(folder):
    """With another ledger too, the data in this folder has then spent nothing."""
    for receipt in folder.glob(".*.dpkfc-spent-*"):
        receipt.unlink()
