"""Weights & Biases mirrors the run folder. Nothing that goes wrong there fails a run."""

import contextlib
import json
import os
import secrets
import shlex
import shutil
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dpkfc.experiment.runs.folder import FINISHED
from dpkfc.experiment.runs.options import Wandb
from dpkfc.files import write_json, write_text
from dpkfc.privacy.rounding import format_epsilon

# By default the client also records argv, the console, paths, git, the host, packages and SLURM_*.
_NO_EXTRAS: dict[str, Any] = {
    "console": "off",
    "disable_git": True,
    "save_code": False,
    "host": "redacted",
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
}
_SUMMARY = ("status", "epsilon_spent", "noise_multiplier", "steps", "seconds")
_AUDIT = ("audit", "epsilon_claimed", "epsilon_lower_bound", "confidence", "refuted")
# Each of these gives away the number of rows, unless it is rounded.
_FROM_SIZE = ("step", "steps", "noise_multiplier")
_ROUNDED = {"epoch": "{:.1f}".format, "lr": "{:.2g}".format, "epsilon_spent": format_epsilon}
_HELD_OUT = ("test_", "validation_")
# These name the last step that a start sent. We write the note online, and W&B writes the summary
# when it uploads a log. Offline a note would be wrong, since a kill loses the end of the log.
_NOTE, _UPLOADED = "last-step.json", "files/wandb-summary.json"


@dataclass(frozen=True)
class TrackedRun:
    """What W&B may know of a run."""

    options: Wandb
    label: str
    group: str
    job_type: str
    tags: Sequence[str | None]
    settings: Mapping[str, Any]
    withholds: bool  # held-out metrics, and the run id
    hides_size: bool


class Tracker:
    """Sends a run's settings, evaluations and summary to W&B.

    `earlier` are the rows of a run that resumes. W&B gets those that it lacks.
    """

    def __init__(
        self, about: TrackedRun, folder: Path, earlier: Sequence[Mapping[str, Any]] = ()
    ) -> None:
        self._about, self._folder = about, folder
        self._run: Any = None
        self._tried = False
        self._piece = folder  # W&B's folder for this start, once it has one
        self._next_step = 0
        logs = [*folder.glob("wandb/*run-2*/*.wandb")]  # one for each earlier start
        for mode in self._modes():
            with self._guard("start" if mode == "offline" else "connect, and will record offline"):
                self._start(mode)
                break
        if self._run is not None:
            with self._guard("resume"):
                self._catch_up(earlier, logs)

    def _catch_up(self, rows: Sequence[Mapping[str, Any]], logs: list[Path]) -> None:
        """A sync appends, so each step must be in one log.

        A kill can leave it in none, or in two.
        """
        offline = [log for log in logs if log.parent.name.startswith("offline")]
        unsent = [log for log in offline if not log.with_suffix(".wandb.synced").exists()]
        if self._run.offline:
            self._next_step = _step_after([log.parent for log in logs if log not in unsent])
        for number, row in enumerate(rows, 1):
            self.log(row, number)
        for log in unsent:
            shutil.rmtree(log.parent)

    def log(self, row: Mapping[str, Any], number: int) -> None:
        """Send the row of the run's `number`-th evaluation."""
        step = number if self._about.hides_size else row["step"]
        if self._run is not None and step >= self._next_step:
            with self._guard("log"):
                self._run.log(self._shareable(row), step=step, commit=True)
                if not self._run.offline:
                    write_json(self._piece / _NOTE, {"_step": step})

    def finish(self, result: Mapping[str, Any]) -> str | None:
        """Send the summary, and return where to find the run."""
        values = {**result, "epsilon_spent": result["epsilon"]}
        kept = {k: v for k, v in values.items() if k in _SUMMARY or k.startswith(_HELD_OUT)}
        kept |= {f"noisy_{k}": x["value"] for k, x in result.get("noisy_scores", {}).items()}
        return self._close(kept, failed=result["status"] not in FINISHED)

    def finish_audit(self, record: Mapping[str, Any], figure: Path) -> str | None:
        """Send an audit's outcome and figure, and return where to find them."""
        if self._run is not None:
            with self._guard("log"):
                self._run.log({"audit_figure": _wandb().Image(str(figure))})
        return self._close({key: record[key] for key in _AUDIT}, failed=record["refuted"])

    def _close(self, summary: Mapping[str, Any], failed: bool) -> str | None:
        run, self._run = self._run, None
        if run is None:
            return None
        with self._guard("log"):
            run.summary.update(self._shareable(summary))
        upload = f"upload with: wandb sync {shlex.quote(str(self._piece))}"
        with self._guard("finish"):
            url = None if run.offline else run.url
            run.finish(exit_code=int(failed))
            return url or f"offline; {upload}"
        return f"incomplete; {upload} --include-online"

    def _modes(self) -> list[str]:
        mode = mode_of(self._about.options)
        if mode in ("disabled", "offline"):
            return [] if mode == "disabled" else [mode]
        with self._guard("look for a key"):
            if _wandb().login(prompt=False, verify=False):
                return ["online", "offline"]
            if mode != "auto":
                warnings.warn(
                    "W&B has no key, and will record offline. Run `wandb login`.", stacklevel=2
                )
        return ["offline"]

    def _start(self, mode: str) -> None:
        wandb, about = _wandb(), self._about
        if self._tried:  # a failed start keeps the run's id in use
            wandb.teardown()
        self._tried = True
        values = {key.replace(".", "_"): value for key, value in about.settings.items()}
        tags = [*about.tags, *about.options.tags, *os.environ.get("WANDB_TAGS", "").split(",")]
        # The short timeout is meant for the network, and not for a busy machine.
        patience = {"init_timeout": 120, "finish_timeout": 120} if mode == "offline" else {}
        self._run = wandb.init(
            mode=mode,
            dir=self._folder,
            id=self._stable_id(),
            resume="allow" if mode == "online" else None,
            reinit="create_new",
            project=about.options.project,
            entity=about.options.entity,
            group=about.group,
            job_type=about.job_type,
            name=about.label if self._about.withholds else self._folder.name,
            tags=[tag[:64] for tag in dict.fromkeys(tags) if tag],
            config={"epsilon": None} | values,
            settings=wandb.Settings(
                silent=True, finish_timeout_raises=True, **_NO_EXTRAS, **patience
            ),
        )
        self._run.define_metric("epsilon_spent")
        self._piece, self._next_step = Path(self._run.dir).parent, self._run.step

    def _stable_id(self) -> str:
        """Random, because the run id is a hash of the data, and a rerun needs an id of its own."""
        path = self._folder / "wandb_id"
        if not path.exists():
            write_text(path, secrets.token_hex(8))
        return path.read_text().strip()

    def _shareable(self, values: Mapping[str, Any]) -> dict[str, Any]:
        kept = {
            key: value
            for key, value in values.items()
            if value is not None and not (self._about.withholds and key.startswith(_HELD_OUT))
        }
        if not self._about.hides_size:
            return kept
        rounded = {key: float(form(kept[key])) for key, form in _ROUNDED.items() if key in kept}
        return {key: value for key, value in kept.items() if key not in _FROM_SIZE} | rounded

    @contextlib.contextmanager
    def _guard(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            warnings.warn(
                f"W&B could not {action} ({error}). The run folder has the full record.",
                stacklevel=3,
            )


def mode_of(options: Wandb) -> str:
    """Find the mode that the config or else WANDB_MODE asks for. It may still be "auto"."""
    chosen = os.environ.get("WANDB_MODE", "").replace("dryrun", "offline")
    return (chosen or "auto") if options.mode == "auto" else options.mode


def _step_after(starts: list[Path]) -> int:
    notes = (path for start in starts for name in (_NOTE, _UPLOADED) for path in start.glob(name))
    return 1 + max((json.loads(path.read_bytes()).get("_step", -1) for path in notes), default=-1)


def _wandb() -> Any:
    if "wandb" not in sys.modules:  # a launcher's service may be on another node, or gone
        os.environ.pop("WANDB_SERVICE", None)
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    os.environ.setdefault("WANDB_SILENT", "true")
    os.environ.setdefault("WANDB_INIT_TIMEOUT", "30")  # compute nodes often have no network
    os.environ.setdefault("WANDB_FINISH_TIMEOUT", "30")  # or it waits for days for a lost server
    import wandb

    return wandb
