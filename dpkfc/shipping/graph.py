"""Write a model as ONNX, with its preprocessing, and check that it predicts what dpkfc does."""

import contextlib
import io
import json
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dpkfc import registry
from dpkfc.data.schema import Schema
from dpkfc.data.storage import Array
from dpkfc.data.tables.columns import Columns
from dpkfc.engine.batches import logits_of
from dpkfc.errors import UsageError
from dpkfc.extras import require
from dpkfc.shipping.columns import Features, described, made_up_rows
from dpkfc.shipping.inputs import NewRows
from dpkfc.shipping.model import Model

VERSION, FILE = 1, "model.onnx"
_OPSET = 20  # the first with AffineGrid
_OUTPUTS = ["predictions", "logits"]
_TOLERANCE = 1e-3  # of an output's largest value
_LARGEST = 2**31  # bytes of one protocol buffer
_REMEDY = "Leave task.format out, and use the export through dpkfc."


class _Predictor(nn.Module):
    """The whole way from an example to what `task=predict` writes."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        schema, self.network, self.objective = model.schema, model.module, model.objective
        self.prepare: Any = schema.pixels or nn.Identity()
        if isinstance(schema.encoder, Columns):
            self.prepare = Features(schema.encoder, schema.source)

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        logits = logits_of(self.network(self.prepare(inputs)))
        return self.objective.predictions(logits), logits


def require_expressible(name: str, schema: Schema) -> None:
    """Raise unless this is a plain model of images, arrays or tables, and the extra is there."""
    if schema.objective == "density":
        reason = "this model writes synthetic rows"
    elif registry.models[name].__module__.startswith("dpkfc.releases."):
        reason = f"model={name} is a posterior, whose uncertainty ONNX would lose"
    elif schema.tokens or not isinstance(schema.encoder, Columns | None):
        reason = "this model reads texts"
    elif not schema.is_complete:
        reason = "this model's rows are decoded by their data set's own code"
    else:
        for module in ("onnx", "onnxscript", "onnxruntime"):
            require(module, "onnx")
        return
    raise UsageError(
        f"task.format=onnx is for a model that predicts from images, arrays or tables, and "
        f"{reason}. Leave task.format out."
    )


def onnx_of(model: Model) -> bytes:
    """Convert a model, and raise unless onnxruntime agrees with it on made-up examples."""
    if sum(x.nbytes for x in model.module.state_dict().values()) >= _LARGEST:
        raise UsageError(f"this model has over 2 GB of weights, too many for {FILE}. {_REMEDY}")
    inputs, stored = _made_up(model.schema)
    about = description_of(model.schema, model.classes)
    try:
        with _silenced():
            graph = _converted(_Predictor(model).eval(), torch.from_numpy(inputs[:2]))
            _drop_notes(graph)
            graph.metadata_props.add(key="dpkfc", value=json.dumps(about))
            content = graph.SerializeToString()
            answers = _answers(content, inputs)
    except Exception as error:  # the tracer, the converter and the runtime share no base class
        raise UsageError(f"ONNX cannot express this model ({_cause(error)}). {_REMEDY}") from error
    rows = NewRows(stored)
    wanted = model.predictions(rows), model.outputs(rows).numpy()
    for name, ours, *parts in zip(_OUTPUTS, wanted, *answers, strict=True):
        gap = np.abs(np.concatenate(parts) - ours).max()
        if not gap <= _TOLERANCE * np.abs(ours).max():
            raise UsageError(
                f"in ONNX, this model's {name} differ from torch's by {gap:.2g} on made-up "
                f"examples, so nothing was exported. Its code may be random, or keep a state. "
                f"{_REMEDY}"
            )
    return content


def input_type(schema: Schema) -> str:
    """Name the NumPy type of the graph's input. A table's keeps large numbers exact."""
    if schema.encoder:
        return "float64"
    return "uint8" if schema.pixels and schema.pixels.top == 255 else "float32"


def description_of(schema: Schema, classes: list[str] | None) -> dict[str, Any]:
    """Say what a caller must know, beside the graph's own names, types and shapes."""
    source = schema.source
    about = {"format_version": VERSION, "objective": schema.objective, "classes": classes}
    if isinstance(table := schema.encoder, Columns):
        columns = [described(*x, source) for x in table.columns.items()]
        return about | {"header": source.header, "columns": columns}
    top = schema.pixels.top if schema.pixels else None
    return about | {"top": top, "window": source.window, "rate": source.rate}


def _made_up(schema: Schema) -> tuple[Array, Array]:
    """Make examples as the graph takes them, and as dpkfc stores them."""
    if isinstance(schema.encoder, Columns):
        return made_up_rows(schema.encoder, schema.source, 64)
    draw, shape = np.random.default_rng(0), (4, *schema.stored_shape)
    values = draw.uniform(0, schema.pixels.top, shape) if schema.pixels else draw.normal(size=shape)
    inputs = values.astype(input_type(schema))
    return inputs, inputs


def _converted(predictor: nn.Module, example: Tensor) -> Any:
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    with torch.no_grad():
        try:
            traced = torch.export.export(predictor, (example,), dynamic_shapes=shapes, strict=False)
        except Exception:  # the quick tracer takes len(batch) for a constant, and Dynamo does not
            traced = torch.export.export(predictor, (example,), dynamic_shapes=shapes, strict=True)
    program = torch.onnx.export(
        traced,
        input_names=["inputs"],
        output_names=_OUTPUTS,
        dynamic_shapes=({0: "batch"},),
        opset_version=_OPSET,
        verbose=False,
    )
    assert program
    return program.model_proto


def _drop_notes(message: Any) -> None:
    """The converter notes each node's lines of source code, with their paths."""
    for field, value in message.ListFields():
        if field.name in ("metadata_props", "doc_string"):
            message.ClearField(field.name)
        elif field.message_type:
            for part in [value] if hasattr(value, "ListFields") else value:
                _drop_notes(part)


def _answers(content: bytes, inputs: Array) -> list[list[Array]]:
    """Run the graph on two batches, of other sizes than the one that it was traced on."""
    runtime = require("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    session = runtime.InferenceSession(content, options, ["CPUExecutionProvider"])
    return [session.run(_OUTPUTS, {"inputs": batch}) for batch in (inputs[:1], inputs[1:])]


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """The converter warns of its own insides, and prints whole graphs when it fails."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        yield


def _cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200].rstrip(".")
