"""How a user's file is read, which a shipped model needs to read further files alike."""

from dataclasses import dataclass
from typing import Literal

from dpkfc.data.spelling import MISSING, DecimalMark

Layout = Literal["channels_first", "channels_last", "grey"]
Format = Literal["picture", "dicom", "nifti", "sound"]
Window = tuple[float, float]
Form = Literal["text", "completion", "messages", "replies"]  # the last pairs two chats
OTHER = "other"  # the class of all labels that are not listed


@dataclass(frozen=True)
class Written:
    """How one column of a file is written, for a synthetic table to copy.

    Attributes:
        categories: their spellings, in the order of the column's role.
        format: of a number, such as 0.00, or of a date, such as %d/%m/%Y.
        is_id: it names the users, or numbers the records.
        blank: what its empty cells hold, if that is not the table's.
    """

    name: str
    heading: str
    categories: tuple[str, ...] = ()
    format: str = ""
    is_id: bool = False
    blank: str | None = None


@dataclass(frozen=True)
class Source:
    """The reading options that are not part of the encoder.

    Attributes:
        labels: the columns that hold the targets.
        texts: the columns that hold text.
        header: the names of the columns, for a file that has none.
        missing: the words that count as empty cells.
        other_class: the last class stands for every label that is not one of the others.
        signs: the + or - that ends a heading, by its column's name.
        rules: what every synthetic row obeys.
        white: the value of white in images of over 8 bits.
        layout: of arrays of images. With `any_axes`, it is that of signals and volumes too.
        format: of the files in a folder. Of a scan or a sound, `window` is the range that is kept,
            and `rate` a sound's samples a second.
        form: of the rows that a model learns to write. With `is_whole`, it learns all of a row.
        codes: the columns that synthetic texts are written to. `code_counts` are noisy.
        written: every column in order, if the table is read for synthesis. `blank` is then what an
            empty cell holds, and `outcome` the column that gets a model of its own.
    """

    labels: tuple[str, ...] = ("label",)
    texts: tuple[str, ...] = ("text",)
    header: tuple[str, ...] | None = None
    missing: tuple[str, ...] = MISSING
    decimal: DecimalMark | None = None
    day_first: bool | None = None
    other_class: bool = False
    white: float | None = None
    layout: Layout | None = None
    written: tuple[Written, ...] = ()
    separator: str = ","
    blank: str = ""
    outcome: str | None = None
    signs: tuple[tuple[str, str], ...] = ()
    rules: tuple[str, ...] = ()
    form: Form | None = None
    is_whole: bool = False
    codes: tuple[str, ...] = ()
    code_counts: tuple[tuple[tuple[str, ...], int], ...] = ()
    any_axes: bool = False
    format: Format = "picture"
    window: Window | None = None
    rate: int | None = None
