"""The sections of a model card that say how to run the model: with dpkfc, onnxruntime or timm."""

import json
from collections.abc import Mapping
from typing import Any

from dpkfc import registry
from dpkfc.data.schema import Schema
from dpkfc.shipping import graph
from dpkfc.shipping.folder import PRETRAINED
from dpkfc.shipping.recipes import recipe_of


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
    output = "scores.csv"
    if schema.objective == "segmentation":
        output = "MASKS"
        text += "MASKS is a new folder or, if the input is a .npz file, another such file.\n"
    start = "task.model=THIS_FOLDER" + f" plugins.mine={plugin}" * bool(plugin)
    return f"""{text}
```
dpkfc task=predict  {start} task.input=NEW_DATA task.output={output}
dpkfc task=evaluate {start} task.input=LABELLED_DATA
```

```python
{load}
predictions = model.{"predict" if schema.target_range else "predict_proba"}("NEW_DATA")
```
"""


def _with_onnx(schema: Schema) -> str:
    shape, recipe = schema.stored_shape[: 1 if schema.encoder else None], recipe_of(schema)
    imports = ["import json", "import numpy as np", "import onnxruntime", *recipe.imports]
    output = 'the probability of each of `about["classes"]` along axis 1'
    if schema.target_range:
        output = "the number, in the label's own unit"
    lines = "\n".join(sorted(imports, key=lambda line: (line.startswith("from"), line)))
    return f"""## Without dpkfc, in ONNX

`{graph.FILE}` takes `inputs` of type {graph.input_type(schema)} and shape {_batch_of(shape)}.
{recipe.meaning}

The output `predictions` holds {output}, and `logits` holds the network's raw output.

```python
{lines}

session = onnxruntime.InferenceSession("THIS_FOLDER/{graph.FILE}")
about = json.loads(session.get_modelmeta().custom_metadata_map["dpkfc"])
{recipe.code}predictions, logits = session.run(None, {{"inputs": inputs}})
{recipe.after}```
"""


def _batch_of(shape: tuple[int, ...]) -> str:
    return f"(batch, {', '.join(map(str, shape))})"


def _with_timm(schema: Schema, source: str, wants: Mapping[str, Any]) -> str:
    name = f"local-dir:THIS_FOLDER/{PRETRAINED}" if source == PRETRAINED else source
    shrinks = max(schema.stored_shape[1:]) > wants["side"]
    grey = "images = images.mean(1, keepdim=True)\n    "
    scale = "from 0 to 1" if schema.pixels else "in the units of the training file"
    return f"""## Without dpkfc, in timm

`model.safetensors` has timm's own keys. `logits_of` takes a float tensor of shape
{_batch_of(schema.stored_shape)}, with values {scale}.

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
