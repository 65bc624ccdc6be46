"""The Python interface."""

import warnings
from typing import Any, Literal

import torch
from torch import Tensor, nn

from dpkfc.checks import require_choice, require_count
from dpkfc.engine.batches import Batch, LossFn, count_examples, even_slices, is_sharded, take
from dpkfc.engine.clipping import ClippedSum, ClippingRule, ClippingStyle, clipping_of
from dpkfc.engine.core import Engine
from dpkfc.engine.one_pass import OnePassEngine
from dpkfc.engine.ranks import Ranks
from dpkfc.engine.users import physical_slices
from dpkfc.errors import UsageError
from dpkfc.precondition.base import Preconditioner
from dpkfc.privacy.accounting import Accountant
from dpkfc.privacy.counting import delta_for_stated
from dpkfc.privacy.ledger.named import Charges, NamedAccount
from dpkfc.privacy.mechanisms import POISSON, Mechanism
from dpkfc.privacy.plan import History, UserLevel
from dpkfc.privacy.streams import Seed, Streams
from dpkfc.privacy.users import Ids, Sampling, owners_of
from dpkfc.training.augment import Augment
from dpkfc.training.physical import PHYSICAL_BATCH_SIZE, Limit
from dpkfc.training.planning import Auto, Planner, plan_run, warn_if_seeded
from dpkfc.training.private import PrivateGradient, ShardedGradient
from dpkfc.training.recalibration import ROUNDS
from dpkfc.training.steps import PrivateTraining, only_optimized

EngineName = Literal["one_pass", "opacus"]


def make_private(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    loss_fn: LossFn,
    *,
    dataset_size: int | None = None,
    batch_size: int | Auto,
    epochs: float | Auto,
    clip: float | Auto,
    lr: Auto | None = None,
    epsilon: float | None = None,
    noise_multiplier: float | None = None,
    delta: float | None = None,
    preconditioner: Preconditioner | None = None,
    seed: Seed = None,
    physical_batch_size: int | None = None,
    clipping: ClippingStyle | ClippingRule = "flat",
    accountant: Accountant | None = None,
    autocast: torch.dtype | None = None,
    example: tuple[Batch, Batch] | None = None,
    engine: EngineName = "one_pass",
    augment: Augment | None = None,
    averaging: float = 0.0,
    mechanism: Mechanism | None = None,
    after: History | None = None,
    users: Ids | None = None,
    rows_per_user: int | None = None,
    sampling: Sampling = "users",
    ledger: str | None = None,
    budget: float | None = None,
    calibrate: bool = False,
) -> PrivateTraining:
    """Plan a private run. The model stays your own object, with no hooks or wrappers on it.

    The optimizer gets (sum_i clip(P g_i) + N(0, (noise_multiplier clip)^2)) / batch_size,
    where P is the preconditioner. If torch.distributed is initialised, all ranks train together,
    also on a model that FSDP2 has sharded.

    Args:
        loss_fn: `loss_fn(outputs, targets)` returns one loss an example.
        dataset_size: the number of training examples, which is taken as public. With `users` it
            may be left out, and only their number is public.
        batch_size: the expected size of a Poisson batch, over all ranks, or "auto".
        epochs: the run has ceil(epochs * dataset_size / batch_size) steps. Or "auto".
        clip: the bound on the norm of each example's preconditioned gradient, or "auto".
        lr: "auto" sets the optimizer's rate from the noise. It reads the preconditioner's probes,
            or else `example`. Make any scheduler afterwards. None leaves the rate as it is.
        epsilon: the budget for the whole run. Give this or `noise_multiplier`.
        preconditioner: `Kfac(...)`, `FittedKfac(...)`, `PrivateKfac(...)` or `AdaDps(...)`.
            None gives DP-SGD.
        noise_multiplier: the noise's deviation over `clip`, in place of a budget.
        delta: the chance that the bound fails. None is 1e-5, or less past 100,000 units.
        accountant: "pld", "rdp" or "prv". None takes the tightest that suits the mechanism.
        seed: makes the run reproducible, noise included, so it is for experiments only. Without
            it, sampling and noise are cryptographically random.
        physical_batch_size: the most examples in memory at once. It does not change the result.
            None starts at 320, and on a GPU grows to fit the free memory. If that runs out, either
            is halved.
        clipping: "flat", "automatic", or a `ClippingRule`, which is checked at every step.
        autocast: such as `torch.bfloat16`, for the model. Norms, sums and noise stay in float32.
        example: three or more public or synthetic `(inputs, targets)` for the engine's self-check.
            Given none, or zero rows, it makes its own from the batch's shapes and types.
        engine: "opacus" takes per-example gradients from Opacus, as a cross-check.
        augment: average each image's gradient over random views, before it is clipped.
        averaging: the model ends with its mean weights over this last share of the steps.
        mechanism: `Plrv()`, `Tree()`, `Bisr()`, `Shuffle()`, `Individual()` or a `CustomNoise`.
            None gives Poisson batches and Gaussian noise.
        after: `history()` of the run on the same data that these weights come from. Then
            `epsilon` covers both runs.
        users: an id for each row. The guarantee then protects a user with all of their rows, and
            `batch_size` and `epochs` count users.
        rows_per_user: the most rows of one user in a step. None gives 1024, or 4 if examples are
            sampled.
        sampling: "users" draws users, and clips the mean gradient of each. "examples" draws and
            clips rows, and pays for `rows_per_user` of them.
        ledger: the name of an account in the ledger, which is charged before the first step. The
            steps are then counted on disk, so a run that resumes from `state_dict()` pays once.
        budget: the epsilon that all runs on that account may spend together.
        calibrate: set a part of the budget aside for `calibrate()`. Clipping leaves a classifier
            expecting too few of a rare class, and that call mends it.

    Example:
        >>> import torch, dpkfc
        >>> x, y, model = torch.randn(200, 4), torch.randint(2, (200,)), torch.nn.Linear(4, 2)
        >>> private = dpkfc.make_private(
        ...     model,
        ...     torch.optim.SGD(model.parameters(), lr=1.0),
        ...     torch.nn.CrossEntropyLoss(reduction="none"),
        ...     dataset_size=200,
        ...     batch_size=100,
        ...     epochs=2,
        ...     epsilon=1.0,
        ...     clip=0.5,
        ...     preconditioner=dpkfc.Kfac(dpkfc.WhiteNoise((4,))),
        ... )
        >>> for batch in private.batches():
        ...     private.step(x[batch], y[batch])
        >>> round(private.epsilon(), 2)
        1.0
    """
    mechanism, after = mechanism or POISSON, after or History()
    if not isinstance(mechanism, Mechanism):
        raise UsageError(f"mechanism must be an object such as dpkfc.Tree(), not {mechanism!r}")
    if not isinstance(after, History):
        raise UsageError("after must be the history() of an earlier run")
    units, owners, level = _units(dataset_size, users, rows_per_user, sampling)
    require_count("dataset_size", units)
    delta = delta_for_stated(units) if delta is None else delta
    warn_if_seeded(seed, "seed")
    if after.releases and not isinstance(seed, Streams | None):  # or it replays that run's noise
        seed = Streams.create(seed).branch(f"after {after}")
    planner = Planner(model, optimizer, preconditioner, example)
    head = planner.head() if calibrate else None
    plan = plan_run(
        mechanism.schedule(units, *planner.sizes(units, batch_size, epochs, epsilon, delta)),
        clipping_of(planner.clip(clip), clipping),
        preconditioner,
        epsilon=epsilon,
        noise_multiplier=noise_multiplier,
        delta=delta,
        accountant=accountant,
        mechanism=mechanism,
        earlier=after,
        users=level,
        workload=planner.workload,
        calibration_rounds=ROUNDS * calibrate,
    )
    checked = checked_engine(engine, model, optimizer, loss_fn, example, autocast)
    limit = (
        Limit(PHYSICAL_BATCH_SIZE, True)
        if physical_batch_size is None
        else Limit(physical_batch_size)
    )
    account, preconditioner = NamedAccount.of(ledger, budget), planner.settle(plan, lr)
    kind = ShardedGradient if is_sharded(model) else PrivateGradient
    gradient = kind(checked, plan, preconditioner, seed, limit.rows, owners)
    gradient.charges = Charges(plan, "make_private", account) if account else None
    training = PrivateTraining(gradient, optimizer, limit, augment, averaging)
    training.head = head
    return training


def _units(
    dataset_size: int | None, users: Ids | None, rows_per_user: int | None, sampling: Sampling
) -> tuple[int, Tensor | None, UserLevel | None]:
    """Count the units, and number each row's user if there are any."""
    if users is None:
        if rows_per_user is not None or sampling != "users":
            raise UsageError("rows_per_user and sampling need users, with an id for each row")
        if dataset_size is None:
            raise UsageError("give dataset_size, the number of training examples")
        return dataset_size, None, None
    count = len((owners := owners_of(users)).unique())
    if dataset_size not in (None, len(owners), count):
        raise UsageError(
            f"users has an id for {len(owners)} rows, and dataset_size is {dataset_size}. Give "
            "each row one."
        )
    return count, owners, UserLevel.create(rows_per_user, sampling)


def clipped_sum(
    model: nn.Module,
    loss_fn: LossFn,
    inputs: Batch,
    targets: Batch,
    *,
    clip: float,
    preconditioner: Preconditioner | None = None,
    seed: int = 0,
    physical_batch_size: int = PHYSICAL_BATCH_SIZE,
    clipping: ClippingStyle | ClippingRule = "flat",
    autocast: torch.dtype | None = None,
    example: tuple[Batch, Batch] | None = None,
    engine: EngineName = "one_pass",
    users: Ids | None = None,
    rows_per_user: int | None = None,
) -> ClippedSum:
    """Compute sum_i clip(P g_i) and each example's norm.

    It adds no noise, so it is **not private**.

    The arguments are those of `make_private`; `seed` chooses the probes. No `.grad` is touched.
    With `users`, each user's mean gradient is clipped, and the norms are in the order of the ids.
    All of a user's rows count, or a seeded choice of `rows_per_user` of them.

    Example:
        >>> import torch, dpkfc
        >>> model, x = torch.nn.Linear(2, 1, bias=False), torch.tensor([[3.0, 4.0]])
        >>> found = dpkfc.clipped_sum(model, lambda out, y: out[:, 0], x, torch.zeros(1), clip=1.0)
        >>> found.norms, found.gradients["weight"]
        (tensor([5.]), tensor([[0.6000, 0.8000]]))
    """
    require_count("physical_batch_size", physical_batch_size)
    bound = clipping_of(clip, clipping)
    checked = _engine_type(engine)(model, loss_fn, example=example, autocast=autocast)
    transforms = []
    if preconditioner is not None:
        if preconditioner.releases(1):
            raise UsageError("a private factor needs a budget, which only make_private has")
        probe_seed = Streams.create(seed).seed("probes")
        estimate = preconditioner.estimate(model, loss_fn, probe_seed, physical_batch_size)
        transforms = preconditioner.transforms(estimate)
    count = count_examples(inputs, targets)
    if users is None and rows_per_user is None:
        batches = (
            (take(inputs, p), take(targets, p)) for p in even_slices(count, physical_batch_size)
        )
        return checked.clipped_sum(batches, bound, transforms)
    limit = max(count, 1) if rows_per_user is None else rows_per_user
    units, owners, level = _units(count, users, limit, "users")
    if owners is None or level is None or len(owners) != count:
        raise UsageError(f"users needs an id for each of the {count} rows")
    roster = level.roster(owners, Streams.create(seed))
    sizes = roster.sizes(rows := roster.rows(torch.arange(units), 0, Ranks()))
    parts = (rows[part] for part in physical_slices(len(rows), physical_batch_size, sizes))
    batches = ((take(inputs, p), take(targets, p)) for p in parts)
    found = checked.clipped_sum(batches, bound, transforms, sizes=sizes)
    return ClippedSum(found.gradients, found.norms[owners[rows].unique_consecutive().argsort()])


def checked_engine(
    engine: EngineName,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    loss_fn: LossFn,
    example: tuple[Batch, Batch] | None,
    autocast: torch.dtype | None,
) -> Engine[Any]:
    """Make an engine for the parameters that the optimizer holds."""
    with only_optimized(model, optimizer) as left_out:
        kind = _engine_type(engine)
        if is_sharded(model) and kind is OnePassEngine:
            from dpkfc.engine.sharded import ShardedEngine

            kind = ShardedEngine
        checked = kind(model, loss_fn, example=example, autocast=autocast)
    if left_out:
        warnings.warn(
            f"the optimizer lacks {len(left_out)} trainable parameters, such as '{left_out[0]}'. "
            "They get no gradient, and do not count in the norm. Freeze them, or add them to it.",
            stacklevel=3,
        )
    return checked


def _engine_type(name: EngineName) -> type[Engine[Any]]:
    require_choice("engine", name, ("one_pass", "opacus"))
    if name == "opacus":
        from dpkfc.training.opacus_engine import OpacusEngine

        return OpacusEngine
    return OnePassEngine
