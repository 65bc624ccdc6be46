"""One row for each run."""

import json
from typing import Any

import pandas as pd

from dpkfc.escape import spreadsheet
from dpkfc.experiment.report.comparison import Comparison
from dpkfc.experiment.runs.leading import BEATEN

_FROM_SETTINGS = ("dataset", "model", "method", "seed")
_FROM_RESULT = (
    *("epsilon", "epsilon_total", "delta", "accountant", "noise_multiplier"),
    *("sampling_rate", "secure_noise"),
    *("steps", "steps_planned", "test_accuracy", "test_loss", "validation_accuracy"),
    *("test_balanced_accuracy", "test_auc", "steps_lost", "adjacency"),
    *("test_perplexity", "test_bleu", "test_rouge_l"),
    *("validation_loss", "seconds", "data_fingerprint", "dpkfc_version", "name"),
)


def runs_csv(comparison: Comparison) -> str:
    """Write `runs.csv`."""
    keys = sorted({key for run in comparison.runs for key in run.settings} - {*_FROM_SETTINGS})
    scores = {
        k for run in comparison.runs for k in run.result if k.startswith(("test_", "validation_"))
    }
    results = [*_FROM_RESULT, *sorted(scores - {*_FROM_RESULT, BEATEN})]
    beats = {x.run_id: p.beats_constant([x]) for p in comparison.panels for x in p.runs}
    rows = [
        {
            "run_id": run.run_id,
            "state": run.state,
            "counted": run.run_id in comparison.counted,
            "beats_constant": beats.get(run.run_id),
            **{key: run.settings.get(key) for key in _FROM_SETTINGS},
            "epsilon_target": run.settings.get("epsilon"),
            **{key: run.result.get(key) for key in results},
            **{f"settings.{key}": run.settings.get(key) for key in keys},
            "reason": run.reason or run.curve_problem,
        }
        for run in comparison.runs
    ]
    cells = [{_cell(key): _cell(value) for key, value in row.items()} for row in rows]
    # As objects, or a column of integers with a gap would be written as floats.
    return str(pd.DataFrame(cells, dtype=object).to_csv(index=False, lineterminator="\n"))


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value)
    return spreadsheet(value) if isinstance(value, str) else value
