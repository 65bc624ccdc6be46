"""The files by which transformers and peft load a language model, with no dpkfc."""

import hashlib
from pathlib import Path
from typing import Any, Literal

import safetensors.torch

from dpkfc import registry
from dpkfc.data.schema import Schema
from dpkfc.data.texts.tokens import Tokenized
from dpkfc.errors import UsageError
from dpkfc.experiment.runs.checkpoint import WEIGHTS, save_weights
from dpkfc.files import expanded, write_json
from dpkfc.models.adapters import adapted_layers, adapter_settings, load_weights
from dpkfc.options import Component
from dpkfc.pretrained import from_hub

ADAPTER, HERE = "adapter_model.safetensors", "."
Format = Literal["auto", "adapter", "whole"]


def is_language_model(model: dict[str, Any], schema: Schema) -> bool:
    """Tell whether it is one of ours that transformers loads, and has a tokenizer."""
    is_ours = registry.models[model["name"]].__module__ == "dpkfc.models.lm"
    return is_ours and isinstance(schema.encoder, Tokenized)


def in_full_precision(model: dict[str, Any]) -> Component:
    """Name a model's builder. Adapters cannot be added to weights of 4 bits."""
    return Component(**{key: x for key, x in model.items() if key != "four_bit"})


def write_language_model(
    home: Path, model: dict[str, Any], schema: Schema, form: Format
) -> dict[str, Any]:
    """Complete a folder that has a run's weights, and return what changes in its manifest."""
    part, weights = in_full_precision(model), safetensors.torch.load_file(home / WEIGHTS)
    options, has_adapters = dict(registry.models.options(part)), bool(adapted_layers(weights))
    source, revision = options["source"], options["revision"]
    settings = from_hub("AutoConfig", source, revision=revision)
    is_published = not expanded(source).is_dir()
    assert isinstance(schema.encoder, Tokenized)
    schema.encoder.tokenizer.save_pretrained(home)
    can_share_adapter = has_adapters and is_published and options["pretrained"]
    if form == "adapter" and not can_share_adapter:
        raise UsageError(
            "an adapter needs trainable=lora, and a base model that others can fetch from the hub. "
            "Leave task.format out."
        )
    if form != "whole" and can_share_adapter:
        (home / WEIGHTS).rename(home / ADAPTER)
        base = {"base_model_name_or_path": source, "revision": revision}
        write_json(
            home / "adapter_config.json", adapter_settings(weights, settings.model_type) | base
        )
        return {"model": part.model_dump(), "weights": ADAPTER}
    if has_adapters:
        module = registry.models.build(part, schema.data())
        load_weights(module, weights)
        save_weights(home, module.state_dict())
    settings.dtype = "float32"
    settings.save_pretrained(home)
    end = schema.encoder.tokenizer.eos_token_id
    write_json(home / "generation_config.json", {"eos_token_id": end, "pad_token_id": end})
    with (home / WEIGHTS).open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return {"model": {"name": "lm", "source": HERE}, "weights_sha256": digest}
