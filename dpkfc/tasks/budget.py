"""task=budget."""

from typing import Annotated

from dpkfc.config.identity import settings
from dpkfc.config.schema import Config
from dpkfc.engine.clipping import Clipping
from dpkfc.errors import UsageError
from dpkfc.parts.assemble import epochs_of
from dpkfc.parts.data import load_private
from dpkfc.precondition.base import Preconditioner
from dpkfc.precondition.probes import WhiteNoise
from dpkfc.privacy.plan import PrivacyPlan, Schedule
from dpkfc.privacy.rounding import format_epsilon
from dpkfc.registry import option, preconditioners, tasks
from dpkfc.terminal import print_table
from dpkfc.training.refresh import factor_releases


@tasks.register("budget")
def budget(
    config: Config,
    *,
    dataset_size: Annotated[
        int | None, option("N; null loads the data set to count it", gt=0)
    ] = None,
    steps: Annotated[int | None, option("in place of epochs", gt=0)] = None,
) -> None:
    if not config.method.private or config.method.is_oracle:
        raise UsageError(f"method={config.method.name} has no budget. Choose a private method.")
    settings(config)  # checks the parts' options, as training would
    size = dataset_size or len(load_private(config).train)
    if steps is None:
        schedule = Schedule.for_epochs(size, config.batch_size, epochs_of(config, size))
    else:
        schedule = Schedule(size, config.batch_size, steps)
    plan = PrivacyPlan.create(
        schedule,
        Clipping(config.clip, config.clipping),
        epsilon=config.epsilon,
        noise_multiplier=config.noise_multiplier,
        delta=config.delta,
        accountant=config.privacy.accountant,
        factor_releases=factor_releases(_without_probes(config), schedule),
    )
    epsilon, accountant = plan.spent(schedule.steps)
    note = "" if accountant == plan.accountant else f" ({plan.accountant} gave no tighter bound)"
    rows = {
        "epsilon": format_epsilon(epsilon),
        "delta": f"{plan.delta:g}",
        "noise_multiplier": plan.noise_multiplier,
        "sampling_rate": f"{schedule.rate:.6g} ({schedule.batch_size} of {size})",
        "steps": schedule.steps,
        "accountant": accountant + note,
    }
    if factor := plan.factor:
        rows["private factor"] = (
            f"{factor.count} x noise {factor.noise_multiplier:g} at rate {factor.rate:g}, included"
        )
    print_table((), rows.items())


def _without_probes(config: Config) -> Preconditioner | None:
    """Its releases do not depend on them, and so need no data."""
    name = config.method.preconditioner
    return preconditioners[name](config, WhiteNoise((1,))) if name else None
