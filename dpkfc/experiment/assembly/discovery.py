"""The stage that counts a run's units, and finds the roles and labels that are not stated.

Both are drawn in memory, and show nowhere until `keep` has charged them. A run then goes by what
its folder holds, and never draws them a second time.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dpkfc.data import Data
from dpkfc.data.spelling import listing
from dpkfc.data.tables import roles
from dpkfc.data.tables.roles import Roles
from dpkfc.data.types import Cost
from dpkfc.data.weighing import without_weighing
from dpkfc.errors import UsageError
from dpkfc.experiment.assembly.charging import reserve
from dpkfc.experiment.assembly.finding import Run
from dpkfc.experiment.assembly.parent import streams_of, user_of
from dpkfc.experiment.assembly.plan import count_of
from dpkfc.experiment.assembly.reading import Inputs
from dpkfc.experiment.assembly.refusals import require_releasable
from dpkfc.experiment.assembly.sites import units_of_sites
from dpkfc.experiment.runs import findings
from dpkfc.experiment.runs.findings import Findings
from dpkfc.files import write_text
from dpkfc.privacy.accounting import Releases
from dpkfc.privacy.counting import USUAL_DELTA, noisy_counts
from dpkfc.privacy.guarantee import NoisySum
from dpkfc.privacy.ledger.account import Total
from dpkfc.privacy.noise import GaussianNoise
from dpkfc.privacy.sampling import PoissonSampler
from dpkfc.privacy.streams import Streams
from dpkfc.terminal import print_table, say

_MARGIN = 1.3  # on a threshold, at which the noise seldom hides what passes it


def find_out(run: Run) -> Findings:
    """Draw a run's count and its roles, unless it has them."""
    _likely_roles(run)
    if run.inputs.counts is None:
        run = with_count(run)
    if run.roles is None and run.inputs.discovery:
        streams = Streams.create(None) if run.config.release else streams_of(run.config)
        rounds = _rounds(run)
        noises = [
            GaussianNoise(part.noise_multiplier, streams.branch(f"discovery/{number}"))
            for number, part in enumerate(rounds)
        ]
        run = replace(run, roles=_discovered(run, noises, rounds[0].failure))
    return run.findings


def rehearsed(run: Run, shows: bool) -> Inputs:
    """Encode a run's data by the roles that it is likely to find. They may not be shared."""
    likely, discovery = _likely_roles(run), run.inputs.source.discovery
    if shows and discovery and discovery.columns and run.roles is None:
        _show(
            Roles(**without_weighing(likely)), discovery.columns, "likely to be found (not private)"
        )
    return run.inputs.with_roles(likely)


def with_count(run: Run) -> Run:
    """Draw a run's noisy count, if it needs one."""
    config, inputs = run.config, run.inputs
    if not (counted := count_of(config, inputs, inputs.data.train.units)):
        return run
    exact = units_of_sites(config, inputs.data.train)
    counts = noisy_counts(exact, counted.release, Streams.create(None))
    return replace(run, inputs=replace(inputs, counts=counts))


def as_trained(run: Run) -> Data:
    """Encode a stored run's data as it was, by the roles that it discovered if there were any."""
    run = run.knowing(Findings.load(run.folder))
    if replace(run.inputs, weighs=False).discovery and run.roles is None:
        raise run.folder.lost(findings.FILE)
    return run.inputs.with_roles(run.roles).data


def keep(run: Run, whole: bool) -> Total | None:
    """Charge the `whole` of a release, or else its findings. Then store and show those."""
    config, folder, own = run.config, run.folder, run.findings
    stored = Findings.load(folder)
    if stored.counts not in (None, own.counts) or stored.roles not in (None, own.roles):
        raise UsageError(f"another process has just begun {folder.path}. Repeat the command.")
    folder.create()
    if config.release and not stored.pays:  # before its journal is written in today's form
        own.save(folder)
    total = reserve(run, whole) if config.release else None
    if (own.counts, own.roles) != (stored.counts, stored.roles):
        own.save(folder)
    if (journal := folder.charged()) and not journal.steps:
        folder.charge(0, journal.reservation, discovered=True)
    if own.roles and not stored.roles and run.inputs.source.discovery:
        _announce(run)
    return total


def _likely_roles(run: Run) -> dict[str, Any] | None:
    """Refuse what is known to fail, and find the roles that stand well above the thresholds.

    This reads the exact counts alone, so that repeating a refused command tries no new noise.
    """
    _require_kept(run)
    if run.inputs.counts is None and run.roles is None:
        require_releasable(run)
    if not (discovery := run.inputs.discovery) or run.roles is not None:
        return run.roles
    rounds = _rounds(exact := replace(run, inputs=replace(run.inputs, counts=None)))
    noises = [_Absent(_MARGIN * part.noise_multiplier, Streams.create(0)) for part in rounds]
    likely = _discovered(exact, noises, rounds[0].failure)
    if reason := discovery.shortfall(likely, run.inputs.data.train.one_row_each()):
        raise UsageError(f"{reason}. Nothing is spent.")
    return likely


def _require_kept(run: Run) -> None:
    """Raise if a run has shown findings that its folder no longer holds."""
    folder, inputs = run.folder, run.inputs
    lacks_count = inputs.counts is None and count_of(run.config, inputs, 1)
    if run.config.rerun or not (lacks_count or (run.roles is None and inputs.discovery)):
        return
    is_written = any((folder.path / name).exists() for name in (roles.FILE, "privacy.md"))
    if is_written or ((journal := folder.charged()) and journal.discovered):
        raise folder.lost(findings.FILE)


class _Absent(GaussianNoise):
    """Sets the thresholds of a noise, and adds none."""

    def add_to(self, sums: Sequence[Any], step: int) -> None:
        pass


def _rounds(run: Run) -> tuple[Releases, ...]:
    assert run.inputs.discovery
    exact = Releases(0.0, 1.0, 1, failure=USUAL_DELTA)
    return run.plan.discovery if run.plan else (exact,) * len(run.inputs.discovery.demand.rounds)


def _discovered(run: Run, noises: Sequence[GaussianNoise], failure: float) -> dict[str, Any]:
    discovery, rows = run.inputs.discovery, run.inputs.data.train.one_row_each()
    assert discovery
    sums = [NoisySum(1, PoissonSampler(len(rows), 1.0, x.streams), x) for x in noises]
    return discovery.run(rows, sum(run.inputs.counts or [len(rows)]), sums, failure)


def _announce(run: Run) -> None:
    config, folder, source = run.config, run.folder, run.inputs.source
    assert source.discovery
    found = Roles(**without_weighing(run.roles), unprotected=not config.release)
    if config.release and run.plan:
        user = user_of(config, run.inputs)
        own = Cost(run_id=folder.path.name, releases=[*run.plan.prelude], user=user)
        found = found.model_copy(update={"cost": [*source.cost, own]})
    write_text(folder.path / roles.FILE, found.as_yaml())
    if columns := source.discovery.columns:
        _show(found, columns, "discovered")
    use = "edit and reuse these roles" if config.release else "reuse them, without a guarantee"
    say(f"to {use}: dataset.roles={folder.path / roles.FILE}\n")


def _show(found: Roles, columns: Sequence[str], heading: str) -> None:
    print_table(("column", heading, ""), ([name, *_role(found, name)] for name in columns))


def _role(found: Roles, name: str) -> tuple[str, str]:
    if name in found.ranges:
        blanks = "".join(f", and {x:g} for missing" for x in found.blanks.get(name, ()))
        return "number", "{:g} to {:g}".format(*found.ranges[name]) + blanks
    if name in found.dates:
        return "date", " to ".join(found.dates[name])
    if name in found.categories:
        return "category", listing(found.categories[name], 6)
    if name in found.ignore:
        return "dropped", "it has no common values, or just one, or looks like ids"
    return "label", listing(found.classes or ["nothing stood out"], 20)
