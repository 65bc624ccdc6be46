"""task=budget."""

import itertools
from collections.abc import Callable, Sequence
from statistics import NormalDist
from typing import Annotated, Literal

from pydantic import PositiveFloat

from dpkfc.errors import UsageError
from dpkfc.experiment.assembly.mechanisms import build_mechanism
from dpkfc.experiment.assembly.plan import build_plan
from dpkfc.experiment.assembly.reading import read
from dpkfc.experiment.assembly.steps import build_clipping
from dpkfc.experiment.config.identity import settings
from dpkfc.experiment.config.schema import Config
from dpkfc.privacy import risk
from dpkfc.privacy.mechanisms import POISSON, Plrv
from dpkfc.privacy.plan import PrivacyPlan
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
    tpr: Annotated[
        float | None,
        option("the share of members that a test may find, in place of epsilon", gt=0, lt=1),
    ] = None,
    fpr: Annotated[Literal[0.001, 0.01, 0.1], option("at this rate of false positives")] = 0.01,  # type: ignore[valid-type]
    epsilons: Annotated[list[PositiveFloat], option("for a table to plan by")] = [0.5, 1, 3, 8],  # noqa: B006
    theta: Annotated[float | None, option("of PLRV noise, in place of epsilon", gt=0)] = None,
    parameters: Annotated[
        int | None, option("their number, to show the PLRV-O authors' figure too", gt=0)
    ] = None,
) -> None:
    """Print the noise that an epsilon or a risk needs, or the epsilon that a noise gives."""
    if not config.method.private or config.method.is_oracle:
        raise UsageError(f"method={config.method.name} has no budget. Choose a private method.")
    settings(config)  # checks the parts' options, as training would
    if dataset_size:  # no data or model is known, so this is the plain sum
        privacy = config.privacy.model_copy(
            update={"bands": 1} if config.privacy.name == "auto" else {}
        )
        config = config.model_copy(update={"privacy": privacy})
    mechanism = build_mechanism(config)
    if (theta or parameters) and not isinstance(mechanism, Plrv):
        raise UsageError("task.theta and task.parameters need privacy=plrv")
    k, clip = mechanism.plrv_shape or 0, build_clipping(config).norm
    if theta:
        noise = 1 / ((k + 1) * theta * clip)
        config = config.model_copy(update={"epsilon": None, "noise_multiplier": noise})
    inputs = None if dataset_size and not config.parent.path else read(config, public=False)

    def plan_at(epsilon: float) -> PrivacyPlan:
        changed = config.model_copy(update={"epsilon": epsilon, "noise_multiplier": None})
        return build_plan(changed, inputs, dataset_size, steps)

    if tpr:
        plan = plan_at(_tolerated(plan_at, tpr, fpr))
    else:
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
        "attack_tpr": risk.describe(plan.whole.trade_off),
        "changing one unit": f"epsilon {format_epsilon(plan.whole.epsilon_of_change)}",
    }
    if plan.users:
        rows["unit"] = f"a user, with at most {plan.users.rows} of their rows in a step"
    if mechanism.zero_out:
        del rows["sampling_rate"]
    if plan.mechanism != POISSON and not plan.mechanism.group > 1:
        rows |= {
            "batches": plan.mechanism.describe_sampler(schedule),
            "noise": plan.describe_noise(),
        }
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
    if plan.calibration:
        rows["calibration"] = f"sums with noise {plan.calibration.noise_multiplier:g}, included"
    if plan.discovery:
        noises = " and ".join(f"{part.noise_multiplier:g}" for part in plan.discovery)
        rows["discovery"] = f"counts with noise {noises}, included"
    if plan.counted:
        rows["count"] = f"+-{plan.counted.deviation:.0f}, included; a run's figures follow from it"
    print_table((), rows.items())
    print(f"\n{risk.plotted(plan.whole.trade_off)}\n")
    _compare(plan_at, epsilons)


def _tolerated(plan_at: Callable[[float], PrivacyPlan], tpr: float, fpr: float) -> float:
    """Find an epsilon of three digits, near the highest at which no test finds more members."""
    if tpr < 1.1 * fpr:
        raise UsageError(f"a blind guess finds {fpr:g} of the members. Set task.tpr well above it.")

    def gap(rate: float) -> float:  # mu, if the curve were a Gaussian's
        return NormalDist().inv_cdf(min(rate, 0.9999)) - NormalDist().inv_cdf(fpr)

    epsilon, best = 4 * gap(tpr), 0.0
    for attempt in itertools.count():
        epsilon = float(f"{epsilon:.3g}")
        found = risk.attack_tpr(plan_at(epsilon).whole.trade_off)[f"{fpr:g}"]
        best = max(best, epsilon) if found <= tpr else best
        if best and (attempt > 5 or 0.98 * gap(tpr) < gap(found) <= gap(tpr)):
            break
        epsilon *= (0.99 * gap(tpr) / gap(found)) ** 1.1  # it grows a little faster than mu
    return best


def _compare(plan_at: Callable[[float], PrivacyPlan], epsilons: Sequence[float]) -> None:
    rows = []
    for epsilon in epsilons:
        try:
            plan = plan_at(epsilon)
        except UsageError:
            rows.append([f"{epsilon:g}", "out of reach", *[""] * 4])
            continue
        found = map(risk.percent, risk.attack_tpr(plan.whole.trade_off).values())
        change = format_epsilon(plan.whole.epsilon_of_change)
        rows.append([f"{epsilon:g}", f"{plan.noise_multiplier:g}", *found, change])
    if rows:
        print_table(("epsilon", "noise", "found at 0.1%", "at 1%", "at 10%", "changing"), rows)
