"""The folder of an exported model, which holds only what may leave."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from dpkfc.data import schema as schemas
from dpkfc.data.schema import Schema
from dpkfc.data.texts.tokens import Tokenized
from dpkfc.errors import UsageError
from dpkfc.files import read_versioned
from dpkfc.shipping.language import HERE
from dpkfc.shipping.timm_keys import Refitting

VERSION = 2
FILE, STATEMENT, CARD = "model.json", "privacy.md", "README.md"
PRETRAINED = "pretrained"  # a folder with a backbone's architecture and its tokenizer


class Manifest(BaseModel):
    """`model.json`: the builder of the model, and the figures of its guarantee."""

    model: dict[str, Any]
    weights: Literal["model.safetensors", "adapter_model.safetensors"] = "model.safetensors"
    timm: Refitting | None = None  # if the weights have timm's keys, and not the builder's
    weights_sha256: str
    onnx_sha256: str | None = None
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
        schema = tokenizing_with(schema, str(folder / (HERE if is_here else PRETRAINED)))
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


def tokenizing_with(schema: Schema, source: str) -> Schema:
    """Point a schema's tokenizer, if it has one, to another place."""
    if not isinstance(schema.encoder, Tokenized):
        return schema
    return replace(schema, encoder=replace(schema.encoder, source=source))
