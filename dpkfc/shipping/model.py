"""A trained model that predicts from raw rows, without its training file."""

import io
import math
import os
import re
from pathlib import Path
from typing import Any, cast

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor

from dpkfc import registry
from dpkfc.data import schema as schemas
from dpkfc.data.schema import Schema
from dpkfc.data.spelling import listing
from dpkfc.engine.batches import device_of, fetched, forward, logits_of
from dpkfc.errors import UsageError
from dpkfc.experiment.runs.checkpoint import WEIGHTS
from dpkfc.experiment.runs.folder import FINISHED, RunFolder
from dpkfc.files import expanded
from dpkfc.models.adapters import load_weights
from dpkfc.releases.synthesis.generator import RowGenerator, as_csv, synthetic_set
from dpkfc.shipping.folder import FILE, Manifest, Parts, intact_schema, read_statement
from dpkfc.shipping.inputs import NewRows, Reader
from dpkfc.shipping.language import in_full_precision
from dpkfc.shipping.timm_keys import timm_classifier
from dpkfc.training.objectives import OBJECTIVES

_BATCH, _BATCH_VALUES = 256, 2**22
_ZEROS = re.compile(r"^0\d|[.,]\d+0$")  # that a code would lose as a number


class Model:
    """A trained model, as `dpkfc.load` returns it.

    Its methods take a data frame, a list of texts, an array, or the path of a file or a folder of
    images. Columns are matched by name, and further columns are ignored.

    Attributes:
        classes: the names of the classes, in the order of `predict_proba`; None for a regression.
        statement: the privacy statement, in Markdown.
        module: the torch model.
    """

    def __init__(self, parts: Parts) -> None:
        parts.require_intact()
        self.schema, self.statement = (schema := parts.schema), parts.statement
        self.classes = (
            list(schema.class_names or map(str, range(schema.classes)))
            if not schema.target_range
            else None
        )
        self.objective = OBJECTIVES[schema.objective](schema.classes, True, schema.target_range)
        model, data = parts.manifest.model, schema.data()
        with torch.random.fork_rng([]):
            if refitting := parts.manifest.timm:
                self.module: Any = timm_classifier(model["source"], refitting, data)
            else:
                self.module = registry.models.build(in_full_precision(model), data)
        stored = self.module.eval()[1] if refitting else self.module.eval()
        try:
            load_weights(stored, safetensors.torch.load_file(parts.weights))
        except (RuntimeError, AttributeError):
            raise UsageError(
                f"{parts.weights} does not fit the model {model['name']}, whose code must have "
                "changed."
            ) from None

    def predict(self, rows: Any) -> NDArray[Any]:
        """Predict each row's likeliest class, its number, or a 0 or 1 for each label."""
        return self.decisions(self.predictions(Reader(self.schema).read(rows)))

    def predict_proba(self, rows: Any) -> NDArray[Any]:
        """Predict the probability of each class, as an array of shape (rows, classes)."""
        if self.classes is None:
            raise UsageError("a regression has no probabilities. Use predict.")
        return self.predictions(Reader(self.schema).read(rows))

    def evaluate(self, rows: Any) -> dict[str, float]:
        """Score the model on rows that have their labels. The scores have no privacy guarantee."""
        return self.scores(Reader(self.schema, with_targets=True).read(rows))

    def sample(self, rows: int | None = None, seed: int = 0, draw: int | None = None) -> Any:
        """Draw a synthetic table from a generator as a data frame, at no cost in privacy.

        By default it has about as many rows as the real one. Sets with the same `draw` come from
        the same draw of the generator's posterior.
        """
        import pandas as pd

        source = self.schema.source
        blanks = {
            x.heading: ["", source.blank if x.blank is None else x.blank] for x in source.written
        }
        text = io.StringIO(as_csv(synthetic_set(self.generator, rows, seed, draw), ","))
        decimal = "," if self.generator.writer.reading.decimal == "comma" else "."
        codes = {x.heading: str for x in source.written if any(map(_ZEROS.search, x.categories))}
        return pd.read_csv(
            text, decimal=decimal, dtype=codes, na_values=blanks, keep_default_na=False
        )

    @property
    def generator(self) -> RowGenerator:
        """The module, if it is one that writes synthetic rows."""
        if not all(hasattr(self.module, name) for name in ("writer", "units", "values")):
            raise UsageError("this model predicts, and writes no rows. Use one of task=synthesize.")
        return cast(RowGenerator, self.module)

    def predictions(self, rows: NewRows) -> NDArray[Any]:
        """Compute the probabilities, or the numbers, of rows that are already read."""
        return self.objective.predictions(self.outputs(rows)).numpy()

    def decisions(self, predictions: NDArray[Any]) -> NDArray[Any]:
        """Turn `predictions` into what `predict` returns."""
        if self.classes is None:
            return predictions[:, 0]
        if self.schema.objective == "multilabel":
            return (predictions > 0.5).astype(int)
        return np.array(self.classes, object)[predictions.argmax(1)]

    def scores(self, rows: NewRows) -> dict[str, float]:
        """Compute the metrics of rows that are already read, with their targets."""
        assert rows.targets is not None
        return self.objective.metrics(*self.objective.keep(self.outputs(rows), rows.targets))

    @torch.no_grad()
    def outputs(self, rows: NewRows) -> Tensor:
        """Compute the logits of rows that are already read."""
        if self.schema.objective == "density":
            raise UsageError("this model writes rows, and predicts nothing. Use task=sample.")
        data, device = self.schema.data(torch.from_numpy(rows.stored)), device_of(self.module)
        limit = min(_BATCH, max(1, _BATCH_VALUES // math.prod(self.schema.stored_shape)))
        batches = fetched(data.fetcher(data.train, device), torch.arange(len(rows.stored)), limit)
        outputs = [logits_of(forward(self.module, inputs)).cpu() for inputs, _ in batches]
        return torch.cat(outputs or [torch.zeros(0, self.schema.classes)])


def load(folder: str | os.PathLike[str]) -> Model:
    """Load an exported model, or a finished run's. Nothing in the folder is run or unpickled.

    If a plugin registered the model, import that module first.

    Example:
        >>> import dpkfc
        >>> model = dpkfc.load("shipped")  # doctest: +SKIP
        >>> model.predict_proba({"age": [64], "ward": ["east"]})  # doctest: +SKIP
    """
    return Model(parts_of(expanded(os.fspath(folder))))


def parts_of(folder: Path) -> Parts:
    """Read an exported folder or a finished run's."""
    if (folder / FILE).exists():
        return Parts.of_export(folder)
    result = finished_result(folder)
    if not (folder / schemas.FILE).exists():
        raise UsageError(
            f"{folder} is from an earlier dpkfc, and does not describe its inputs. Run task=export "
            "on it, on a machine that has its data."
        )
    return parts_of_run(folder, result, intact_schema(folder, result.get("schema_sha256")))


def parts_of_run(folder: Path, result: dict[str, Any], schema: Schema) -> Parts:
    """Gather the model of a finished run."""
    guarantee = {key: result[key] for key in ("epsilon", "delta", "secure_noise")}
    model = RunFolder(folder).config()["model"]
    if revision := result.get("base_revision"):  # adapters fit no other
        model["revision"] = revision
    manifest = Manifest(model=model, weights_sha256=result["weights_sha256"], **guarantee)
    return Parts(manifest, schema, folder / WEIGHTS, read_statement(folder))


def finished_result(folder: Path) -> dict[str, Any]:
    """Read the result of a run, which must be finished."""
    if (result := RunFolder(folder).result()) and result["status"] in FINISHED:
        return result
    if (folder / FILE).exists():
        raise UsageError(f"{folder} is exported already. Copy the folder, or name the run's own.")
    runs = [str(path.parent) for path in sorted(folder.glob("*/result.json"))]
    hint = f" It holds these runs: {listing(runs)}." * bool(runs)
    raise UsageError(f"{folder} is neither an exported model nor a finished run.{hint}")
