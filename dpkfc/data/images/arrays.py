"""`dataset=npz`: NumPy arrays of features, signals, images or volumes."""

import contextlib
import math
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import Annotated, Any, Literal

import numpy as np
import torch

from dpkfc.data.examples import (
    Classes,
    Examples,
    Labels,
    Rows,
    TestPath,
    TestShare,
    Unit,
    assemble,
    divide,
    report,
    scaled_targets,
    stated_classes,
)
from dpkfc.data.holdout import Keys, keys_of_rows
from dpkfc.data.images.masks import MaskClasses, MaskedRows, masked_data
from dpkfc.data.marks import array_groups, rows_group
from dpkfc.data.source import Layout, Source
from dpkfc.data.spelling import column_name, listing, word
from dpkfc.data.storage import Array, chunks, locate, npy_header, require_within, store
from dpkfc.data.tables.ids import keys_of_ids
from dpkfc.data.tables.people import names_people, objection_to_ids
from dpkfc.data.tables.roles import checked_ends
from dpkfc.data.types import Data, DataRequest, Pixels
from dpkfc.errors import UsageError
from dpkfc.registry import datasets, option

_INPUTS = ("x", "images", "features", "data", "inputs", "arr_0")
_LABELS = ("y", "labels", "label", "targets", "target", "arr_1")
_MASKS = (*_LABELS, "masks", "mask")
TRAIN, TEST, PLAIN = ("{}_train", "train_{}"), ("{}_test", "test_{}"), ("{}",)
DAMAGE = (OSError, EOFError, ValueError, RuntimeError, TokenError, zipfile.BadZipFile, zlib.error)


@datasets.register("npz")
def npz(
    request: DataRequest,
    *,
    path: Annotated[str, option("a file from numpy.savez")],
    arrays: Annotated[list[str], option("names, as [X,Y] or [X,Y,TEST_X,TEST_Y]")] = [],  # noqa: B006
    layout: Annotated[Layout | None, option("where the channels are; grey is [N, H, W]")] = None,
    objective: Annotated[
        Literal["classification", "regression", "multilabel", "segmentation"],
        option("what the label is"),
    ] = "classification",
    target_range: Annotated[list[float] | None, option("of a regression, as [LOW,HIGH]")] = None,
    user: Annotated[str | None, option("the array that says whose each row is")] = None,
    unit: Unit = None,
    test_path: TestPath = None,
    test_share: TestShare = 0.2,
    classes: Classes = None,
) -> Data:
    """Read inputs and targets from arrays."""
    if len(arrays) not in (0, 2, 4):
        raise UsageError("dataset.arrays must be [X,Y] or [X,Y,TEST_X,TEST_Y].")
    ends = None
    if objective == "regression":
        ends = checked_ends(target_range or [], "target_range")
    masks = MaskClasses.stated(classes) if objective == "segmentation" else None
    file = Archive(locate(path), masks)
    test_file = file if test_path is None else Archive(locate(test_path), masks)
    read = Archive.examples if objective == "classification" else partial(Archive.rows, ends=ends)
    train: Any = read(file, arrays[:2] or file.pair(TRAIN + PLAIN), layout)
    if test_path is None:
        names = arrays[2:] if arrays else file.pair(TEST)
        test: Any = read(file, names, layout) if names else None
    else:
        test = read(test_file, arrays[-2:] or test_file.pair(TEST + PLAIN), layout)
    if test and test.inputs.dtype != train.inputs.dtype:
        raise UsageError(f"{test_file.path}: only one split holds uint8 images. Save both alike.")
    if user is not None:
        train = replace(train, users=file.users([user], len(train.inputs)))
    if user is not None and test:
        stem = re.sub("_train|train_", "", user)
        names = [*(form.format(stem) for form in TEST), *[user] * (test_file is not file)]
        test = replace(test, users=test_file.users(names, len(test.inputs)))
    for archive in dict.fromkeys([file, test_file]):
        if archive.unread:
            report(f"{archive.path}: did not read {listing(archive.unread)}")
    if objective == "classification":
        data = assemble(train, test, test_share, request, classes)
    elif masks:
        data = masked_data(train, test, masks, test_share, request)
    else:
        count = train.targets.shape[1]
        named = None if ends else tuple(stated_classes(classes or range(count), least=1))
        if len(named or "y") != count:
            raise UsageError(
                f"{file.path} has {count} targets a row, where {len(named or 'y')} fit."
            )
        splits = divide(train, test, test_share, request)
        data = Data(
            *splits,
            count,
            class_names=named,
            marks=[rows_group([x.keys]) for x in (train, test) if x],
            target_range=ends,
            objective=objective,
        )
    labels = (
        train.labels.targets([*train.labels.names])
        if data.objective == "classification"
        else train.targets
    )
    data = replace(data, marks=[*data.marks, *array_groups(train.inputs, labels.numpy())])
    if user is None and unit is None:
        data = replace(data, objection=data.objection or file.repeated_ids(len(train.inputs)))
    pixels = Pixels() if train.inputs.dtype == np.uint8 else None
    any_axes = layout == "channels_last" and train.inputs.ndim in (3, 5)
    return replace(data, pixels=pixels, source=Source(layout=layout, any_axes=any_axes))


class Archive:
    """Read piece by piece, where `numpy.load` would bring each array into memory whole.

    With `masks`, its labels are masks of these classes.
    """

    def __init__(self, path: Path, masks: MaskClasses | None = None) -> None:
        try:
            with zipfile.ZipFile(path) as archive:
                self.names = [name.removesuffix(".npy") for name in archive.namelist()]
        except DAMAGE as error:
            raise UsageError(f"{path} cannot be read: {error}. Save it with numpy.savez.") from None
        self.path, self.masks, self.unread = path, masks, list(self.names)

    def pair(self, patterns: tuple[str, ...]) -> list[str]:
        """Find the names of the inputs and labels under the first pattern that fits, if any."""
        for pattern in patterns:
            inputs, labels = (
                [name for name in self.names if name.lower() in map(pattern.format, stems)]
                for stems in (_INPUTS, _MASKS if self.masks else _LABELS)
            )
            if len(inputs) == len(labels) == 1:
                return inputs + labels
        return []

    def inputs(self, layout: Layout | None, size: Sequence[int] = ()) -> Array:
        """Read the inputs alone, from the only array or from the one with a usual name."""
        names = [x for x in self.names if x.lower() in _INPUTS or len(self.names) == 1]
        if len(names) != 1:
            raise UsageError(f"{self.path} holds {listing(self.names, 20)}. Name the inputs x.")
        return stored_inputs(self._array(names[0]), layout, f"{self.path}: {names[0]}", size)

    def examples(self, names: list[str], layout: Layout | None) -> Examples:
        """Read inputs with one class each."""
        stored, labels, where = self._both(names, layout)
        collected = Labels(self.path)
        for name, row in zip(_label_names(labels, where), np.asarray(stored), strict=True):
            collected.append(name, row.tobytes())
        return Examples(stored, collected)

    def rows(
        self, names: list[str], layout: Layout | None, ends: tuple[float, float] | None
    ) -> Rows:
        """Read inputs with masks, with a number each whose range is `ends`, or with 0s and 1s."""
        stored, labels, where = self._both(names, layout)
        if masks := self.masks:
            size = labels.shape[1:]
            places = (masks.places(labels[chunk], where) for chunk in chunks(len(labels), size))
            originals = ((x.tobytes(), y.tobytes()) for x, y in zip(stored, labels, strict=True))
            return MaskedRows.of(self.path, stored, store(places, size, np.int8), originals)
        values = np.array(stored_inputs(labels.reshape(len(labels), -1), None, where))
        if not (ends or np.isin(values, (0, 1)).all()):
            raise UsageError(f"{where} must hold only 0 and 1 for dataset.objective=multilabel.")
        targets = scaled_targets(values, ends) if ends else torch.from_numpy(values)
        keys = keys_of_rows([torch.from_numpy(stored), torch.from_numpy(values)])
        return Rows(self.path, stored, targets, keys)

    def users(self, names: list[str], count: int) -> Keys:
        """Read an id for each of `count` rows, from the first of these arrays that is there."""
        if not (found := [name for name in names if name in self.names]):
            raise UsageError(
                f"{self.path} has no array {names[0]} with the rows' users. It holds "
                f"{listing(self.names, 20)}."
            )
        if (ids := self._array(found[0])).size != count:
            raise UsageError(f"{self.path}: {found[0]} has {ids.size} ids for {count} rows.")
        return keys_of_ids(ids.ravel().astype(str).tolist(), found[0], self.path)

    def repeated_ids(self, count: int) -> str | None:
        """Object to an unread array that names people, if some have several of `count` rows."""
        for name in [name for name in self.unread if names_people(column_name(name))]:
            with contextlib.suppress(UsageError):
                if (ids := self._array(name)).size == count > len(np.unique(ids)):
                    return objection_to_ids(f"the array {name} of {self.path}", name)
        return None

    def _both(self, names: list[str], layout: Layout | None) -> tuple[Array, Array, str]:
        if not (names and set(names) <= set(self.names)):
            raise UsageError(
                f"{self.path} holds {listing(self.names, 20) or 'nothing'}. Say which are the "
                "inputs and the labels, as dataset.arrays=[X,Y]."
            )
        inputs, labels = map(self._array, names)
        where = [f"{self.path}: {name}" for name in names]
        if len(inputs) != len(labels):
            raise UsageError(f"{where[0]} has {len(inputs)} rows, and {names[1]} {len(labels)}.")
        if not self.masks:
            return stored_inputs(inputs, layout, where[0]), labels, where[1]
        size = tuple(length for length in labels.shape[1:] if length > 1)  # without a channel axis
        stored = stored_inputs(inputs, layout, where[0], size)
        if len(size) not in (2, 3) or stored.shape[2:] != size:
            raise UsageError(
                f"{where[1]} has shape {labels.shape}, and {names[0]} {inputs.shape}. Give each "
                "pixel of an image or a volume one label. If the channels are last, set "
                "dataset.layout=channels_last."
            )
        return stored, labels.reshape(-1, *size), where[1]

    def _array(self, name: str) -> Array:
        self.unread = [other for other in self.unread if other != name]
        where = f"{self.path}: {name}"
        try:
            with zipfile.ZipFile(self.path) as archive, archive.open(f"{name}.npy") as member:
                shape, fortran, dtype = npy_header(member)
                if dtype.kind not in "biufSU":
                    raise UsageError(
                        f"{where} has dtype {dtype}, and nothing is unpickled. Save it with "
                        ".astype(float), or .astype(str) for labels."
                    )
                if not shape or 0 in shape:
                    raise UsageError(f"{where} has shape {shape}, so it holds no examples.")
                require_within("examples", shape[0], where)
                require_within("values an example", math.prod(shape[1:]), where)
                require_within("bytes", math.prod(shape) * dtype.itemsize, where)
                blocks = iter(lambda: member.read(2**22), b"")
                flat = store((np.frombuffer(block, np.uint8) for block in blocks), (), np.uint8)
                return flat.view(dtype).reshape(shape, order="F" if fortran else "C")
        except UsageError:
            raise
        except (KeyError, *DAMAGE) as error:
            raise UsageError(f"{where} is damaged: {error}. Save it again.") from None


def stored_inputs(
    array: Array, layout: Layout | None, where: str, size: Sequence[int] = ()
) -> Array:
    """Store uint8 images and volumes as they are and other numbers as float32, channels first.

    Examples of the shape `size`, which is that of their masks, lack the axis of channels.
    """
    if array.dtype.kind in "SU":
        raise UsageError(f"{where} holds text, not numbers. For text, use dataset=csv.")
    are_pixels = array.dtype == np.uint8 and array.ndim > 2
    if are_pixels and array.ndim > 5:
        raise UsageError(f"{where} has shape {array.shape}, but even volumes have only 5 axes.")
    if array.shape[1:] == tuple(size) or ((are_pixels or layout == "grey") and array.ndim == 3):
        array = array[:, None]
    elif array.ndim in (3, 4, 5):
        layout = layout or (_evident_layout(array.shape, where) if are_pixels else None)
        array = np.moveaxis(array, -1, 1) if layout == "channels_last" else array
    shape = array.shape[1:]
    if not are_pixels:
        return store(_finite(array, where), shape, np.float32)
    return store((array[chunk] for chunk in chunks(len(array), shape)), shape, np.uint8)


def _evident_layout(shape: tuple[int, ...], where: str) -> Layout:
    first, last = shape[1] <= 4, shape[-1] <= 4
    if first == last:
        raise UsageError(
            f"{where} has shape {shape}, which does not show where the channels are. Set "
            "dataset.layout=channels_first or channels_last. Save grey volumes as x[:, None]."
        )
    return "channels_first" if first else "channels_last"


def _finite(array: Array, where: str) -> Iterator[Array]:
    for chunk in chunks(len(array), array.shape[1:]):
        with np.errstate(over="ignore"):
            values = array[chunk].astype(np.float32)
        if not (finite := np.isfinite(values)).all():
            row, *rest = np.unravel_index(finite.argmin(), finite.shape)
            index = (chunk.start + row, *rest)
            raise UsageError(
                f"{where}[{', '.join(map(str, index))}] is {array[index]}, which is no finite "
                f"float32. Mend or remove row {index[0]}."
            )
        yield values


def _label_names(array: Array, where: str) -> Iterator[str]:
    for row, cells in enumerate(np.asarray(array)):
        if cells.size == 1:
            cell = cells.item()
        elif cells.ndim == 1 and np.count_nonzero(cells) == 1 and 1 in cells.tolist():
            cell = cells.argmax()
        else:
            raise UsageError(f"{where}[{row}] is neither one label nor a one-hot row.")
        name = word(cell.decode(errors="backslashreplace") if isinstance(cell, bytes) else cell)
        if not name or (isinstance(cell, float) and not cell.is_integer()):
            raise UsageError(f"{where}[{row}] is {cell!r}, which is no class. Mend or remove it.")
        yield name
