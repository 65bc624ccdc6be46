"""`model=convcnp`: a table's encoding, with the network that turns it into a curve."""

import contextlib
import copy
import hashlib
from pathlib import Path
from typing import Annotated

import safetensors
import safetensors.torch
import torch
from filelock import FileLock
from pydantic import Field, PositiveFloat
from torch import Tensor

from dpkfc.data import Data
from dpkfc.data.tables.columns import Range
from dpkfc.data.tables.encoding import table_of
from dpkfc.engine.batches import IGNORED
from dpkfc.engine.numerics import seeded
from dpkfc.errors import UsageError
from dpkfc.files import write_atomically, writing
from dpkfc.privacy.guarantee import NoisySum
from dpkfc.privacy.plan import PrivacyPlan
from dpkfc.registry import models, option
from dpkfc.releases.curve.network import CurveNetwork, Prior, Settings, meta_train
from dpkfc.releases.posterior.variational import Outputs
from dpkfc.releases.single import FilledOnce
from dpkfc.terminal import say

VERSION = 1
_DEVIATIONS = 2.5  # of the outcome, in half of its range
_NO_NOISE = 1e6  # the mu of a run without any
Ends = Annotated[list[PositiveFloat], Field(min_length=2, max_length=2)]


class Curve(FilledOnce):
    """Predicts a mean and a deviation from a stored encoding. Each prediction is free."""

    encoding: Tensor
    task: Tensor  # the number of rows, and then the encoding's settings

    def __init__(self, inputs: int, prior: Prior, steps: int) -> None:
        super().__init__()
        self.network = CurveNetwork(inputs).requires_grad_(False)
        self._recipe = (inputs, prior, steps)
        self.register_buffer("encoding", torch.zeros(self.network.shape))
        self.register_buffer("task", torch.ones(1 + len(Settings._fields)))

    def prepare(self, cache: Path) -> None:
        """Load the network from the cache, or train it on simulated curves and keep it there."""
        name = hashlib.sha256(repr((VERSION, self._recipe)).encode()).hexdigest()[:16]
        path, (inputs, prior, steps) = cache / "curves" / f"{name}.safetensors", self._recipe
        with writing(path, "cache_root"):
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):
                with contextlib.suppress(FileNotFoundError, safetensors.SafetensorError):
                    self.network.load_state_dict(safetensors.torch.load_file(path))
                    return
                say(f"training the network on simulated curves, once, for {path}")
                with seeded(0, torch.device("cpu")):
                    meta_train(network := CurveNetwork(inputs), prior, steps)
                write_atomically(path, safetensors.torch.save(network.state_dict()))
                self.network.load_state_dict(network.state_dict())

    def fill(self, inputs: Tensor, targets: Tensor, plan: PrivacyPlan, noisy: NoisySum) -> None:
        """A row that lacks an input adds nothing."""
        noise = plan.noise_multiplier
        # On the CPU, since it is a small sum that needs float64.
        network = copy.deepcopy(self.network).cpu()
        x, y = inputs.cpu().double()[None], targets.cpu().double().T
        present = ((x[:, :, 1::2] == 0).all(2) & (y != IGNORED)).double()
        rows, mu = x.new_tensor([len(inputs)]), x.new_tensor([1 / noise if noise else _NO_NOISE])
        settings = network.settings(rows, mu)
        sums = network.sums(x[:, :, ::2], _DEVIATIONS * y, present, settings)
        noisy.add_noise([scaled := torch.zeros_like(sums)], 0)  # its deviation is 1 / mu
        self.encoding.copy_((sums + network.noise(scaled * mu, settings))[0])
        self.task.copy_(torch.cat([rows, *settings]))

    def forward(self, features: Tensor) -> Outputs:
        rows, *settings = self.task[:, None]
        found = self.network(self.encoding[None], rows, Settings(*settings), features[None, :, ::2])
        return Outputs(*(found[0] / _DEVIATIONS).split(1, 1))


@models.register("convcnp")
def convcnp(
    data: Data,
    *,
    lengthscale: Annotated[Ends, option("of simulated curves, in halves of a range")] = [0.25, 2.0],  # noqa: B006
    noise: Annotated[Ends, option("about them, in fifths of the outcome's range")] = [0.12, 0.8],  # noqa: B006
    steps: Annotated[int, option("of the network's training", gt=0)] = 4000,
) -> Curve:
    """Build DPConvCNP."""
    table = table_of(data.encoder)
    kinds = [isinstance(x, Range) for x in table.columns.values()] if table else []
    if data.objective != "regression" or kinds not in ([True], [True, True]):
        raise UsageError(
            "a curve needs a range for its label and for one or two inputs, and no other roles, as "
            "in 'dataset.ranges.age=[0,90]' 'dataset.ranges.height=[50,200]'."
        )
    prior = Prior((min(lengthscale), max(lengthscale)), (min(noise), max(noise)))
    return Curve(len(kinds), prior, steps)
