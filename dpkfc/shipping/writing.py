"""Write the folder of an exported model."""

import hashlib
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from dpkfc import registry
from dpkfc.data.schema import Schema
from dpkfc.data.texts.tokens import Tokenized
from dpkfc.errors import UsageError
from dpkfc.experiment.runs.checkpoint import WEIGHTS, save_weights
from dpkfc.files import expanded, write_atomically, write_json, write_text, writing
from dpkfc.options import Component, names_file
from dpkfc.pretrained import from_hub
from dpkfc.shipping import graph, language
from dpkfc.shipping.card import model_card
from dpkfc.shipping.folder import CARD, FILE, PRETRAINED, STATEMENT, VERSION, Parts, tokenizing_with
from dpkfc.shipping.model import Model
from dpkfc.shipping.timm_keys import as_timm, is_timm
from dpkfc.terminal import warn
from dpkfc.waiting import doing

Format = Literal[language.Format, "onnx"]
_KEY = "task.output"


def require_exportable(parts: Parts, folder: Path, form: Format) -> None:
    """Raise for whatever is known to fail before anything is written."""
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise UsageError(f"{_KEY}={folder} is in use. Name a new folder, or delete that one.")
    if form == "onnx":
        graph.require_expressible(parts.manifest.model["name"], parts.schema)
    elif form != "auto" and not language.is_language_model(parts.manifest.model, parts.schema):
        raise UsageError(f"task.format={form} is for a language model. Leave it out.")
    parts.require_intact()


def write_export(parts: Parts, folder: Path, about: Mapping[str, Any], form: Format) -> None:
    """Write the folder, whole or not at all. `about` has what the model card says of the run."""
    partial = folder.absolute().with_name(f".{folder.absolute().name}.partial")
    try:
        with writing(folder, _KEY):
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            manifest = _write_model(parts, partial, form)
            manifest |= _convert(partial, manifest, form)
            _write_statement_and_manifest(parts, partial, manifest)
            card = model_card(parts.schema, parts.weights, manifest | dict(about))
            write_text(partial / CARD, card, _KEY)
            partial.replace(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _write_model(parts: Parts, home: Path, form: Format) -> dict[str, Any]:
    """Write all that dpkfc needs to load the model, and return its manifest."""
    model, schema, manifest = parts.manifest.model, parts.schema, parts.manifest.model_dump()
    shutil.copyfile(parts.weights, home / WEIGHTS)
    if writes := language.is_language_model(model, schema):
        assert form != "onnx"
        manifest |= language.write_language_model(home, model, schema, form)
    else:
        manifest["model"] = _portable_model(model, schema, home / PRETRAINED)
    tokenizing_with(schema, language.HERE if writes else PRETRAINED).save(home, _KEY)
    manifest["schema_sha256"] = Schema.load(home).digest()
    _write_statement_and_manifest(parts, home, manifest)
    return manifest


def _write_statement_and_manifest(parts: Parts, home: Path, manifest: dict[str, Any]) -> None:
    """The statement names the weights that lie beside it, which may have been rewritten."""
    statement = parts.statement.replace(parts.manifest.weights_sha256, manifest["weights_sha256"])
    write_text(home / STATEMENT, statement, _KEY)
    write_json(home / FILE, {"format_version": VERSION} | manifest, _KEY)


def _convert(home: Path, manifest: dict[str, Any], form: Format) -> dict[str, Any]:
    """Write the model for timm and for onnxruntime, and return what changes in its manifest."""
    changes: dict[str, Any] = {}
    if not ((for_timm := is_timm(manifest["model"])) or form == "onnx"):
        return changes
    model = Model(parts := Parts.of_export(home))
    if form == "onnx":
        with doing("converting to ONNX"):
            write_atomically(home / graph.FILE, content := graph.onnx_of(model))
        changes["onnx_sha256"] = hashlib.sha256(content).hexdigest()
    if not for_timm:
        return changes
    if found := as_timm(model.module, parts.manifest.model["source"], parts.schema.data()):
        digest = save_weights(home, found[0].state_dict())
        return changes | {"weights_sha256": digest, "timm": found[1].model_dump()}
    warn(
        "timm's own head for this network cannot hold the trained one, so the weights keep dpkfc's "
        "keys. To run it without dpkfc, use task.format=onnx."
    )
    return changes


def _portable_model(model: dict[str, Any], schema: Schema, home: Path) -> dict[str, Any]:
    """The model's options without any path. What a backbone needs besides goes into `home`."""
    builder = registry.models[model["name"]]
    fields = registry.models.schema(model["name"]).model_fields
    if isinstance(encoder := schema.encoder, Tokenized):
        encoder.tokenizer.save_pretrained(home)
    if not (builder.__module__.startswith("dpkfc.") and "source" in fields):
        return {k: x for k, x in model.items() if k == "name" or not names_file(k, fields[k])}
    source = dict(registry.models.options(Component(**model)))["source"]
    if not is_timm(model):
        from_hub("AutoConfig", source).save_pretrained(home)
        if not schema.tokens:
            from_hub("AutoImageProcessor", source).save_pretrained(home)
    elif expanded(source).is_dir():
        home.mkdir()
        shutil.copyfile(expanded(source) / "config.json", home / "config.json")
    source = PRETRAINED if home.exists() else source.removeprefix("timm/")
    return model | {"source": source, "pretrained": False}
