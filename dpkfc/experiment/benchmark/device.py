"""Check that a device computes what the guarantee assumes, against plain autograd on the CPU."""

import copy
import secrets

import torch
from torch import nn

from dpkfc.engine.batches import Batch, LossFn, device_of, to_device, trainable_parameters
from dpkfc.engine.clipping import Clipping
from dpkfc.engine.devices import as_strict_as_the_cpu
from dpkfc.engine.independence import evaluating
from dpkfc.engine.one_pass import OnePassEngine
from dpkfc.engine.slow import looped_gradients
from dpkfc.errors import UsageError
from dpkfc.privacy.noise import GaussianNoise
from dpkfc.privacy.streams import Streams

_CPU = torch.device("cpu")
_SUM_ERROR = 0.02  # of the clip norm
_DRAWS = 2**16


def check_device(model: nn.Module, loss_fn: LossFn, inputs: Batch, targets: Batch) -> str:
    """Raise unless clipping and noise are right on the model's device, and say so if they are."""
    device = device_of(model)
    with evaluating(model), as_strict_as_the_cpu(device):
        sum_error = _sum_error(model, loss_fn, inputs, targets)
    secure = GaussianNoise(1.0, Streams(secrets.token_bytes(32), secure=True))
    here, there, seeded = (torch.zeros(_DRAWS, device=x) for x in (_CPU, device, device))
    secure.add_to([here], 0)
    secure.add_to([there], 0)
    GaussianNoise(1.0, Streams.create(0)).add_to([seeded], 0)
    faults = {
        f"its clipped sum is off by {sum_error:.2g}": not sum_error < _SUM_ERROR,
        "its secure noise is not the CPU's": not torch.allclose(there.cpu(), here, atol=1e-5),
        "its seeded noise has the wrong deviation": not abs(float(seeded.std()) - 1) < 0.01,
    }
    if found := [fault for fault, holds in faults.items() if holds]:
        raise UsageError(f"do not train on {device}: {', and '.join(found)}. Set device=cpu.")
    return f"checked on {device}: the noise is right, and a clipped sum is within {sum_error:.0e}"


def _sum_error(model: nn.Module, loss_fn: LossFn, inputs: Batch, targets: Batch) -> float:
    """Compare the engine with a loop over the examples, at a clip norm that cuts each of them."""
    plain, batch = copy.deepcopy(model).to(_CPU), (to_device(x, _CPU) for x in (inputs, targets))
    each = looped_gradients(plain, loss_fn, trainable_parameters(plain), *batch)
    norms = torch.stack([x.reshape(len(x), -1).norm(dim=1) for x in each.values()]).norm(dim=0)
    clip = float(norms.max()) * 1e-3
    sums = OnePassEngine(model, loss_fn).clipped_sum([(inputs, targets)], Clipping(clip)).gradients
    weights = (clip / norms).clamp(max=1)
    errors = [(sums[n].cpu() - torch.tensordot(weights, x, 1)).norm() for n, x in each.items()]
    return float(torch.stack(errors).norm()) / clip
