"""Write a model's masks, in the form and at the size of their inputs."""

import io
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dpkfc.data.images.formats import Maskable
from dpkfc.data.images.masks import MaskClasses
from dpkfc.data.images.walking import by_stem
from dpkfc.data.storage import Array, chunks
from dpkfc.errors import UsageError
from dpkfc.files import write_atomically, writing
from dpkfc.shipping.inputs import NewRows, decoder_of
from dpkfc.shipping.model import Model

_KEY = "task.output"


def require_place(output: Path, source: Path) -> None:
    """Raise unless `output` can take the masks: a .npz file for arrays, and else a new folder."""
    if source.suffix.lower() == ".npz":
        if output.suffix != ".npz":
            raise UsageError(f"{_KEY}={output} would hold an array of masks. End its name in .npz.")
    elif output.suffix.lower() in (".csv", ".npz") or (
        output.exists() and (not output.is_dir() or any(output.iterdir()))
    ):
        raise UsageError(f"{_KEY}={output} must name a new or empty folder for the masks.")


def write_masks(model: Model, rows: NewRows, source: Path, output: Path) -> None:
    """Write the array `masks` for arrays, or else a file for each of those that were read."""
    classes = MaskClasses(model.schema.class_names or ())
    parts = chunks(len(rows.stored), (model.schema.classes, *rows.stored.shape[1:]))
    logits = (each for part in parts for each in model.outputs(NewRows(rows.stored[part])))
    if not (names := rows.kept.get("file")):
        masks = np.stack([classes.labels(each.argmax(0).numpy()) for each in logits])
        np.savez_compressed(content := io.BytesIO(), masks=masks)
        with writing(output, _KEY):
            write_atomically(output, content.getvalue())
        return
    decoder, home = decoder_of(model.schema), source if source.is_dir() else source.parent
    assert isinstance(decoder, Maskable)
    files = by_stem((home / name for name in names), home)
    for (stem, file), each in zip(files.items(), logits, strict=True):
        labels = classes.labels(_likeliest(each, decoder.size_of(file)), decoder.foreground)
        with writing(target := output / f"{stem}{decoder.mask_suffix}", _KEY):
            target.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(target, decoder.mask_bytes(labels, file))


def _likeliest(logits: Tensor, size: tuple[int, ...]) -> Array:
    """Stretch logits and not classes, for smooth edges. One class at a time fits in memory."""
    best, places = torch.full(size, -torch.inf), torch.zeros(size, dtype=torch.uint8)
    mode = "bilinear" if len(size) == 2 else "trilinear"
    for place, own in enumerate(logits):
        stretched = functional.interpolate(own[None, None], size, mode=mode)[0, 0]
        places[stretched > best] = place
        torch.maximum(best, stretched, out=best)
    return places.numpy()
