"""Put noise into a network's weights, and see on probes what it does. That costs no privacy."""

import contextlib
import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from dpkfc.engine.batches import Batch, device_of, forward, logits_of, trainable_parameters
from dpkfc.engine.independence import evaluating
from dpkfc.engine.lengths import resized
from dpkfc.engine.numerics import seeded
from dpkfc.errors import UsageError
from dpkfc.precondition.base import probe_batches
from dpkfc.precondition.probes import ProbeSource
from dpkfc.training.next_token import is_writer

_DRAWS, _PROBES_A_DRAW = 8, 4
_TOKENS = 24  # of a probe, for a model that writes
_LEAST, _MOST, _HALVINGS = 1e-4, 1.0, 8
_ENOUGH = 0.2  # no network has gained from more, and bounded outputs would tolerate any noise
# A pretrained network has something to lose. Its outputs may move by this share of the usual
# amount, and the features that its head reads by this share of their size.
_PRETRAINED_OUTPUTS, _PRETRAINED_FEATURES = 0.5, 0.7


def is_pretrained(model: nn.Module) -> bool:
    """Whether part of a model is frozen, or comes from a hub by transformers or timm."""
    return any(not p.requires_grad for p in model.parameters()) or any(
        getattr(layer, "name_or_path", "") or hasattr(layer, "pretrained_cfg")
        for layer in model.modules()
    )


@torch.no_grad()
def tolerated_noise(model: nn.Module, source: ProbeSource, output_noise: float) -> float:
    """Find the deviation of noise in every trainable weight that moves an output by so much.

    The noise of several layers multiplies, so this is less than the gradient would suggest.
    """
    # The probes' seed is none of the draws', or they would be the noise itself.
    batches = probe_batches(model, _DRAWS * _PROBES_A_DRAW, _DRAWS, _PROBES_A_DRAW, source)
    probes, limits = [batch.inputs for batch in batches], (output_noise, math.inf)
    if is_pretrained(model):
        limits = _PRETRAINED_OUTPUTS * output_noise, _PRETRAINED_FEATURES
    distance = _squared_distance
    if is_writer(model):
        probes, distance = [resized(x, _TOKENS) for x in probes], _twice_the_divergence

    def is_tolerated(deviation: float) -> bool:
        squares = torch.zeros(2)
        for draw, (inputs, (outputs, features)) in enumerate(zip(probes, plain, strict=True)):
            with _noised(model, deviation, draw):
                moved, changed = _response(model, inputs)
            shift = (changed - features).square().sum() / features.square().sum().clamp(min=1e-30)
            squares += torch.stack([distance(outputs, moved), shift]).cpu()
        return bool(((squares / len(probes)).sqrt() <= torch.tensor(limits)).all())

    low, high = _LEAST, _MOST
    with evaluating(model), seeded(0, device_of(model)):
        plain = [_response(model, inputs) for inputs in probes]
        for _ in range(_HALVINGS):
            middle = math.sqrt(low * high)
            low, high = (middle, high) if is_tolerated(middle) else (low, middle)
    if low == _LEAST:
        raise UsageError(
            "lr=auto finds no rate, since the least noise in the weights upsets this model's "
            "outputs. Scale its inputs and outputs to about 1, or give lr a number."
        )
    return min(math.sqrt(low * high), _ENOUGH)


def _squared_distance(outputs: Tensor, moved: Tensor) -> Tensor:
    return (moved - outputs).square().mean()


def _twice_the_divergence(outputs: Tensor, moved: Tensor) -> Tensor:
    """The same for a vocabulary, of which only the likely tokens' logits matter."""
    before, after = outputs.log_softmax(-1), moved.log_softmax(-1)
    return 2 * (before.exp() * (before - after)).sum(-1).mean().clamp(min=0)


@contextlib.contextmanager
def _noised(model: nn.Module, deviation: float, seed: int) -> Iterator[None]:
    start = {p: p.clone() for p in trainable_parameters(model).values()}
    generator = torch.Generator().manual_seed(seed)  # the CPU's, so that all devices agree
    try:
        for parameter in start:
            noise = torch.randn(parameter.shape, generator=generator)
            parameter.add_(noise.to(parameter), alpha=deviation)
        yield
    finally:
        for parameter, value in start.items():
            parameter.copy_(value)


def _response(model: nn.Module, inputs: Batch) -> tuple[Tensor, Tensor]:
    """The outputs, and the features that the last linear layer reads, if there is one."""
    read: list[Tensor] = []
    with contextlib.ExitStack() as hooks:
        for head in [x for x in model.modules() if isinstance(x, nn.Linear)][-1:]:
            hooks.enter_context(head.register_forward_pre_hook(lambda _, x: read.extend(x)))
        outputs = logits_of(forward(model, inputs)).float()
    return outputs, read[-1].float() if read else outputs.new_zeros(1)
