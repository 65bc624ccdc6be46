"""task=site."""

import contextlib
import time
from functools import partial
from pathlib import Path
from typing import Annotated

from dpkfc.data.schema import Schema
from dpkfc.engine.batches import device_of
from dpkfc.errors import UsageError
from dpkfc.experiment.assembly.assemble import Assembly, assemble
from dpkfc.experiment.assembly.charging import preview
from dpkfc.experiment.assembly.devices import choose_device
from dpkfc.experiment.assembly.discovery import find_out, keep
from dpkfc.experiment.assembly.finding import Run, find, require_resumable
from dpkfc.experiment.assembly.record import initial_result, open_record, recorder_of
from dpkfc.experiment.assembly.sites import hash_of, terms_of
from dpkfc.experiment.config.schema import Config
from dpkfc.experiment.runs.folder import require_writable
from dpkfc.experiment.runs.recorder import Recorder
from dpkfc.experiment.runs.signals import interrupted_by_signals
from dpkfc.files import private_files
from dpkfc.registry import option, tasks
from dpkfc.releases.federated.site import REFUSALS, Site
from dpkfc.releases.federated.wire import Letter
from dpkfc.tasks.train import claim, is_complete, scorer_of
from dpkfc.terminal import warn
from dpkfc.training.steps import PrivateTraining


@tasks.register("site")
def site(
    config: Config,
    *,
    key: Annotated[Path, option("this site's private key, from ssh-keygen -t ecdsa")],
    address: Annotated[str, option("the coordinator's HOST:PORT")] = "127.0.0.1:9092",
    authority: Annotated[Path | None, option("the certificate that vouches for it")] = None,
) -> None:
    """Answer a coordinator's rounds from this site's own file, within its own budget."""
    from dpkfc.releases.federated import flower

    require_writable(config.sweep_folder)
    run = find(config)
    config, data, folder = run.config, run.inputs.data, run.folder
    if is_complete(config, folder, lambda: data):
        return
    require_resumable(run)
    run.inputs.require_roles("training across sites")
    if data.labels_unprotected or not Schema.of(data).is_complete:
        raise UsageError("sites need one stated schema. State dataset.classes, and every role.")
    run = run.knowing(find_out(run))
    assembly = assemble(run.settled, run.inputs, choose_device(config), run.plan_for)
    totals = preview([run])
    if config.dry_run:
        print(f"would answer {address}", *totals, sep="\n")
        return
    with private_files(config.release), interrupted_by_signals(), contextlib.ExitStack() as held:
        if claim(config, folder, held, lambda: data):
            opening = partial(open_record, run, assembly)
            recorder = recorder_of(config, folder, initial_result(config, run.hashes), opening)
            held.enter_context(recorder)
            flower.serve(address, key, authority, _SiteRun(run, assembly, recorder).answer)


class _SiteRun:
    """A site as a run of its own. It pays for its count when asked, and then for the rounds."""

    def __init__(self, run: Run, assembly: Assembly, recorder: Recorder) -> None:
        self._run, config = run, run.config
        self._assembly, self._recorder, self._training = assembly, recorder, assembly.training
        self._terms, self._has_begun = terms_of(config, assembly.data), False
        data, self._started = assembly.prepare(), time.monotonic()
        self._fetch = data.fetcher(data.train, device_of(assembly.model))
        self._scorer = scorer_of(assembly, data)
        hooks = self._before_step, self._save, recorder.may_release_sum
        assert isinstance(self._training, PrivateTraining)
        agreed = config.sites.bits, hash_of(self._terms), assembly.form
        self._site = Site(self._training, *agreed, *hooks)
        state, charged = recorder.saved_state()
        if state is not None:
            self._site.load_state_dict(state)
        self._training.gradient.forfeit_until(charged)

    def answer(self, request: bytes) -> tuple[bytes, bool]:
        """Reply to one message, and say whether it was the last."""
        letter, training = Letter.decoded(request), self._training
        if letter.kind == "hello":
            return Letter("hello", {"terms": self._terms}).encoded(), False
        is_ours = letter.values.get("terms") == self._site.terms
        if letter.kind == "count" and is_ours:
            if self._run.inputs.counts:
                keep(self._run, whole=False)
            return Letter("count", {"units": training.schedule.dataset_size}).encoded(), False
        if letter.kind == "finish" and is_ours and self._site.load_weights(letter.numbers, 32):
            self._finish()
            return Letter("done").encoded(), True
        reply = self._site.answer(request, self._fetch)
        if reason := Letter.decoded(reply).values.get("reason"):
            warn(f"this site has refused a request, since {REFUSALS[reason]}")
        return reply, False

    def _begin(self) -> None:
        if not self._has_begun:
            self._recorder.begin(self._assembly.release, [])
            self._has_begun = True

    def _before_step(self, step: int) -> None:
        self._begin()
        self._recorder.before_step(step)

    def _save(self) -> None:
        self._recorder.save(self._site.state_dict() | {"model": self._training.model.state_dict()})
        self._recorder.update(self._training.gradient, seconds=time.monotonic() - self._started)

    def _finish(self) -> None:
        self._before_step(self._training.steps - 1)
        self._training.gradient.forfeit_until(self._training.steps)
        self._save()
        self._recorder.save_weights(self._assembly.model)
        self._recorder.add_metrics([self._scorer.row(self._assembly.release, self._recorder)])
        self._recorder.complete()
