"""What makes a release on private data useless or untrue, and is known before it is paid for."""

import torch

from dpkfc.data.overlap import origin_of, place_of_file, repeats_training_rows
from dpkfc.errors import UsageError
from dpkfc.experiment.assembly.accounts import ledger_of, subject_of
from dpkfc.experiment.assembly.finding import Run
from dpkfc.experiment.config.compose import tuned_on
from dpkfc.experiment.config.targets import is_target
from dpkfc.privacy.counting import USUAL_DELTA
from dpkfc.privacy.schedule import Schedule

TUNED = (
    "was chosen by exact scores on these people, which no epsilon covers. Search with "
    "task=select, or tune on other data"
)
UNLOADABLE = (
    "a model that a _target_ builds cannot be exported, since loading it would run whatever code "
    "the folder names. Register a builder for it, as docs/extending.md shows."
)
_LARGEST_VALUES = 20  # as a root mean square


def require_releasable(run: Run) -> None:
    """Raise if a new run's result could not be shared under the epsilon that it would print."""
    config, source = run.config, run.inputs.source
    if not run.inputs.pays:
        return
    if source.objection:
        raise UsageError(f"{source.objection} Nothing is spent.")
    if isinstance(config.batch_size, int) and not config.has_sites:
        Schedule(run.inputs.data.train.units, config.batch_size, 1)  # which checks that it fits
    if config.shots:
        raise UsageError(
            "shots reads every label to choose its rows, which no epsilon covers. Leave it out or, "
            "for weights that you will not share, set release=false."
        )
    if repeats_training_rows(source):
        raise UsageError(
            "the test set holds rows of the training set, whose people would pay for the scores "
            "too. Remove them from it, or give one file and let dataset.test_share divide it."
        )
    if (size := _size_of_values(run)) > _LARGEST_VALUES:
        raise UsageError(
            f"the arrays' values have a size of about {size:.0f}, and lr=auto needs about 1. Shift "
            "and divide them by numbers that you know without this data, such as a CT window's. "
            "Nothing is spent."
        )
    if is_target("model", config.model.name):
        raise UsageError(f"{UNLOADABLE} For weights that you will not share, set release=false.")
    if config.has_sites and config.delta == "auto" and source.train.units * USUAL_DELTA > 1:
        raise UsageError(
            f"sites share one delta, and {USUAL_DELTA:g} is too high for so many rows. State "
            "one for the whole study, such as delta=1e-7."
        )
    if tuned := {place_of_file(path)[1] for path in tuned_on(config)}:
        accounts = ledger_of(config).accounts_of(subject_of(config, source))
        places = {origin_of(config.dataset)[1], *(x for one in accounts for x in one.places)}
        if tuned & places:
            raise UsageError(
                f"experiment={config.experiment} {TUNED}. For weights that you will not share, set "
                "release=false."
            )


def _size_of_values(run: Run) -> float:
    """Measure the first rows, if they reach a first layer whose output nothing normalises."""
    config, data = run.config, run.inputs.source
    is_raw = config.model.name in ("logreg", "mlp", "tanh_cnn", "tiny_vit") or (
        config.model.name == "cnn" and len(data.shape) == 3
    )
    if not (is_raw and config.dataset.name == "npz" and config.lr == "auto" and not data.pixels):
        return 0.0
    return float(torch.as_tensor(data.train.inputs)[:256].double().square().mean().sqrt())
