"""The privacy statement, `privacy.md`."""

from dataclasses import astuple

from dpkfc.privacy.accounting import epsilon_bound
from dpkfc.privacy.plan import PrivacyPlan
from dpkfc.privacy.rounding import format_epsilon

_ACCOUNTANTS = {
    "pld": "privacy loss distributions (dp-accounting), pessimistically rounded",
    "rdp": "Renyi differential privacy (dp-accounting)",
    "prv": "privacy random variables (Opacus), upper bound",
}

_NO_GUARANTEE = """# Privacy statement

**This run has no privacy guarantee.** It added no noise, or it took its preconditioner from the
private data itself. Its weights can reveal that data.
"""


def statement(
    plan: PrivacyPlan | None,
    *,
    secure: bool,
    probes: str | None,
    words: str | None,
    diagnostics: bool,
) -> str:
    """For the whole plan, so that it holds for a run that stops at any point.

    `plan` is None for a run without a guarantee. `probes` names the preconditioner's sources,
    and `words` the public set that a bag of words was fitted on.
    """
    if plan is None:
        return _NO_GUARANTEE
    steps = plan.schedule.steps
    schedule, bound = plan.schedule, plan.spent(steps)
    epsilon, accountant = format_epsilon(bound.epsilon), _ACCOUNTANTS[bound.accountant]
    if bound.accountant != plan.accountant:
        accountant += f"; `{plan.accountant}` gave no tighter bound at these settings"

    def alone(noise: float, rate: float, count: int) -> str:
        return format_epsilon(
            epsilon_bound(noise, rate, count, plan.delta, plan.accountant).epsilon
        )

    releases = [
        f"| {steps} noisy sums of gradients, each example's clipped to norm {plan.clipping.norm:g} "
        f"({plan.clipping.style}), with Gaussian noise of {plan.noise_multiplier:g} times that "
        f"| epsilon {alone(plan.noise_multiplier, schedule.rate, steps)} |"
    ]
    if factor := plan.factor:
        releases.append(
            f"| {factor.count} noisy sums of the layers' input moments, each over a Poisson sample "
            f"at rate {factor.rate:g}, each example's of Frobenius norm at most 1, with Gaussian "
            f"noise of {factor.noise_multiplier:g} | epsilon {alone(*astuple(factor))} |"
        )
        releases.append(f"| Both, composed | epsilon {epsilon} |")
    if probes:
        releases.append(
            f"| The preconditioner, from {probes} and what is already released | none |"
        )
    public = "the number of examples, the shape of the inputs, the label set, the starting weights"
    if words:
        public += f", and `{words}`, on which the words were weighted"
    not_covered = [
        "Tuning. Choosing settings by their results on this data is not charged.",
        "Other runs on the same data, those of a sweep and reruns included. Their costs add up.",
        "Held-out rows, and every metric computed on them.",
        "Whatever pretrained weights were trained on, and a frozen backbone's cached features.",
        "People who contribute several examples; they are protected only as a group.",
        "The run id and the data fingerprint, which are hashes of the data, and timings and logs.",
    ]
    if diagnostics:
        not_covered.append(
            "The metrics under `nonprivate/`, read from training data without noise."
        )
    randomness = (
        "Sampling and noise came from ChaCha20, keyed by the operating system. No key, noise or "
        "batch order was stored. Steps lost to an interruption stay charged."
        if secure
        else "**Do not release these weights if the data is sensitive.** Sampling and noise follow "
        "from the seed, so anyone who knows it can regenerate the noise, and the guarantee does "
        "not hold against them. Train with `release=true` instead."
    )
    return "\n".join(
        [
            "# Privacy statement",
            "",
            f"The weights and checkpoints of this run are differentially private with "
            f"**epsilon = {epsilon}, delta = {plan.delta:g}**.",
            "",
            randomness,
            "",
            "| | |",
            "|---|---|",
            "| Unit | one training example |",
            "| Adjacency | add or remove one example |",
            f"| Sampler | Poisson, at rate {schedule.batch_size} / {schedule.dataset_size}; sums "
            f"are divided by {schedule.batch_size} whatever the batch holds |",
            f"| Accountant | {accountant} |",
            f"| Taken as public | {public} |",
            "",
            "## Releases",
            "",
            "| Release | Cost |",
            "|---|---|",
            *releases,
            "",
            "## Not covered",
            "",
            *(f"- {line}" for line in not_covered),
            "",
        ]
    )
