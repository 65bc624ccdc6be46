"""Find the splits, the classes, the examples and their masks in a folder."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from dpkfc.data.examples import report
from dpkfc.data.images.formats import DECODERS, Decoder, Files, Maskable, format_of, stem_of
from dpkfc.data.source import Format
from dpkfc.data.spelling import column_name, listing, word
from dpkfc.errors import UsageError

_TRAIN = ("train", "training", "train_set", "training_set", "trainset")
_TEST = ("test", "testing", "test_set", "testing_set", "testset")
_SCANS, _MASKS = ("images", "imagestr"), ("masks", "labels", "labelstr")


@dataclass
class Walk:
    """Lists files in order, and collects in `strays` all that it passes over."""

    strays: list[Path] = field(default_factory=list)

    def splits(self, root: Path, with_test: bool) -> tuple[Path, Path | None]:
        """Find the folders of the training set and, if there is one, of the test set."""
        folders = _folders(root)
        if len(folders) == 1 and _folders(only := next(iter(folders.values()))):
            self._pass_over(root, only)
            return self.splits(only, with_test)  # one class would be of no use, so it is a wrapping
        train, test = (_first(folders, names) for names in (_TRAIN, _TEST))
        if not (train and _folders(train)):  # a folder of pictures of trains is a class
            return root, None
        test = test if with_test else None
        self._pass_over(root, train, test)
        return train, test

    def files(self, folder: Path, form: Format | None) -> Iterator[Path]:
        """List the files of a format in and below a folder, or with None those of any."""
        if not (entries := _entries(folder)):
            self.strays.append(folder)
        for entry in entries:
            if _is_hidden(entry):
                self.strays.append(entry)
            elif entry.is_dir() and not entry.is_symlink():  # a link could repeat examples
                yield from self.files(entry, form)
            elif (found := format_of(entry)) and form in (found, None):
                yield entry
            else:
                self.strays.append(entry)

    def labelled(self, root: Path, decoder: Decoder) -> list[tuple[str, Files]]:
        """List each example with the name of its class's folder."""
        classes = class_folders(root)
        self._pass_over(root, *classes)
        examples = [
            (word(folder.name), files)
            for folder in classes
            for files in decoder.examples([*self.files(folder, decoder.source.format)])
        ]
        if not examples:
            raise UsageError(
                f"{root} has no images in class folders, such as {root / 'cat' / '1.png'}. Files "
                f"of dataset.format={decoder.source.format} end in {', '.join(decoder.suffixes)}."
            )
        return examples

    def masked(self, root: Path, decoder: Maskable) -> list[tuple[Path, Path]]:
        """List each example's file with that of its mask, which has the same path and stem."""
        scans, masks = mask_folders(root)
        self._pass_over(root, scans, masks)
        found = by_stem(self.files(scans, decoder.source.format), scans)
        others = by_stem(self.files(masks, decoder.mask_format), masks)
        if not found:
            raise UsageError(f"{scans} holds no files that end in {', '.join(decoder.suffixes)}.")
        if lacking := [stem for stem in found if stem not in others]:
            raise UsageError(
                f"{found[lacking[0]]} has no mask {masks / lacking[0]}{decoder.mask_suffix}. Add "
                "an empty one if it shows nothing, or else remove it."
            )
        self.strays += [file for stem, file in others.items() if stem not in found]
        return [(file, others[stem]) for stem, file in found.items()]

    def warn(self) -> None:
        """Report the strays."""
        if self.strays:
            report(f"not read, since they are no examples in use: {listing(self.strays)}")

    def _pass_over(self, folder: Path, *read: Path | None) -> None:
        self.strays += [entry for entry in _entries(folder) if entry not in read]


def only_format(folders: list[Path]) -> Format:
    """Tell the format of the files in these folders. No one file may decide it for the others."""
    found = {format_of(x): x for folder in folders for x in Walk().files(folder, None)}
    forms = [form for form in DECODERS if form in found]
    if len(forms) > 1:
        raise UsageError(
            f"{found[forms[0]]} and {found[forms[1]]} are of different kinds. Choose which to "
            f"read, with dataset.format={' or '.join(forms)}."
        )
    return forms[0] if forms else "picture"


def class_folders(root: Path) -> list[Path]:
    """List the folders of the classes."""
    classes = _folders(root)
    if classes.keys() == {_SCANS[0], _MASKS[0]}:
        raise UsageError(f"{root} holds images and masks. Set dataset.objective=segmentation.")
    for name, folder in classes.items():
        inner = _folders(folder).keys()
        if len(inner & classes.keys() - {name}) > 1 or (
            inner and name in (*_TEST, "val", "valid", "validation")
        ):
            raise UsageError(
                f"{folder} holds class folders itself ({listing(sorted(inner))}), so it is a "
                "copy or a split, and no class. Move it away, or name it as dataset.path or "
                "dataset.test_path."
            )
    entries = sorted(_entries(root), key=lambda entry: word(entry.name))
    return [entry for entry in entries if entry.is_dir() and not _is_hidden(entry)]


def mask_folders(root: Path) -> tuple[Path, Path]:
    """Find the folder of the examples, and that of their masks."""
    scans, masks = (_first(_folders(root), names) for names in (_SCANS, _MASKS))
    if not (scans and masks):
        raise UsageError(
            f"for segmentation, {root} must hold the folders images and masks, as in images/1.png "
            "and masks/1.png."
        )
    return scans, masks


def by_stem(files: Iterable[Path], folder: Path) -> dict[Path, Path]:
    """Name files by their path in a folder, without its suffix."""
    found: dict[Path, Path] = {}
    for file in files:
        if (other := found.setdefault(stem_of(file.relative_to(folder)), file)) != file:
            raise UsageError(f"{other} and {file} differ only in their suffix. Remove one.")
    return found


def _first(folders: dict[str, Path], names: tuple[str, ...]) -> Path | None:
    return next((folders[name] for name in names if name in folders), None)


def _folders(root: Path) -> dict[str, Path]:
    return {
        column_name(x.name) or x.name: x for x in _entries(root) if x.is_dir() and not _is_hidden(x)
    }


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError as error:
        raise UsageError(f"{folder} cannot be read: {error.strerror}.") from None


def _is_hidden(entry: Path) -> bool:
    return entry.name.startswith(".") or entry.name in ("__MACOSX", "@eaDir")
