"""The sections of a model card that say how to run the model: with dpkfc, onnxruntime or timm."""

import json
from collections.abc import Mapping
from typing import Any

from dpkfc import registry
from dpkfc.data.schema import Schema
from dpkfc.data.tables.columns import Columns
from dpkfc.shipping import graph
from dpkfc.shipping.folder import PRETRAINED

_SESSION = """
session = onnxruntime.InferenceSession("THIS_FOLDER/model.onnx")
about = json.loads(session.get_modelmeta().custom_metadata_map["dpkfc"])
"""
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


table = pd.read_csv("NEW_DATA", dtype=str, keep_default_na=False).rename(columns=name_of)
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
image = ImageOps.exif_transpose(Image.open("NEW_IMAGE"))
if image.mode.startswith(("I", "F")):  # it has over 8 bits
    levels = np.asarray(image) * (255 / {white:g})
    image = Image.fromarray(levels.clip(0, 255).round().astype(np.uint8))
image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
image = image.convert("{mode}").resize(({width}, {height}), Image.Resampling.BILINEAR)
inputs = np.atleast_3d(image).transpose(2, 0, 1)[None]{scale}
"""


def usage_sections(schema: Schema, about: Mapping[str, Any]) -> str:
    """Give each way in which the exported folder can be run."""
    sections = [_with_dpkfc(schema, about["model"]["name"])]
    if about["onnx_sha256"]:
        sections.append(_with_onnx(schema))
    if about["timm"]:
        sections.append(_with_timm(schema, about["model"]["source"], about["timm"]))
    return "\n".join(sections)


def _plugin_of(model: str) -> str | None:
    """Name the module that registers a model, unless it is one of ours."""
    module = registry.models[model].__module__
    return None if module.startswith("dpkfc.") else module


def _with_dpkfc(schema: Schema, model: str) -> str:
    plugin = _plugin_of(model)
    text = "## How to use it\n\nPut your own paths in place of the words in capitals.\n"
    if plugin:
        text += f"dpkfc needs the module `{plugin}` on Python's path, since it builds this model.\n"
    load = f"import {plugin}\n" * bool(plugin) + 'import dpkfc\n\nmodel = dpkfc.load("THIS_FOLDER")'
    if not schema.is_complete or schema.objective == "next_token":
        return f"""{text}dpkfc cannot read new rows for it, so call the torch model yourself.

```python
{load}.module
```
"""
    start = "task.model=THIS_FOLDER" + f" plugins.mine={plugin}" * bool(plugin)
    return f"""{text}
```
dpkfc task=predict  {start} task.input=NEW_DATA task.output=scores.csv
dpkfc task=evaluate {start} task.input=LABELLED_DATA
```

```python
{load}
predictions = model.{"predict" if schema.target_range else "predict_proba"}("NEW_DATA")
```
"""


def _with_onnx(schema: Schema) -> str:
    shape, imports = schema.stored_shape, "import json\n\nimport numpy as np\nimport onnxruntime"
    if isinstance(table := schema.encoder, Columns):
        shape, (meaning, reading) = shape[:1], _table(table, schema)
        standard = "import hashlib\n" * ("hashlib" in reading) + "import json\nimport re\n"
        imports = imports.replace("import json\n", f"{standard}import unicodedata\n")
        imports += "\nimport pandas as pd"
    elif schema.pixels and len(shape) == 3 and shape[0] in (1, 3):
        meaning, reading = _image(schema)
        imports += "\nfrom PIL import Image, ImageOps"
    else:
        meaning, reading = _array(schema)
    output = 'the probability of each of `about["classes"]` along axis 1'
    if schema.target_range:
        output = "the number, in the label's own unit"
    return f"""## Without dpkfc, in ONNX

`{graph.FILE}` takes `inputs` of type {graph.input_type(schema)} and shape \
(batch, {", ".join(map(str, shape))}).
{meaning}
Its output `predictions` holds {output}, as `task=predict` gives it,
and `logits` holds the network's raw output.

```python
{imports}
{_SESSION}{reading}predictions, logits = session.run(None, {{"inputs": inputs}})
```
"""


def _table(table: Columns, schema: Schema) -> tuple[str, str]:
    kinds, source = {x.kind for x in table.columns.values()}, schema.source
    forms = '"%Y-%m-%d"'
    if source.day_first is not None:
        forms += f' if "-" in text[:5] else "{"%d/%m/%Y" if source.day_first else "%m/%d/%Y"}"'
    meaning = (
        'A row has one number for each of `about["columns"]`: a number in its own unit, a date\'s '
        "days since 1970,\nor the place of a category or a bucket. An empty cell is NaN. The "
        "graph scales and clamps them itself.\nThe code below reads plain cells, and raises for a "
        "number or a date in another form, such as `72 kg`.\nAmong categories, such a cell counts "
        "as unknown. dpkfc reads those too, and marks unusual rows."
    )
    return meaning, _TABLE.format(
        dates=_DATES.format(forms=forms) * ("dates" in kinds),
        buckets=_BUCKETS * ("buckets" in kinds),
        comma=_COMMA * (source.decimal == "comma"),
        categories=_CATEGORIES * ("categories" in kinds),
    )


def _image(schema: Schema) -> tuple[str, str]:
    assert schema.pixels
    (channels, height, width), top = schema.stored_shape, schema.pixels.top
    return _pixels(top), _IMAGE.format(
        white=schema.source.white or 65535,
        mode="RGB" if channels == 3 else "L",
        width=width,
        height=height,
        scale=f" * np.float32({top:g} / 255)" * (top != 255),
    )


def _array(schema: Schema) -> tuple[str, str]:
    reading = f'\ninputs = np.load("NEW_DATA")["x"].astype(np.{graph.input_type(schema)})\n'
    if schema.stored_shape == (1,):
        reading += "inputs = inputs.reshape(len(inputs), 1)\n"
    elif schema.source.layout == "channels_last" and len(schema.stored_shape) == 3:
        reading += "inputs = np.moveaxis(inputs, -1, 1)\n"
    meaning = "The values are in the units of the training file, and any channels come first."
    return _pixels(schema.pixels.top) if schema.pixels else meaning, reading


def _pixels(top: float) -> str:
    return f"The channels come first, and run from 0 to {top:g}. The graph normalises them itself."


def _with_timm(schema: Schema, source: str, wants: Mapping[str, Any]) -> str:
    name = f"local-dir:THIS_FOLDER/{PRETRAINED}" if source == PRETRAINED else source
    shrinks = max(schema.stored_shape[1:]) > wants["side"]
    grey = "images = images.mean(1, keepdim=True)\n    "
    scale = "from 0 to 1" if schema.pixels else "in the units of the training file"
    return f"""## Without dpkfc, in timm

`model.safetensors` has timm's own keys. `logits_of` takes a float tensor of shape
(batch, {", ".join(map(str, schema.stored_shape))}), with values {scale}.

```python
import timm
import torch
from safetensors.torch import load_file

network = timm.create_model({json.dumps(name)}, num_classes={schema.classes}).eval()
network.load_state_dict(load_file("THIS_FOLDER/model.safetensors"))


def logits_of(images):
    {grey * (len(wants["mean"]) != schema.stored_shape[0])}\
mean = torch.tensor({wants["mean"]}).view(-1, 1, 1)
    deviation = torch.tensor({wants["deviation"]}).view(-1, 1, 1)
    images = torch.nn.functional.interpolate(images, {wants["side"]}, mode="bilinear"\
{", antialias=True" * shrinks})
    return network((images - mean) / deviation)
```
"""
