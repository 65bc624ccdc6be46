"""The stage that charges a release to its data's account, before it has any result."""

import shutil
from collections.abc import Iterable

from dpkfc.errors import UsageError
from dpkfc.experiment.assembly import parent
from dpkfc.experiment.assembly.accounts import ledger_of, subject_of
from dpkfc.experiment.assembly.finding import Run
from dpkfc.experiment.runs.folder import JOURNAL
from dpkfc.privacy.ledger.account import Entry, Total
from dpkfc.privacy.ledger.named import entry_of
from dpkfc.privacy.ledger.store import Claim, Ledger


def claim_of(run: Run, reservation: str | None, whole: bool = True) -> Claim:
    """List the entries of a run and of its parents. Without a `reservation`, it gets a new one."""
    config, inputs, plan, folder = run.config, run.inputs, run.plan, run.folder.path
    assert plan
    user, terms = parent.user_of(config, inputs), (plan.delta, plan.accountant)
    earlier = [
        Entry.of(use.run_id, use.releases or (), *terms, zero_out=use.zero_out, user=user)
        for use in parent.on_same_data(config, inputs)
    ]
    own = entry_of(plan, folder.name, reservation, whole=whole)
    own.folder, own.user = str(folder), user
    return Claim(subject_of(config, inputs.source), [*earlier, own])


def preview(runs: Iterable[Run]) -> list[str]:
    """Say what these runs would bring each account to. Raises if they would overdraw one."""
    claims: dict[Ledger, list[Claim]] = {}
    for run in (run for run in runs if run.config.release):
        reservation = None if run.config.rerun else run.folder.reservation()
        claims.setdefault(ledger_of(run.config), []).append(claim_of(run, reservation))
    return [
        f"epsilon_total of account {total.account} would then be {total}"
        for ledger, own in claims.items()
        for total in ledger.preview(own)
    ]


def reserve(run: Run, whole: bool = True) -> Total:
    """Charge the `whole` of a run, or else its count and discovery, unless it is already.

    The folder learns of the entry first, so that no kill can make a resume pay again.
    """
    folder, count = run.folder, run.folder.charged()
    claim = claim_of(run, count.reservation if count else None, whole)
    if not (count and count.reservation):
        folder.charge(count.steps if count else 0, claim.entries[-1].reservation)
    try:
        return ledger_of(run.config).reserve(claim)
    except UsageError:  # another run has taken what was left
        if [path.name for path in folder.path.iterdir()] == [JOURNAL]:
            shutil.rmtree(folder.path)
        raise
