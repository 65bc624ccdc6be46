"""Checkpoints as safetensors, with their structure as JSON in the header. Nothing is pickled."""

import hashlib
import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from dpkfc.errors import UsageError
from dpkfc.files import NewerFormatError, require_known_version, write_atomically, writing

VERSION = 2  # 1 has no separate file of frozen weights
LATEST, PREVIOUS, FROZEN, WEIGHTS = (
    "checkpoint.safetensors",
    "checkpoint.previous.safetensors",
    "checkpoint.frozen.safetensors",
    "model.safetensors",
)
_LEAST_FROZEN = 2**20  # bytes that are worth a file of their own
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}
_DAMAGE = (safetensors.SafetensorError, OSError, ValueError, KeyError, TypeError)


def save_checkpoint(folder: Path, state: Any) -> None:
    """Write a state of tensors and plain values atomically, and keep the checkpoint before it.

    The weights in its "model" that its "frozen" names are written once, into a file of their own.
    """
    if isinstance(state, dict) and "frozen" in state:
        state = _without_frozen(folder / FROZEN, state)
    _write(folder / LATEST, state, previous=folder / PREVIOUS)


def _without_frozen(path: Path, state: dict[str, Any]) -> dict[str, Any]:
    frozen = {name: state["model"][name] for name in state["frozen"]}
    if sum(x.nbytes for x in frozen.values()) < _LEAST_FROZEN:
        return state | {"frozen": []}
    # A sum of their bits is quick on any device, and shows a weight that has changed after all.
    words = {n: x.reshape(-1).view(_WORDS[x.element_size()]) for n, x in frozen.items()}
    sums = stored = {name: int(x.sum()) for name, x in words.items()}
    try:
        with safetensors.safe_open(path, "pt") as file:
            stored = json.loads(file.metadata()["sums"])
    except _DAMAGE:
        _write(path, frozen, sums=json.dumps(sums))
    same = {name for name, total in sums.items() if stored.get(name) == total}
    rest = {name: x for name, x in state["model"].items() if name not in same}
    return state | {"model": rest, "frozen": sorted(same)}


def _with_frozen(path: Path, state: Any) -> Any:
    if not (isinstance(state, dict) and (names := state.pop("frozen", None))):
        return state
    try:
        frozen = _read(path)
        return state | {"model": state["model"] | {name: frozen[name] for name in names}}
    except _DAMAGE:
        raise UsageError(
            f"{path} is missing or damaged, and the checkpoint needs it. Restore it from a backup, "
            "or add rerun=true to set this run aside and start anew."
        ) from None


def _write(path: Path, state: Any, previous: Path | None = None, **notes: str) -> None:
    tensors: dict[str, Tensor] = {}
    tree = json.dumps(_encode(state, tensors))
    header = {"format_version": str(VERSION), "tree": tree, "sha256": _digest(tree, tensors)}
    with writing(path):
        write_atomically(path, safetensors.torch.save(tensors, header | notes), previous)


def load_checkpoint(folder: Path) -> Any:
    """Read the newest intact checkpoint, or return None if none was ever written."""
    damaged = []
    for path in (folder / LATEST, folder / PREVIOUS):
        if not path.exists():
            continue
        try:
            state = _read(path)
        except NewerFormatError:
            raise
        except _DAMAGE:
            damaged.append(path)
            continue
        for bad in damaged:
            warnings.warn(
                f"{bad} is truncated or damaged; resuming from the one before it", stacklevel=2
            )
            with writing(bad):
                bad.replace(bad.with_suffix(".damaged"))  # or it would displace the good one
        return _with_frozen(folder / FROZEN, state)
    if damaged:
        raise UsageError(
            f"{damaged[0]} is truncated or damaged, and there is no intact earlier checkpoint. "
            "Restore it from a backup, or add rerun=true to set this run aside and start anew."
        )
    return None


def drop_previous(folder: Path) -> None:
    """Delete the second newest checkpoint, if there is one."""
    (folder / PREVIOUS).unlink(missing_ok=True)


def save_weights(folder: Path, weights: Mapping[str, Tensor]) -> str:
    """Write a model's weights, and return the file's SHA-256.

    Tied weights are written under each name, so that `load_state_dict` takes the file as it is.
    """
    tensors = {name: _copy(tensor) for name, tensor in weights.items()}
    with writing(folder / WEIGHTS):
        content = safetensors.torch.save(tensors, {"format": "pt"})
        write_atomically(folder / WEIGHTS, content)
    return hashlib.sha256(content).hexdigest()


def has_intact_weights(folder: Path, sha256: str | None) -> bool:
    """Tell whether the weights file can be read and has this SHA-256.

    Without a hash to compare with, only a truncated file is noticed.
    """
    try:
        with safetensors.safe_open(folder / WEIGHTS, "pt"), (folder / WEIGHTS).open("rb") as file:
            return sha256 in (None, hashlib.file_digest(file, "sha256").hexdigest())
    except (safetensors.SafetensorError, OSError):
        return False


def _read(path: Path) -> Any:
    with safetensors.safe_open(path, "pt") as file:
        header = file.metadata()
        require_known_version(path, int(header["format_version"]), VERSION)
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    if header["sha256"] != _digest(header["tree"], tensors):
        raise ValueError("wrong checksum")
    return _decode(json.loads(header["tree"]), tensors)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().clone(memory_format=torch.contiguous_format)


def _digest(tree: str, tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(tree.encode())
    for name in sorted(tensors):
        digest.update(tensors[name].view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _encode(value: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, Tensor):
        tensors[name := str(len(tensors))] = _copy(value)
        # Memory order decides which kernels run, and so the last bits of a resumed run.
        order = sorted(range(value.ndim), key=value.stride().__getitem__, reverse=True)
        return {"tensor": name, "order": order}
    if isinstance(value, Mapping):
        return {"dict": [[key, _encode(item, tensors)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        return {
            "list" if isinstance(value, list) else "tuple": [_encode(x, tensors) for x in value]
        }
    return value


def _decode(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    match value:
        case {"tensor": name, "order": order}:
            stored = tensors[name]
            return torch.empty_permuted(stored.shape, order, dtype=stored.dtype).copy_(stored)
        case {"dict": pairs}:
            return {key: _decode(item, tensors) for key, item in pairs}
        case {"list": items}:
            return [_decode(item, tensors) for item in items]
        case {"tuple": items}:
            return tuple(_decode(item, tensors) for item in items)
    return value
