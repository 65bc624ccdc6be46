"""Refuse models in which one example affects another."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dpkfc.engine.batches import GATHERED, Batch, LossFn, device_of, example_losses, take
from dpkfc.engine.devices import drop_hub_kernels, without_cudnn_rnns
from dpkfc.engine.numerics import alike, seeded
from dpkfc.errors import UnsupportedModelError


class NotFiniteError(UnsupportedModelError):
    """The loss is not finite on the self-check's examples, so they do not suit the model."""


def refuse_known_layers(model: nn.Module) -> None:
    """Raise for parameters and layers that are known to break the guarantee, such as BatchNorm."""
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and parameter.is_complex():
            raise UnsupportedModelError(
                f"'{name}' is complex, and noise is real. Keep it as a real tensor with a last "
                "axis of 2, and read it with torch.view_as_complex."
            )
    for name, layer in model.named_modules():
        if isinstance(layer, _BatchNorm) and (layer.training or layer.running_mean is None):
            raise UnsupportedModelError(
                f"{describe(model, name)} normalises by statistics of the batch, which mixes "
                "examples. Replace it with GroupNorm, or keep it in eval() with public statistics."
            )
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
            raise UnsupportedModelError(
                f"{describe(model, name)} rescales the rows that a batch looks up, which reveals "
                "them. Set max_norm=None."
            )
        if isinstance(layer, nn.parallel.DistributedDataParallel | nn.DataParallel):
            raise UnsupportedModelError(
                f"{describe(model, name)} would share unclipped gradients. Pass the plain model: "
                "make_private uses the default process group by itself."
            )


def describe(model: nn.Module, name: str) -> str:
    """Name a layer and its type, for an error message."""
    kind = type(model.get_submodule(name)).__name__
    return f"layer '{name}' ({kind})" if name else f"the model ({kind})"


def tolerance(model: nn.Module) -> float:
    """Return the relative error that the self-check allows for this model.

    It is far above rounding and far below a real fault, and is the same on every device.
    """
    parameters = *model.parameters(), *GATHERED.get(model, {}).values()
    eps = max(torch.finfo(p.dtype).eps for p in parameters if p.is_floating_point())
    return max(float(eps**0.5) * 3, 1e-6)


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode inside this block, and restore each layer's mode afterwards."""
    drop_hub_kernels(model)
    modes = [(layer, layer.training) for layer in model.modules()]
    model.eval()
    try:
        with without_cudnn_rnns(model) if torch.is_grad_enabled() else contextlib.nullcontext():
            yield
    finally:
        for layer, training in modes:
            layer.training = training


def check_independence(model: nn.Module, loss_fn: LossFn, inputs: Batch, targets: Batch) -> None:
    """Raise if an example's loss depends on the others in its batch. It needs three examples."""
    # A loss can be flat at one target, as a confident prediction's is, and then hides any change.
    for order in ([0, 1, 2], [1, 0, 1]):
        arguments = model, loss_fn, inputs, take(targets, order)
        try:
            _check_losses(*arguments, contextlib.nullcontext)
        except NotFiniteError:
            raise
        except UnsupportedModelError:  # an example's masks may only have moved with its place
            _check_losses(*arguments, _SteadyChance)


class _SteadyChance(TorchDispatchMode):
    """Gives an example the same random numbers wherever its rows lie, but leaves shuffles alone."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._draws = itertools.count(1)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and the guard would import dynamo, which is slow

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
            return func(*args, **kwargs or {})
        if "dropout" in (name := func.__name__):
            return func(args[0], 0.0, *args[2:], **kwargs or {})
        with seeded(next(self._draws), torch.device("cpu")):
            result = func(*args, **kwargs or {})
        return result.fill_(1) if name.startswith(("bernoulli", "normal", "randn")) else result


def _check_losses(
    model: nn.Module, loss_fn: LossFn, inputs: Batch, targets: Batch, chance: Callable[[], Any]
) -> None:
    def losses(rows: list[int]) -> Tensor:
        with alike(device_of(model)), chance():  # the same dropout masks each time
            return example_losses(model, loss_fn, take(inputs, rows), take(targets, rows)).detach()

    def agree(one: Tensor, other: Tensor, allowed: float) -> bool:
        return bool(((one - other).abs() <= allowed * (other.abs().max() + 1e-3)).all())

    together = losses([0, 1, 2])
    if not together.isfinite().all():
        raise NotFiniteError(
            "the loss is not finite on the self-check's examples. Pass a few public or synthetic "
            "ones that suit the model, as example=(inputs, targets)."
        )
    for kept, itself_changed in enumerate(([1, 1, 2], [0, 0, 2], [0, 1, 1])):
        others_changed = [kept] * 3
        if not agree(losses(others_changed)[kept], together[kept], tolerance(model) / 10):
            runs = [partial(losses, rows) for rows in ([0, 1, 2], others_changed, itself_changed)]
            raise UnsupportedModelError(
                f"{_find_mixer(model, runs)} mixes examples: the loss of one depends on the others "
                "in its batch. Compute every statistic within one example."
            )
    with evaluating(model):
        if not agree(losses([0, 1]), losses([0, 1, 2])[:2], tolerance(model)):
            raise UnsupportedModelError(
                "an example's loss depends on the size of its batch. Do not divide by the batch "
                "size in the model or in loss_fn; the private step does that."
            )


def _find_mixer(model: nn.Module, runs: list[Any]) -> str:
    """Name the first place where one value depends on an example and also on its neighbours."""
    plain, others_changed, itself_changed = (_record(model, run) for run in runs)
    for (name, a), (_, b), (_, c) in zip(plain, others_changed, itself_changed, strict=False):
        if a.shape == b.shape == c.shape and (~a.isclose(b) & ~a.isclose(c)).any():
            return describe(model, name)
    return "loss_fn"


def _record(model: nn.Module, run: Any) -> list[tuple[str, Tensor]]:
    """Every tensor that enters or leaves a layer, with the layer whose code produced it."""
    seen: list[tuple[str, Tensor]] = []
    running = [""]

    def note(values: Any) -> None:
        tensors = [
            x for x in tree_leaves(values) if isinstance(x, Tensor) and x.is_floating_point()
        ]
        seen.extend((running[-1], x.detach().clone()) for x in tensors)

    def enter(name: str, layer: nn.Module, args: Any) -> None:
        note(args)
        running.append(name)

    def leave(layer: nn.Module, args: Any, output: Any) -> None:
        note(output)
        running.pop()

    with contextlib.ExitStack() as hooks:
        for name, layer in model.named_modules():
            hooks.enter_context(layer.register_forward_pre_hook(partial(enter, name)))
            hooks.enter_context(layer.register_forward_hook(leave))
        run()
    return seen
