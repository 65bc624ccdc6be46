"""A config's run, as the target of an audit."""

import io
import tempfile
import warnings
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import safetensors.torch
import torch
from torch import Tensor, nn

from dpkfc import registry
from dpkfc.audit.target import Target
from dpkfc.data import Split
from dpkfc.data.edits import Edit
from dpkfc.data.schema import Schema
from dpkfc.data.source import Source
from dpkfc.data.storage import locate
from dpkfc.data.tables.columns import Range
from dpkfc.data.tables.encoding import table_of
from dpkfc.data.tables.ids import Ids
from dpkfc.data.tables.roles import FILE as ROLES
from dpkfc.data.tables.rows import TableFile
from dpkfc.engine.batches import Fetch, LossFn, fetched, forward, logits_of, to_device
from dpkfc.engine.independence import evaluating
from dpkfc.errors import RunsFailedError, UsageError
from dpkfc.evaluation.answers import answer_scores, answers_of
from dpkfc.experiment.assembly.assemble import Assembly, assemble, build_model
from dpkfc.experiment.assembly.devices import CPU
from dpkfc.experiment.assembly.discovery import as_trained
from dpkfc.experiment.assembly.finding import find
from dpkfc.experiment.assembly.methods import build_source
from dpkfc.experiment.assembly.objective import build_loss, evaluator_of, objective_of
from dpkfc.experiment.assembly.plan import delta_of
from dpkfc.experiment.assembly.reading import read
from dpkfc.experiment.assembly.training import build_training
from dpkfc.experiment.config.schema import Config, Method
from dpkfc.experiment.runs.audit_record import FOLDER
from dpkfc.experiment.runs.checkpoint import WEIGHTS, load_checkpoint
from dpkfc.experiment.runs.tracker import mode_of
from dpkfc.models.adapters import restore, stored_weights
from dpkfc.options import Component
from dpkfc.precondition.probes import ProbeSource
from dpkfc.privacy.streams import Streams
from dpkfc.tasks.export import export
from dpkfc.tasks.rounds import PlannedRun, run_round, runs_here
from dpkfc.tasks.synthesize import sample
from dpkfc.tasks.train import set_aside
from dpkfc.training.steps import Training


class StillRunningError(Exception):
    """The launcher did not wait for its jobs."""


class AuditedRun(Target):
    """The `Target` that a config describes."""

    def __init__(self, config: Config, device: torch.device) -> None:
        self._config, self.device, self.data = config, device, (inputs := read(config)).data
        self.seed, self.release = config.seed, config.release
        self.delta = delta_of(config, self.data.train.units)
        self.batch_size = None if config.batch_size == "auto" else config.batch_size
        self.home = config.sweep_folder / FOLDER / "models"
        if config.audit.name == "mechanism":  # its weights have to stand still
            config = config.model_copy(update={"averaging": 0.0})
        if config.audit.name == "file":  # it trains ordinary runs, and reads only their folders
            return
        self._assembly, self.objective = assemble(config, inputs, device), objective_of(self.data)
        if not self._assembly.release.moves_weights:
            raise UsageError(f"model={config.model.name} is audited from its file. Use audit=file.")
        self.training = self._assembly.training
        self.loss = build_loss(self._assembly.config, self.data)

    def fit(self, training: Training, fetch: Fetch) -> None:
        self._assembly.fit(training, fetch)

    def anew(self, loss_fn: LossFn, streams: Streams, edit: Edit | None = None) -> Training:
        config, model = self._assembly.config, self.training.model
        with tempfile.TemporaryDirectory() as folder:
            if edit:  # the config names it, for a user's parts that load the data themselves
                config = config.model_copy(update={"edit_path": str(edit.save(Path(folder)))})
            inputs = read(config) if edit else self._assembly.inputs
            return build_training(config, inputs, model, self._assembly.features, loss_fn, streams)

    def probes(self, kind: str) -> ProbeSource:
        return build_source(self._config, kind, self.data, self._assembly.features)

    def prepare(self) -> Fetch:
        data = self._assembly.prepare()
        return data.fetcher(data.train, self.device)

    def table(self, user: str | None) -> tuple[list[dict[str, object]], list[int]]:
        if self._config.dataset.name != "csv":
            raise UsageError("audit=file removes a row from a table. Use it with dataset=csv.")
        options = dict(registry.datasets.options(self._config.dataset))
        header = options["columns"] and tuple(map(str, options["columns"]))
        path = locate(options["path"], folder=None)
        source = Source(header=header, decimal=options["decimal"])
        rows: list[dict[str, object]] = []
        user, ids = user or options["user"], None
        file = TableFile(
            path,
            source,
            [user] if user else (),
            options["encoding"],
            options["quotes"],
            sheet=options["sheet"],
        )
        for chunk in file.chunks():
            if user:
                (ids := ids or Ids(chunk.name_of(user), file.problems)).add(chunk)
            columns = {name: x.texts.take(x.codes) for name, x in chunk.columns.items()}
            rows += pa.table(columns).to_pylist()
        if file.uneven:  # which keys a record has is part of it
            rows = [{k: x for k, x in row.items() if x or k not in file.uneven} for row in rows]
        return rows, ids.keys().tolist() if ids else [*range(len(rows))]

    def model(self, role: str, edit: Edit | None, path: Path | None = None) -> PlannedRun:
        return PlannedRun.of(self._config_of(role, edit, path))

    def twin(self, role: str, edit: Edit | None) -> PlannedRun:
        plain = Method(name="nonprivate", private=False)
        return PlannedRun.of(self._config_of(role, edit, None).model_copy(update={"method": plain}))

    def module(self, model: PlannedRun | None) -> nn.Module:
        return (self._finished(model) if model else self._assembly).model

    def _config_of(self, role: str, edit: Edit | None, path: Path | None) -> Config:
        config = self._config
        changes = {
            "task": Component(name="train"),
            # A role keeps its seed, so that a larger audit finds a smaller one's models.
            "seed": Streams.create(config.seed).seed(f"audit/model/{role}") % 2**40,
            "edit_path": str(edit.save(self.home / "_edits")) if edit else None,
            "output_root": str(self.home.parent),
            "dataset": config.dataset.model_copy(
                update={"path": str(path), "sheet": None} if path else {}
            ),
            "name": self.home.name,
            "eval_epochs": 1e9,
            "rerun": False,
            "wandb": config.wandb.model_copy(update={"mode": "disabled"}),
        }
        return config.model_copy(update=changes)

    def releases(
        self, runs: Sequence[tuple[str, Path]], roles_epsilon: float | None
    ) -> list[PlannedRun]:
        config = self._config
        has_noise = config.method.private and config.noise_multiplier != 0
        changes = {
            "release": has_noise and not config.method.is_oracle,
            "ledger_root": str(self.home / "_ledger"),
            "wandb": config.wandb.model_copy(
                update={"mode": "disabled" if mode_of(config.wandb) == "disabled" else "offline"}
            ),
        }

        def planned(role: str, path: Path, roles: Path | None = None, **others: Any) -> PlannedRun:
            own = self._config_of(role, None, path)
            apart = {"budget": None, "ledger": None} | ({"roles": str(roles)} if roles else {})
            dataset = own.dataset.model_copy(update=apart)
            return PlannedRun.of(own.model_copy(update=changes | others | {"dataset": dataset}))

        if roles_epsilon is None:
            return [planned(role, path) for role, path in runs]
        budget: dict[str, Any] = {"epsilon": roles_epsilon, "noise_multiplier": None}
        self.train(finders := [planned(f"{role}/roles", path, **budget) for role, path in runs])
        return [planned(*run, x.folder.path / ROLES) for run, x in zip(runs, finders, strict=True)]

    def shared(self, model: PlannedRun) -> dict[str, bytes]:
        folder, config = model.folder.path, model.config
        with tempfile.TemporaryDirectory() as name, redirect_stdout(io.StringIO()):
            home = Path(name)
            with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
                export(config, model=folder, output=home / "export", allow_seeded=True)
                if Schema.load(folder).objective == "density":
                    sample(config, model=home / "export", output=home / "sets")
            paths = (path for path in home.rglob("*") if path.is_file())
            files = {path.relative_to(home).as_posix(): path.read_bytes() for path in paths}
        weights = files[f"export/{WEIGHTS}"]
        files[f"export/{WEIGHTS}"] = weights[: 8 + int.from_bytes(weights[:8], "little")]
        sent = (
            x for pattern in ("*.wandb", "files/*") for x in folder.glob(f"wandb/*run-2*/{pattern}")
        )
        return files | {"W&B": b"\n".join(x.read_bytes() for x in sorted(sent) if x.is_file())}

    def train(self, models: Sequence[PlannedRun]) -> None:
        if self._config.rerun:
            for model in models:
                with model.folder.locked():
                    set_aside(model.config, model.folder)
        here = runs_here(self._config)
        for done, group in enumerate([[m] for m in models] if here else [models], 1):
            if not run_round(group, here):
                raise StillRunningError
            if here:
                print(f"model {done} of {len(models)}", flush=True)
        if failed := [model for model in models if model.error]:
            lines = "".join(f"\n  {e}" for e in dict.fromkeys(model.error for model in failed))
            raise RunsFailedError(
                f"{len(failed)} of the audit's {len(models)} models did not finish:{lines}\n"
                "The same command, without rerun=true, retries them."
            )

    def _finished(self, model: PlannedRun) -> Assembly:
        if (state := load_checkpoint(model.folder.path)) is None:
            raise UsageError(f"{model.folder.path} has no checkpoint. Delete it to train it again.")
        assembly = assemble(model.config, read(model.config), self.device)
        restore(assembly.training.model, state["model"])
        return assembly

    def answers(self, model: PlannedRun | None, questions: Split) -> dict[str, Tensor]:
        trained = self.module(model)
        fetch, rows = self.data.fetcher(questions, self.device), torch.arange(len(questions))
        score, asked = evaluator_of(self._config, self.data), self.data.questions
        assert asked is not None
        given = answers_of(trained, fetch, rows, asked.tokenizer, score)
        loss = score.outputs(trained, fetch, rows)[1].double()
        return answer_scores(given, asked.answers(questions)) | {"loss": loss}

    def losses(self, model: PlannedRun, examples: Split) -> Tensor:
        assembly, losses = self._finished(model), []
        trained = assembly.training.model
        data = replace(assembly.data, train=examples, test=examples, validation=None)
        data = assembly.features.of(data) if assembly.features else data
        fetch, rows = data.fetcher(data.train, self.device), torch.arange(len(examples))
        with torch.no_grad(), evaluating(trained):
            for inputs, targets in fetched(fetch, rows, self._config.physical_batch_size):
                logits = logits_of(forward(trained, inputs)).cpu().double()
                losses.append(self.objective.loss(logits, to_device(targets, CPU)))
        return torch.cat(losses)

    def movement(self, model: PlannedRun) -> dict[str, Tensor]:
        saved = safetensors.torch.load_file(model.folder.path / WEIGHTS)
        data = as_trained(find(model.config))
        initial = stored_weights(build_model(model.config, data, CPU, False))
        moves = {name: saved[name].double() - x.detach().double() for name, x in initial.items()}
        facts = [f"class {name}" for name in data.class_names or ()]
        if data.discovery and (table := table_of(data.encoder)):  # features differ from run to run
            if moves[first := next(iter(moves))].shape[1:] == (table.width,):
                moves |= dict(zip(table.names(), moves.pop(first).T, strict=True))
            facts += [f"{name} {x}" for name, x in table.columns.items() if isinstance(x, Range)]
            facts += [f"has {name}" for name in table.names()]
        found = {fact: torch.ones(1) for fact in facts}
        return found | {f"{name} {[*x.shape]}": x for name, x in moves.items()}
