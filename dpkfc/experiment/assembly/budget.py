"""What a config's run would spend, and its claim on the data set's account."""

import secrets
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from dpkfc.data.holdout import keys_of_rows
from dpkfc.data.overlap import origin_of
from dpkfc.engine.batches import tensors_of
from dpkfc.experiment.assembly import parent
from dpkfc.experiment.assembly.data import ledger_of, load_source
from dpkfc.experiment.assembly.plan import build_plan
from dpkfc.experiment.config.schema import Config
from dpkfc.experiment.runs.folder import RunFolder
from dpkfc.privacy.accounting import Releases, compose
from dpkfc.privacy.ledger.account import Entry
from dpkfc.privacy.ledger.store import Claim, Ledger, Subject
from dpkfc.privacy.plan import PrivacyPlan


def subject_of(config: Config) -> Subject:
    """The config's data set, with the marks that find its account."""
    dataset, marks = config.dataset, np.zeros(0, np.uint64)
    if not dataset.is_benchmark:
        data = load_source(config)
        marks = (
            data.marks if data.marks is not None else keys_of_rows(tensors_of(data.train.inputs))
        )
    return Subject(*origin_of(dataset), np.unique(marks), dataset.ledger, dataset.budget)


def claim_of(config: Config, plan: PrivacyPlan, folder: Path, reservation: str | None) -> Claim:
    """The entries of a run and of its parents. A run without a `reservation` gets a new one."""
    user = parent.user_of(config)

    def entry(run_id: str, releases: Sequence[Releases], zero_out: bool, own: bool) -> Entry:
        return Entry(
            reservation=(own and reservation) or secrets.token_hex(16),
            run_id=run_id,
            folder=str(folder) * own,
            date=f"{datetime.now(UTC):%Y-%m-%d %H:%M}",
            epsilon=compose(tuple(releases), plan.delta, plan.accountant).epsilon,
            delta=plan.delta,
            releases=tuple(releases),
            zero_out=zero_out,
            user=user,
            replaces=own and plan.mechanism.replaces,
        )

    earlier = [
        entry(use.run_id, use.releases or (), use.zero_out, False)
        for use in parent.on_same_data(config)
    ]
    own = entry(folder.name, plan.own_releases, plan.mechanism.zero_out, True)
    return Claim(subject_of(config), [*earlier, own])


def preview(runs: Sequence[tuple[Config, RunFolder]]) -> list[str]:
    """Say what these runs would bring each account to. Raises if they would overdraw one."""
    claims: dict[Ledger, list[Claim]] = {}
    for config, folder in runs:
        if config.release:
            reservation = None if config.rerun else folder.reservation()
            claim = claim_of(config, build_plan(config), folder.path, reservation)
            claims.setdefault(ledger_of(config), []).append(claim)
    return [
        f"epsilon_total of account {total.account} would then be {total}"
        for ledger, own in claims.items()
        for total in ledger.preview(own)
    ]
