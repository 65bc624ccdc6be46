"""What `PrivateTrainer` does for a causal language model: raw rows, and the fast loss."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dpkfc.data.tables.problems import Problems
from dpkfc.data.texts.chats import KEYS, RowError, Template
from dpkfc.engine.batches import IGNORED, Batch
from dpkfc.engine.one_pass import OnePassEngine
from dpkfc.errors import UsageError
from dpkfc.models.lm import longest_text
from dpkfc.training.next_token import NextTokenLoss, is_writer

_LENGTH = 1024  # tokens that are kept of a raw row, as in TRL
_PLAIN = {"input_ids", "attention_mask", "labels"}


def has_raw_rows(trainer: Any) -> bool:
    """Tell whether a language model's rows are texts or chats that no collator expects."""
    first = trainer.train_dataset[0]
    is_raw = isinstance(first, Mapping) and "input_ids" not in first and first.keys() & {*KEYS}
    collator = trainer.data_collator
    is_usual = getattr(collator, "__module__", "").startswith("transformers.")
    return bool(is_raw) and is_usual and is_writer(trainer.model)


def tokenized(trainer: Any, rows: Any) -> Any:
    """Tokenize raw rows as `dataset=text` does, or several sets of them by name."""
    if isinstance(rows, Mapping):
        return {name: tokenized(trainer, own) for name, own in rows.items()}
    if trainer.processing_class is None:
        raise UsageError("these rows are texts, so pass their tokenizer as processing_class")
    template = Template(trainer.processing_class, min(_LENGTH, longest_text(trainer.model.config)))
    found, cut, problems = [], [], Problems("the data set")
    for number in range(len(rows)):
        try:
            ids, labels = template.row(pieces := template.pieces(rows[number]))
            if template.cuts(pieces):
                cut.append(number)
            found.append({"input_ids": ids, "labels": labels})
        except RowError as error:
            problems.add(number, str(error).replace(", or raise text.length", ""))
    problems.check()
    if cut:
        warnings.warn(
            f"rows that are longer than {template.length} tokens are cut there: {len(cut):,}, such "
            f"as row {cut[0]}. To keep more, tokenize them yourself.",
            stacklevel=2,
        )
    return found


def padded(rows: Sequence[Mapping[str, list[int]]]) -> dict[str, Tensor]:
    """Pad tokenized rows on the right."""
    ids, labels = ([torch.tensor(row[key]) for row in rows] for key in ("input_ids", "labels"))
    return {
        "input_ids": pad_sequence(ids, True),
        "attention_mask": pad_sequence([*map(torch.ones_like, ids)], True),
        "labels": pad_sequence(labels, True, IGNORED),
    }


def has_usual_loss_on_texts(trainer: Any) -> bool:
    """Tell whether it trains a causal model on plain texts, by their cross-entropy."""
    owner = getattr(trainer.compute_loss, "__module__", None)
    is_usual = owner in ("transformers.trainer", "trl.trainer.sft_trainer")
    is_own = trainer.compute_loss_func or "nll" not in getattr(trainer.args, "loss_type", "nll")
    if is_own or not (is_usual and is_writer(trainer.model)):
        return False
    if getattr(getattr(trainer.model, "active_peft_config", None), "is_prompt_learning", False):
        return False
    loader = trainer._get_dataloader(trainer.train_dataset, "Training", 1)
    batch = loader.collate_fn([loader.dataset[0]] * 2)
    if not {"input_ids", "labels"} <= batch.keys():
        return False
    texts_of(batch, 2)  # which refuses packing
    return batch.keys() <= _PLAIN


def writing_engine(trainer: Any) -> OnePassEngine:
    """Make the engine for such a trainer."""
    loss, args = NextTokenLoss(trainer.args.per_device_train_batch_size), trainer.args
    return OnePassEngine(trainer.model, loss, autocast=torch.bfloat16 if args.bf16 else None)


def texts_of(batch: Mapping[str, Tensor], rows: int) -> tuple[Batch, Batch]:
    """Split a collated batch into the model's inputs and their targets, padded on the right."""
    if len(batch["input_ids"]) != rows:
        raise UsageError(
            "the collator packs several examples into one row, which would be clipped as one. Use "
            "one that pads."
        )
    ids, labels = batch["input_ids"], batch["labels"]
    if (mask := batch.get("attention_mask")) is None:
        return {"input_ids": ids}, labels
    # Padding on the left would move a text's positions by its batch mates' lengths.
    order = (mask == 0).int().argsort(dim=1, stable=True)
    ids, mask, labels = (x.gather(1, order) for x in (ids, mask, labels.where(mask != 0, IGNORED)))
    return {"input_ids": ids, "attention_mask": mask}, labels
