"""The code in a model card that turns a user's file into the `inputs` of its ONNX model.

It must run without dpkfc, so it restates the readers in `data`. Tests hold the two together.
"""

from typing import NamedTuple

from dpkfc.data.schema import Schema
from dpkfc.data.tables.columns import Columns
from dpkfc.shipping.graph import input_type

_TABLE = r"""

def name_of(heading):
    letters = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", heading.casefold()))
    words = "".join(x if unicodedata.category(x)[0] in "LNM" else " " for x in letters).split()
    return re.sub(r"^(?=\d)", "column_", "_".join(words))


def value_of(cell, column):
    text = " ".join(unicodedata.normalize("NFKC", cell).casefold().split())
    word = re.sub(r"^(-?\d+)(\.0+|,00?)$", r"\1", text.removesuffix("."))
    if word in column["words"]:
        return column["words"][word]{dates}{buckets}{comma}{categories}
    return float(text)


table = pd.read_csv("NEW_DATA", names=about["header"], dtype=str, keep_default_na=False{sniff})
table = table.rename(columns=name_of)
cells = [[value_of(cell, x) for cell in table[x["name"]]] for x in about["columns"]]
inputs = np.array(cells, np.float64).T
"""
_DATES = """
    if column["kind"] == "dates":
        form = {forms}
        return (pd.to_datetime(re.split("[ t]", text)[0], format=form) - pd.Timestamp(0)).days"""
_BUCKETS = """
    if column["kind"] == "buckets":
        digest = hashlib.blake2b(word.encode(), digest_size=8).digest()
        return int.from_bytes(digest, "big") % column["buckets"]"""
_COMMA = """
    text = text.translate(str.maketrans(",.", ".,"))"""
_CATEGORIES = """
    if column["kind"] == "categories":
        number = float(pd.to_numeric(text, errors="coerce"))
        return column["numbers"].get(str(number), column["other"])"""
_IMAGE = """
image = ImageOps.exif_transpose(Image.open("NEW_DATA"))
if image.mode.startswith(("I", "F")):  # it has over 8 bits
    levels = np.asarray(image) * (255 / {white:g})
    image = Image.fromarray(levels.clip(0, 255).round().astype(np.uint8))
image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
image = image.convert("{mode}").resize(({width}, {height}), Image.Resampling.BILINEAR)
inputs = np.atleast_3d(image).transpose(2, 0, 1)[None]{scale}
"""
_SCAN = """

def windowed(values):
    low, high = about["window"] or np.percentile(values, (0.5, 99.5))
    if low == high:
        low, high = values.min(), values.max()
    return ((values.clip(low, high) - low) / ((high - low) or 1)).astype(np.float32)

{shades}
for axis, size in enumerate({space}, 1):
    lines = np.moveaxis(shades, axis, -1)
    flat = Image.fromarray(lines.reshape(-1, lines.shape[-1]))
    flat = flat.resize((size, flat.height), Image.Resampling.BILINEAR)
    shades = np.moveaxis(np.asarray(flat).reshape(*lines.shape[:-1], size), -1, axis)
inputs = np.broadcast_to((255 * shades).round(), {shape}).astype(np.uint8)
"""
_NIFTI = """
scan = nibabel.as_closest_canonical(nibabel.load("NEW_DATA")).get_fdata(dtype=np.float32)
assert np.isfinite(scan).all()
shades = np.stack([windowed(x) for x in scan.reshape(*scan.shape[:3], -1).T])"""
_NIFTI_MASK = """
# Back to the file's own size and axes. Each voxel gets its class's place in about["classes"].
image, axes = nibabel.load("NEW_DATA"), nibabel.orientations
factors = np.divide(scan.shape[:3], logits.shape[:1:-1])
stretched = [zoom(x.T, factors, order=1, mode="nearest", grid_mode=True) for x in logits[0]]
back = axes.ornt_transform(axes.axcodes2ornt("RAS"), axes.io_orientation(image.affine))
places = axes.apply_orientation(np.argmax(stretched, 0).astype(np.uint8), back)
mask = nibabel.Nifti1Image(places, image.affine)
"""
_DICOM = """
def place_of(part):
    if not (part.get("ImagePositionPatient") and part.get("ImageOrientationPatient")):
        return float(part.get("InstanceNumber") or 0)
    row, column = np.array(part.ImageOrientationPatient, float).reshape(2, 3)
    return np.cross(row, column) @ np.array(part.ImagePositionPatient, float)


def frames_of(part):
    is_palette = part.PhotometricInterpretation == "PALETTE COLOR"
    look_up = pydicom.pixels.apply_color_lut if is_palette else pydicom.pixels.apply_modality_lut
    size = int(part.get("NumberOfFrames") or 1), part.Rows, part.Columns, -1
    return look_up(part.pixel_array, part).astype(np.float32).reshape(size)


path = Path("NEW_DATA")  # one file, or a folder with the slices of one series
parts = sorted(map(pydicom.dcmread, path.iterdir() if path.is_dir() else [path]), key=place_of)
shades = np.moveaxis(windowed(np.concatenate([frames_of(x) for x in parts])), -1, 0)
if parts[0].PhotometricInterpretation == "MONOCHROME1":
    shades = 1 - shades"""
_SOUND = """
with soundfile.SoundFile("NEW_DATA") as sound:
    rate = sound.samplerate
    values = sound.read(int(np.ceil({length} * rate / about["rate"])), always_2d=True).T{mix}
if about["window"]:
    values = np.interp(values, about["window"], (-1, 1))
else:
    values = values - values.mean(1, keepdims=True)
    values = 0.5 * values / (values.std() or 1)
values = resample_poly(values, about["rate"], rate, axis=1)[:, :{length}]
inputs = np.pad(values, [(0, 0), (0, {length} - values.shape[1])])[None].astype(np.float32)
"""


class Recipe(NamedTuple):
    """What the inputs mean, the code that makes them, and what it imports beside NumPy.

    Attributes:
        after: the code that brings the outputs back to the file's own grid.
    """

    meaning: str
    code: str
    imports: tuple[str, ...] = ()
    after: str = ""


def recipe_of(schema: Schema) -> Recipe:
    """Choose the code for the kind of file that `task=predict` would read."""
    shape = schema.stored_shape
    if isinstance(schema.encoder, Columns):
        return _table(schema.encoder, schema)
    if schema.source.format == "sound":
        code = _SOUND.format(
            length=shape[1], mix="\nvalues = values.mean(0, keepdims=True)" * (shape[0] == 1)
        )
        meaning = f"The code below reads one recording, at {schema.source.rate} samples a second."
        return Recipe(meaning, code, ("import soundfile", "from scipy.signal import resample_poly"))
    if schema.source.format != "picture":
        return _scan(schema)
    if schema.pixels and len(shape) == 3 and shape[0] in (1, 3):
        return _picture(schema, schema.pixels.top)
    return _array(schema)


def _table(table: Columns, schema: Schema) -> Recipe:
    kinds, source = {x.kind for x in table.columns.values()}, schema.source
    forms = '"%Y-%m-%d"'
    if source.day_first is not None:
        stated = "%d/%m/%Y" if source.day_first else "%m/%d/%Y"
        forms += f' if text[:4].isdigit() else "{stated}"'
    meaning = (
        'A row has one number for each of `about["columns"]`: a number in its own unit, the days\n'
        "from 1970 to a date, or the place of a category or a bucket. An empty cell is NaN. The\n"
        "graph scales and clamps them itself. The code below reads a CSV file of plain cells. It\n"
        "raises for a number or a date in another form, such as `72 kg`, and among categories it\n"
        "counts one as unknown. dpkfc reads those too, and marks unusual rows."
    )
    code = _TABLE.format(
        dates=_DATES.format(forms=forms) * ("dates" in kinds),
        buckets=_BUCKETS * ("buckets" in kinds),
        comma=_COMMA * (source.decimal == "comma"),
        categories=_CATEGORIES * ("categories" in kinds),
        sniff=',\n                    sep=None, engine="python"' * (len(table.columns) > 1),
    )
    modules = [*["hashlib"] * ("buckets" in kinds), "pandas as pd", "re", "unicodedata"]
    return Recipe(meaning, code, tuple(f"import {x}" for x in modules))


def _picture(schema: Schema, top: float) -> Recipe:
    channels, height, width = schema.stored_shape
    code = _IMAGE.format(
        white=schema.source.white or 65535,
        mode="RGB" if channels == 3 else "L",
        width=width,
        height=height,
        scale=f" * np.float32({top:g} / 255)" * (top != 255),
    )
    meaning = f"{_shades(top)}\nThe code below reads one image's file."
    return Recipe(meaning, code, ("from PIL import Image, ImageOps",))


def _scan(schema: Schema) -> Recipe:
    shape, shades, imports = schema.stored_shape, _NIFTI, ["import nibabel"]
    if schema.source.format == "dicom":
        shades = _DICOM + "\nshades = shades.mean(0, keepdims=True)" * (shape[0] == 1)
        shades += "\nshades = shades.squeeze(1)" * (len(shape) == 3)
        imports = ["import pydicom", "from pathlib import Path"]
    code = _SCAN.format(shades=shades, space=shape[1:], shape=(1, *shape))
    meaning = f"{_shades(255)}\nThe code below reads one scan."
    imports.append("from PIL import Image")
    if (schema.source.format, schema.objective) != ("nifti", "segmentation"):
        return Recipe(meaning, code, (*imports,))
    meaning += " The model's axes point up, forwards and to the patient's right."
    return Recipe(meaning, code, (*imports, "from scipy.ndimage import zoom"), _NIFTI_MASK)


def _array(schema: Schema) -> Recipe:
    shape, source = schema.stored_shape, schema.source
    code = f'\ninputs = np.load("NEW_DATA")["x"].astype(np.{input_type(schema)})\n'
    if shape[0] == 1:
        code += f"if inputs.ndim == {len(shape)}:  # it lacks the axis of channels\n"
        code += "    inputs = inputs[:, None]\n"
    if source.layout == "channels_last" and (source.any_axes or len(shape) == 3):
        code += "else:\n    " * (shape[0] == 1) + "inputs = np.moveaxis(inputs, -1, 1)\n"
    meaning = "The values are in the units of the training file, and any channels come first."
    meaning = _shades(schema.pixels.top) if schema.pixels else meaning
    return Recipe(f"{meaning}\nThe code below reads the array `x` of a .npz file.", code)


def _shades(top: float) -> str:
    return f"The channels come first, and run from 0 to {top:g}. The graph normalises them itself."
