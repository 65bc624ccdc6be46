"""The folder of an exported model, which holds only what may leave."""

import hashlib
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from dpkfc import registry
from dpkfc.data import schema as schemas
from dpkfc.data.schema import Schema
from dpkfc.data.texts.tokens import Tokenized
from dpkfc.errors import UsageError
from dpkfc.experiment.runs.checkpoint import WEIGHTS
from dpkfc.files import expanded, read_versioned, write_json, write_text, writing
from dpkfc.options import Component, names_file
from dpkfc.pretrained import from_hub
from dpkfc.shipping.card import model_card
from dpkfc.shipping.language import HERE, Format, is_language_model, write_language_model

VERSION = 1
FILE, STATEMENT, CARD = "model.json", "privacy.md", "README.md"
PRETRAINED = "pretrained"  # a folder with a backbone's architecture and its tokenizer
_KEY = "task.output"


class Manifest(BaseModel):
    """`model.json`: the builder of the model, and the figures of its guarantee."""

    model: dict[str, Any]
    weights: Literal["model.safetensors", "adapter_model.safetensors"] = "model.safetensors"
    weights_sha256: str
    schema_sha256: str | None = None
    epsilon: float | None
    delta: float | None
    secure_noise: bool


@dataclass(frozen=True)
class Parts:
    """What makes up a trained model, whether it is in a run's folder or in an exported one."""

    manifest: Manifest
    schema: Schema
    weights: Path
    statement: str

    @classmethod
    def of_export(cls, folder: Path) -> "Parts":
        """Read an exported folder."""
        manifest = Manifest(**read_versioned(folder / FILE, VERSION, Manifest))
        if (source := manifest.model.get("source")) in (PRETRAINED, HERE):
            manifest.model["source"] = str(folder / source)
        schema = intact_schema(folder, manifest.schema_sha256)
        is_here = getattr(schema.encoder, "source", None) == HERE
        schema = _tokenizing_with(schema, str(folder / (HERE if is_here else PRETRAINED)))
        return cls(manifest, schema, folder / manifest.weights, read_statement(folder))

    def require_intact(self) -> None:
        """Raise unless the weights are those that the statement is about."""
        try:
            with self.weights.open("rb") as file:
                found = hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise UsageError(f"{self.weights} cannot be read: {error.strerror}.") from None
        if found != self.manifest.weights_sha256:
            raise UsageError(
                f"{self.weights} is damaged, or is not the file that was trained. Copy it "
                "again. In "
                "a run's folder, the training command writes it anew at no cost."
            )

    def export(self, folder: Path, about: Mapping[str, Any], form: Format = "auto") -> None:
        """Write the folder, whole or not at all.

        `about` has what the model card says of the run.
        """
        if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
            raise UsageError(f"{_KEY}={folder} is in use. Name a new folder, or delete that one.")
        self.require_intact()
        partial = folder.absolute().with_name(f".{folder.absolute().name}.partial")
        try:
            with writing(folder, _KEY):
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir(parents=True)
                shutil.copyfile(self.weights, partial / WEIGHTS)
                manifest = self.manifest.model_dump()
                if writes := is_language_model(self.manifest.model, self.schema):
                    manifest |= write_language_model(
                        partial, self.manifest.model, self.schema, form
                    )
                elif form != "auto":
                    raise UsageError(f"task.format={form} is for a language model. Leave it out.")
                else:
                    manifest["model"] = self._portable_model(partial / PRETRAINED)
                _tokenizing_with(self.schema, HERE if writes else PRETRAINED).save(partial, _KEY)
                manifest["schema_sha256"] = Schema.load(partial).digest()
                write_json(partial / FILE, {"format_version": VERSION} | manifest, _KEY)
                write_text(partial / STATEMENT, self.statement, _KEY)
                card = model_card(self.schema, self.weights, manifest | dict(about))
                write_text(partial / CARD, card, _KEY)
                partial.replace(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def _portable_model(self, home: Path) -> dict[str, Any]:
        """The model's options without any path. What a backbone needs besides goes into `home`."""
        model = dict(self.manifest.model)
        builder, fields = (
            registry.models[model["name"]],
            registry.models.schema(model["name"]).model_fields,
        )
        if isinstance(encoder := self.schema.encoder, Tokenized):
            encoder.tokenizer.save_pretrained(home)
        if not (builder.__module__.startswith("dpkfc.") and "source" in fields):
            return {k: x for k, x in model.items() if k == "name" or not names_file(k, fields[k])}
        source = dict(registry.models.options(Component(**model)))["source"]
        if builder.__name__ != "timm_model":
            from_hub("AutoConfig", source).save_pretrained(home)
            if not self.schema.tokens:
                from_hub("AutoImageProcessor", source).save_pretrained(home)
        elif expanded(source).is_dir():
            home.mkdir()
            shutil.copyfile(expanded(source) / "config.json", home / "config.json")
        return model | {"source": PRETRAINED if home.exists() else source, "pretrained": False}


def intact_schema(folder: Path, digest: str | None) -> Schema:
    """Read a folder's schema, and raise unless it has this hash. Earlier versions kept none."""
    schema = Schema.load(folder)
    if digest not in (None, schema.digest()):
        raise UsageError(
            f"{folder / schemas.FILE} has been edited, and the weights fit only the columns that "
            "they were trained on. Restore it."
        )
    return schema


def read_statement(folder: Path) -> str:
    """Read a folder's privacy statement."""
    try:
        return (folder / STATEMENT).read_text("utf-8")
    except (OSError, UnicodeError):
        raise UsageError(f"{folder / STATEMENT} is missing or damaged. Restore it.") from None


def _tokenizing_with(schema: Schema, source: str) -> Schema:
    if not isinstance(schema.encoder, Tokenized):
        return schema
    return replace(schema, encoder=replace(schema.encoder, source=source))
