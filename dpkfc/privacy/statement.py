"""The privacy statement, `privacy.md`."""

from collections.abc import Mapping, Sequence
from typing import Any

from dpkfc.escape import markdown
from dpkfc.privacy import risk
from dpkfc.privacy.guarantee import Guarantee
from dpkfc.privacy.rounding import format_epsilon

_ACCOUNTANTS = {
    "pld": "privacy loss distributions (dp-accounting), pessimistically rounded",
    "rdp": "Renyi differential privacy (dp-accounting)",
    "integer_rdp": "Renyi differential privacy (dp-accounting), at integer orders",
    "prv": "privacy random variables (Opacus), upper bound",
}

_ADJACENCIES = {
    "add-remove": "add or remove one {unit}",
    "replace-one": "replace one {unit} by any other",
    "zero-out": (
        "zero-out: one {unit} is replaced by one without a gradient. Replacing it by any other "
        "doubles the sensitivity"
    ),
}
_UNITS = {"example": "one training example", "user": "one user, with all of their rows"}
_SEVERAL_UNITS = {
    "example": "People who contribute several examples; they are protected only as a group.",
    "user": "A person under several ids, who is protected only as a group.",
}
_SELECTED = (
    "This run had the best noisy score of a Poisson number of trials with random settings, and "
    "epsilon covers that choice (Papernot and Steinke). It holds only while the number of trials "
    "and the other trials stay secret. The time that the search took gives that number away."
)
_SUBJECT = "\n## Subject\n\n"
_NO_GUARANTEE = """# Privacy statement

**This run has no privacy guarantee.** It added no noise, or it took its preconditioner from the
private data itself. Its weights can reveal that data.
"""


def statement(
    guarantee: Guarantee | None,
    *,
    secure: bool,
    probes: str | None,
    words: str | None,
    unprotected: Sequence[str] = (),
    has_ledger: bool = False,
    remarks: Sequence[str] = (),
) -> str:
    """Write the statement of a whole run's guarantee, so that it holds wherever the run stops.

    `guarantee` is None for a run without one. `probes` names the preconditioner's sources,
    and `words` the public set that a bag of words was fitted on. `unprotected` has further things
    that the guarantee does not cover, and `remarks` are further paragraphs.
    """
    if guarantee is None:
        return _NO_GUARANTEE
    bound = guarantee.bound()
    epsilon, accountant = format_epsilon(bound.epsilon), _ACCOUNTANTS[bound.accountant]
    if bound.accountant not in (guarantee.accountant, "integer_rdp"):
        accountant += f"; `{guarantee.accountant}` gave no tighter bound at these settings"
    releases = [
        f"| {what} | epsilon {format_epsilon(cost)} |" for what, cost in guarantee.costs().items()
    ]
    if selection := guarantee.selection:
        one = format_epsilon(guarantee.of_one_trial().epsilon)
        releases.append(f"| All of one trial, composed | epsilon {one} |")
        releases.append(
            f"| The best of {selection.trials:g} trials on average | epsilon {epsilon} |"
        )
        remarks = [*remarks, _SELECTED]
    elif len(releases) > 1:
        releases.append(f"| All, composed | epsilon {epsilon} |")
    unit = guarantee.unit
    adjacency = _ADJACENCIES[guarantee.adjacency].format(unit=unit)
    if probes:
        releases.append(
            f"| The preconditioner, from {probes} and what is already released | none |"
        )
    if scores := guarantee.held_out:
        releases.append(
            "| The scores on held-out rows, from counts of sensitivity 1 with Gaussian noise of "
            f"{scores.noise_multiplier:g} | none more, as those are other {unit}s |"
        )
    public = "the options, any headings, the shape of the inputs and the starting weights"
    if not guarantee.is_counted:
        public = f"the number of {unit}s, {public}"
    if words:
        public += f", and `{words}`, on which the words were weighted"
    not_covered = [
        "Whatever was learnt from this data without noise and then stated, such as a range, or a "
        "setting that was chosen by exact scores.",
        "Other runs on the same data, those of a sweep and reruns included. Their costs add up"
        + (", and epsilon_total has the release runs so far." if has_ledger else "."),
        "Whatever any pretrained weights were trained on.",
        _SEVERAL_UNITS[unit],
        "What stays with the data: exact scores, warnings, logs, timings, caches and the run id.",
        *unprotected,
    ]
    randomness = (
        "Sampling and noise came from ChaCha20, keyed by the operating system. No key, noise or "
        "batch order was stored. Steps lost to an interruption stay charged."
        if secure
        else "**Do not release these weights if the data is sensitive.** Sampling and noise follow "
        "from the seed, so anyone who knows it can regenerate the noise, and the guarantee does "
        "not hold against them. Train with `release=true` instead."
    )
    rows, exceptions = "\n".join(releases), "\n- ".join(not_covered)
    paragraphs = "\n\n".join([randomness, *remarks])
    return f"""# Privacy statement

The weights and checkpoints of this run are differentially private with \
**epsilon = {epsilon}, delta = {guarantee.delta:g}**.

{paragraphs}

| | |
|---|---|
| Unit | {_UNITS[unit]} |
| Adjacency | {adjacency} |
| Sampler | {guarantee.sampler} |
| Accountant | {accountant} |
| Taken as public | {public} |
| For changing one {unit} | epsilon {format_epsilon(guarantee.epsilon_of_change)} |

## What an attacker can do

{attack_section(guarantee.trade_off, unit)}

## Releases

| Release | Cost |
|---|---|
{rows}

## Not covered

- {exceptions}
"""


def attack_section(curve: risk.Curve, unit: str) -> str:
    """Say in Markdown how many members any test can find, and plot that."""
    return (
        f"Someone who knows all the other data may test whether one {unit} was in it. The best "
        f"test finds at most this share of members: {risk.describe(curve)}.\n\n"
        f"```\n{risk.plotted(curve)}\n```"
    )


def with_subject(text: str, result: Mapping[str, Any], total: object) -> str:
    """End a statement with what it is about, in place of any such section that it has.

    `result` is the run's, and `total` says what all release runs on the data have spent.
    """
    subject = result.get("subject", {})
    rows = {
        "Data set": subject.get("data", result["dataset"]),
        "Date of training (UTC)": subject.get("date"),
        "Version of dpkfc": result.get("dpkfc_version"),
        "SHA-256 of `model.safetensors`": result.get("weights_sha256") or "none yet",
        "Rows trained on, with noise": subject.get("noisy_rows"),
        "Users trained on, with noise": subject.get("noisy_users"),
        "Rows trained on": subject.get("trained_rows"),
        "Rows held out": subject.get("held_out_rows"),
        "Users trained on": subject.get("trained_users"),
        "Users held out": subject.get("held_out_users"),
        "epsilon_total of all release runs on this data so far": total,
    }
    lines = (f"| {name} | {markdown(str(x))} |\n" for name, x in rows.items() if x is not None)
    return f"{text.partition(_SUBJECT)[0]}{_SUBJECT}| | |\n|---|---|\n{''.join(lines)}"
