"""Decide which runs count, and flag whatever is missing."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dpkfc.errors import UsageError
from dpkfc.experiment.report.audits import Audit
from dpkfc.experiment.report.cells import Panel, panels, repeats
from dpkfc.experiment.report.differences import Pairing, pairings
from dpkfc.experiment.report.runs import Run
from dpkfc.experiment.report.view import View
from dpkfc.experiment.runs.leading import NO_BETTER, require_recorded, scores_of
from dpkfc.options import suggestion
from dpkfc.privacy.ledger.account import Total

_USUAL = View()
CAVEAT = (
    "Test and validation metrics are computed without noise, and are not protected. Each epsilon "
    "is that of one run: a sweep's runs on the same data add up in privacy cost, and picking the "
    "best of them is not covered."
)


@dataclass(frozen=True)
class Flag:
    """Something that a reader of the report should know of a run or a cell."""

    kind: str
    subject: str
    reason: str


@dataclass(frozen=True)
class Comparison:
    """All that a report is made from."""

    runs: list[Run]
    counted: set[str]  # the ids of the runs that are in a cell
    panels: list[Panel]
    flags: list[Flag]
    audits: Sequence[Audit] = ()

    def pairings(self, panel: Panel) -> list[Pairing]:
        """Pair a panel's cells with their baselines."""
        return list(pairings(panel, (run.settings for run in self.runs)))

    @property
    def tally(self) -> str:
        """Count the runs by state, and give the latest total of each account that they charged."""
        text = "1 run" if len(self.runs) == 1 else f"{len(self.runs)} runs"
        if self.runs:
            states = Counter(run.state for run in self.runs).most_common()
            text += ": " + ", ".join(f"{n} {state}" for state, n in states)
        found = [Total(**run.result["ledger"]) for run in self.runs if run.result.get("ledger")]
        latest = {total.account: total for total in sorted(found, key=lambda total: total.runs)}
        return text + "".join(f". epsilon_total when the last began: {x}" for x in latest.values())


def compare(runs: list[Run], audits: Sequence[Audit] = (), view: View = _USUAL) -> Comparison:
    """Group the runs that count, to be compared by the view's metric wherever they have it."""
    flags = [
        Flag(run.state, run.run_id, run.reason or "it has not finished yet")
        for run in runs
        if run.state != "finished"
    ]
    counted = []
    for newest, *older in repeats(run for run in runs if run.state == "finished"):
        counted.append(newest)
        reason = f"not counted, as {newest.run_id} has the same settings and seed and is newer"
        flags += [Flag("repeat", run.run_id, reason) for run in older]
        if lost := newest.result["steps_lost"]:
            reason = f"it counts, but lost {lost} steps to interruptions"
            flags.append(Flag("lost steps", newest.run_id, reason))
        if newest.curve_problem:
            reason = f"{newest.curve_problem}; its final result still counts"
            flags.append(Flag("no curve", newest.run_id, reason))
    if found := panels(counted, view):
        _check(view, found, runs)
    flags = [flag for panel in found for flag in _constants(panel)] + flags
    flags += [flag for panel in found for flag in _uneven_seeds(panel)]
    for audit in audits:
        if audit.record is None:
            flags.append(Flag("damaged", audit.name, audit.problem))
        elif audit.record.refuted:
            flags.append(Flag("refuted", audit.name, "; ".join(audit.record.reasons)))
    return Comparison(runs, {run.run_id for run in counted}, found, flags, audits)


def _check(view: View, found: list[Panel], runs: list[Run]) -> None:
    if view.metric:
        require_recorded(view.metric, (scores_of(x.result) for panel in found for x in panel.runs))
    methods = sorted({str(run.settings["method"]) for run in runs if "method" in run.settings})
    labels = {cell.key: cell.label for panel in found for cell in panel.cells}
    named = {
        "baseline": [*filter(None, [view.stated_baseline])],
        "names": view.names,
        "order": view.order,
    }
    for option, keys_named in named.items():
        known = sorted({*methods, *labels}) if option != "baseline" else methods
        if absent := [key for key in keys_named if key not in known]:
            raise UsageError(
                f"task.{option} has {absent[0]}, which no run used.{suggestion(absent[0], known)} "
                f"They used {', '.join(known)}."
            )
    if len({*labels.values()}) < len(labels):
        raise UsageError("task.names gives two methods one name. Give each its own.")


def verdict(panel: Panel) -> str:
    """Word what a mark means, since a marked cell's AUC can be above a constant's."""
    either = " in AUC, or in both log loss and accuracy"
    return NO_BETTER + either * (panel.metric == "auc")


def advice(panel: Panel) -> str:
    """Say how many of a panel's cells are no better than a constant, and what to do, if any is."""
    count, total = sum(map(panel.is_marked, panel.cells)), len(panel.cells)
    if not count:
        return ""
    some = f"{count} of its {total} cells {'is' if count == 1 else 'are'}"
    subject = some if count < total else "every cell is" if total > 1 else "its one cell is"
    return (
        f"{subject} {verdict(panel)}, which further seeds will not "
        "mend. Try a smaller or pretrained model, more rows or a higher epsilon, and auto for any "
        "lr or clip that you set"
    )


def _constants(panel: Panel) -> Iterator[Flag]:
    if reason := advice(panel):
        yield Flag("constant", panel.title, reason)
    for cell in (cell for cell in panel.cells if not panel.is_marked(cell)):
        for run in cell.runs.values():
            if panel.beats_constant([run]) is False:
                reason = f"it is {NO_BETTER}, and counts in the mean of its cell"
                yield Flag("constant", run.run_id, reason)


def _uneven_seeds(panel: Panel) -> Iterator[Flag]:
    seeds = {seed for cell in panel.cells for seed in cell.runs}
    for cell in panel.cells:
        if lacking := sorted(seeds - cell.runs.keys()):
            listed = ", ".join(map(str, lacking[:20]))
            more = f" and {len(lacking) - 20} more" if len(lacking) > 20 else ""
            yield Flag(
                "uneven seeds",
                f"{panel.title}: {cell.label}, epsilon {cell.budget}",
                f"it lacks seed{'s' * (len(lacking) > 1)} {listed}{more}, which other cells have",
            )
