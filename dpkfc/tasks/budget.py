"""task=budget."""

from typing import Annotated

from dpkfc.errors import UsageError
from dpkfc.experiment.assembly.mechanisms import build_mechanism
from dpkfc.experiment.assembly.plan import build_plan
from dpkfc.experiment.assembly.reading import read
from dpkfc.experiment.assembly.steps import build_clipping
from dpkfc.experiment.config.identity import settings
from dpkfc.experiment.config.schema import Config
from dpkfc.privacy.mechanisms import Plrv
from dpkfc.privacy.plrv_paper import published_epsilon
from dpkfc.privacy.rounding import format_epsilon
from dpkfc.registry import option, tasks
from dpkfc.terminal import print_table


@tasks.register("budget")
def budget(
    config: Config,
    *,
    dataset_size: Annotated[
        int | None, option("the rows, or the users; null loads the data set to count it", gt=0)
    ] = None,
    steps: Annotated[int | None, option("in place of epochs", gt=0)] = None,
    theta: Annotated[float | None, option("of PLRV noise, in place of epsilon", gt=0)] = None,
    parameters: Annotated[
        int | None, option("their number, to show the PLRV-O authors' figure too", gt=0)
    ] = None,
) -> None:
    """Print the noise that an epsilon needs, or the epsilon that a noise gives."""
    if not config.method.private or config.method.is_oracle:
        raise UsageError(f"method={config.method.name} has no budget. Choose a private method.")
    settings(config)  # checks the parts' options, as training would
    mechanism = build_mechanism(config)
    if (theta or parameters) and not isinstance(mechanism, Plrv):
        raise UsageError("task.theta and task.parameters need privacy=plrv")
    k, clip = mechanism.plrv_shape or 0, build_clipping(config).norm
    if theta:
        noise = 1 / ((k + 1) * theta * clip)
        config = config.model_copy(update={"epsilon": None, "noise_multiplier": noise})
    inputs = None if dataset_size and not config.parent.path else read(config, public=False)
    plan = build_plan(config, inputs, dataset_size, steps)
    schedule = plan.schedule
    epsilon, accountant = plan.spent(schedule.steps)
    note = "" if plan.accountant in accountant else f" ({plan.accountant} gave no tighter bound)"
    rows = {
        "epsilon": format_epsilon(epsilon),
        "delta": f"{plan.delta:g}",
        "noise_multiplier": plan.noise_multiplier,
        "sampling_rate": f"{schedule.rate:.6g} ({schedule.batch_size} of {schedule.dataset_size})",
        "steps": schedule.steps,
        "accountant": accountant + note,
    }
    if plan.users:
        rows["unit"] = f"a user, with at most {plan.users.rows} of their rows in a step"
    if mechanism.zero_out:
        del rows["sampling_rate"]
    if config.privacy.name != "gaussian":
        rows |= {"batches": mechanism.describe_sampler(schedule), "noise": plan.describe_noise()}
    if plan.history(schedule.steps).zero_out:
        rows["adjacency"] = "zero-out"
    if plan.earlier.releases:
        rows["earlier runs"] = f"epsilon {format_epsilon(plan.spent(0).epsilon)}, included"
    if parameters and plan.noise_multiplier:
        theta = 1 / ((k + 1) * plan.noise_multiplier * clip)
        run = clip, schedule.rate, schedule.steps, parameters, plan.delta
        rows["authors' formula"] = f"{published_epsilon(k, theta, *run):.4g}, which is NO GUARANTEE"
    if factor := plan.factor:
        rows["private factor"] = (
            f"{factor.count} x noise {factor.noise_multiplier:g} at rate {factor.rate:g}, included"
        )
    if plan.discovery:
        noises = " and ".join(f"{part.noise_multiplier:g}" for part in plan.discovery)
        rows["discovery"] = f"two rounds of counts with noise {noises}, included"
    print_table((), rows.items())
