"""Everything that a run writes or shows. With several processes, only the first has a recorder."""

import contextlib
import json
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

from omegaconf import OmegaConf
from torch import nn

from dpkfc.config.schema import Config
from dpkfc.data.text.words import BagOfWords
from dpkfc.engine.batches import device_of
from dpkfc.errors import UsageError
from dpkfc.files import write_json, write_text
from dpkfc.models.trainable import without_adapters
from dpkfc.parts.data import public_name, text_encoder
from dpkfc.parts.parent import write_lineage
from dpkfc.privacy.statement import statement
from dpkfc.runs import checkpoint
from dpkfc.runs.folder import RunFolder
from dpkfc.runs.progress import Display, describe_metrics, summary
from dpkfc.runs.record import spending
from dpkfc.runs.tracker import Tracker
from dpkfc.training.steps import Training


class Recorder:
    """Its maker must hold the folder's lock."""

    def __init__(self, config: Config, folder: RunFolder, result: Mapping[str, Any]) -> None:
        self._config, self._folder, self.result = config, folder, dict(result)
        self._tracker: Tracker | None = None
        self._display: Display | None = None

    def saved_state(self) -> tuple[Any, int]:
        """The checkpoint, if any, and the steps that the ledger has charged."""
        folder = self._folder
        state, charged = checkpoint.load_checkpoint(folder.path), folder.charged_steps()
        if self._config.release:
            has_weights, began = (folder.path / checkpoint.WEIGHTS).exists(), False
            with contextlib.suppress(UsageError):
                began = bool((folder.result() or {}).get("steps"))
            # Going on would spend the budget twice, or replace a model that cannot be made again.
            if charged is None and (state is not None or began or has_weights):
                raise _lost(folder, "ledger.json")
            if state is None and has_weights:
                raise _lost(folder, checkpoint.LATEST)
        return state, charged or 0

    def begin(self, training: Training, metrics: Sequence[Mapping[str, Any]]) -> None:
        config, folder = self._config, self._folder
        folder.create()
        probes = " and ".join(
            public_name(config) if source == "public" else f"`{source}` probes"
            for source in config.method.sources
        )
        plan = training.plan if training.has_guarantee else None
        words = None
        if isinstance(encoder := text_encoder(config), BagOfWords) and encoder.idf is not None:
            words, fitted = config.public, {"slots": encoder.slots, "idf": encoder.idf.tolist()}
            write_json(folder.path / "words.json", {"format_version": 1} | fitted)
        text = statement(
            plan,
            secure=config.release,
            probes=probes,
            words=words,
            diagnostics=config.diagnostics,
            unprotected=_unprotected(config),
        )
        write_lineage(config, folder.path, plan)
        write_text(folder.path / "privacy.md", text)
        write_text(folder.path / "config.yaml", OmegaConf.to_yaml(config.model_dump()))
        folder.write_metrics(metrics)
        self.update(training)
        verb = f"resuming at step {training.steps_taken}" if training.steps_taken else "training"
        line = f"{verb}: {folder.path.name}, {training.steps} steps on {device_of(training.model)}"
        print(line, flush=True)
        folder.log(line)
        self._tracker = Tracker(config, folder.path)
        self._display = Display(training.steps, training.steps_taken)

    def before_step(self, step: int) -> None:
        if self._config.release:  # on disk before the step has any result that could be
            self._folder.charge(step + 1)
        if self._display:
            self._display.advance(step + 1)

    def update(self, training: Training, **values: Any) -> None:
        # A release run may be killed with more charged than this file shows.
        self.result |= spending(training, all_charged=self._config.release) | values
        self._folder.write_result(self.result)

    def add_metrics(self, metrics: Sequence[Mapping[str, Any]]) -> None:
        """The last row is the new one."""
        row = metrics[-1]
        self.result |= {
            key: value for key, value in row.items() if key.startswith(("test_", "validation_"))
        }
        self._folder.write_metrics(metrics)
        self._folder.log(f"step {row['step']}  {describe_metrics(row)}")
        assert self._display
        assert self._tracker
        self._display.show(row)
        self._tracker.log(row)

    def save_texts(self, texts: Sequence[Mapping[str, str]]) -> None:
        write_text(self._folder.path / "texts.jsonl", "".join(f"{json.dumps(x)}\n" for x in texts))

    def save(self, state: Any) -> None:
        checkpoint.save_checkpoint(self._folder.path, state)

    def complete(self, model: nn.Module) -> None:
        checkpoint.save_weights(self._folder.path, without_adapters(model))
        self._folder.write_result(self.result | {"status": "complete"})
        self.result["status"] = "complete"
        checkpoint.drop_previous(self._folder.path)
        tracked = self._close()
        print(f"\n{summary(self.result)}\n{'folder':<20} {self._folder.path}")
        if tracked:
            print(f"{'W&B':<20} {tracked}")

    def abandon(self, error: BaseException) -> None:
        """An interrupted run stays "running", and resumes. One that never began leaves nothing."""
        if (
            self._folder.path.exists()
            and self.result["steps_planned"]
            and self.result["status"] != "complete"
        ):
            if isinstance(error, Exception):
                self.result["status"] = "failed"
                record_failure(self._folder, self.result, error)
            else:
                with contextlib.suppress(UsageError):
                    self._folder.log("interrupted")
        self._close()

    def _close(self) -> str | None:
        if self._display:
            self._display.close()
        return self._tracker.finish(self.result) if self._tracker else None


def _unprotected(config: Config) -> list[str]:
    lines = []
    if config.public_share or config.trains_on_public:
        lines.append(f"All of {public_name(config)}.")
    if config.shots:
        lines.append(
            "The choice of the shots, which read every label. The guarantee is for the chosen rows."
        )
    if config.parent.path:
        lines.append("Other data that the earlier runs saw; their own statements cover it.")
    return lines


def _lost(folder: RunFolder, name: str) -> UsageError:
    return UsageError(
        f"{folder.path} is a release run that has lost its {name}, so it cannot go on. Restore the "
        "file, or add rerun=true and count the old run's whole budget as spent."
    )


def record_failure(folder: RunFolder, result: Mapping[str, Any], error: Exception) -> None:
    """As far as the disk allows: a full one must not hide the error that it caused."""
    message = str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"
    with contextlib.suppress(UsageError):
        folder.create()
        folder.write_result({**result, "status": "failed", "error": message})
    with contextlib.suppress(UsageError):
        folder.log("".join(traceback.format_exception(error)))
