"""A private posterior for a prior and a likelihood of your own."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.distributions import Distribution, biject_to

from dpkfc.checks import require_choice, require_count, require_number
from dpkfc.engine.batches import count_examples, take
from dpkfc.engine.clipping import Clipping
from dpkfc.engine.numerics import replaced
from dpkfc.errors import UsageError
from dpkfc.privacy.counting import delta_for
from dpkfc.privacy.ledger.named import NamedAccount, entry_of
from dpkfc.privacy.plan import UserLevel
from dpkfc.privacy.schedule import Schedule
from dpkfc.privacy.users import Ids, owners_of
from dpkfc.releases.posterior.fit import VariationalFit
from dpkfc.releases.posterior.posterior import Posterior
from dpkfc.releases.posterior.variational import ElboAscent, RowCopies, Variational
from dpkfc.training.api import checked_engine
from dpkfc.training.physical import Limit
from dpkfc.training.planning import counted_unless_seeded, plan_run, warn_if_seeded
from dpkfc.training.private import PrivateGradient
from dpkfc.training.steps import PrivateTraining

_RECORDS, _BATCH = 200, 4096


class _OwnModel(Variational):
    """Maps unconstrained parameters into the priors' supports, and scores each row alone."""

    def __init__(
        self,
        prior: Mapping[str, Distribution],
        log_likelihood: Callable[..., Tensor],
        first: float,
        is_full: bool,
        is_aligned: bool,
    ) -> None:
        try:
            maps = {name: biject_to(x.support) for name, x in prior.items()}
        except (NotImplementedError, AttributeError):
            raise UsageError("prior must map names to continuous torch.distributions") from None
        shapes = {n: maps[n].inverse_shape(x.batch_shape + x.event_shape) for n, x in prior.items()}
        size = sum(map(math.prod, shapes.values()))
        super().__init__(torch.zeros(size), first, is_full, _RECORDS)
        self._prior, self._maps, self._shapes = prior, maps, shapes
        self._log_likelihood, self.is_aligned = log_likelihood, is_aligned
        self.copies = RowCopies(size, is_aligned)

    @property
    def usual_clip(self) -> float:
        raise UsageError("give clip, a bound on the gradient of one row's log-likelihood")

    def named(self, thetas: Tensor) -> dict[str, Tensor]:
        return {name: self._maps[name](x) for name, x in self._unconstrained(thetas).items()}

    def log_prior(self, theta: Tensor) -> Tensor:
        total = theta.new_zeros(())
        for name, free in self._unconstrained(theta).items():
            value = self._maps[name](free)
            total = total + self._maps[name].log_abs_det_jacobian(free, value).sum()
            total = total + self._prior[name].log_prob(value).sum()
        return total

    def weights_at(self, theta: Tensor) -> list[Tensor]:
        return [theta]

    def forward(self, *columns: Tensor) -> Tensor:
        def one(values: dict[str, Tensor], *row: Tensor) -> Tensor:
            return self._log_likelihood(values, *row).sum()

        # A check of a row's value would raise on private data, and cannot run under vmap.
        with replaced(Distribution, "_validate_args", False):
            return torch.vmap(one)(self.named(self.copies(len(columns[0]))), *columns)

    def loss(self, outputs: Any, targets: Any) -> Tensor:
        return -outputs

    def _unconstrained(self, thetas: Tensor) -> dict[str, Tensor]:
        parts = thetas.split([*map(math.prod, self._shapes.values())], -1)
        pairs = zip(self._shapes.items(), parts, strict=True)
        return {name: x.reshape((*x.shape[:-1], *shape)) for (name, shape), x in pairs}


def fit_posterior(
    prior: Mapping[str, Distribution],
    log_likelihood: Callable[..., Tensor],
    data: Sequence[Tensor],
    *,
    clip: float,
    epsilon: float | None = None,
    noise_multiplier: float | None = None,
    delta: float | None = None,
    steps: int = 4000,
    batch_size: int | None = None,
    lr: float = 0.03,
    covariance: Literal["diagonal", "full"] = "diagonal",
    aligned: bool = True,
    first_deviation: float = 0.1,
    users: Ids | None = None,
    seed: int | None = None,
    ledger: str | None = None,
    budget: float | None = None,
) -> Posterior:
    """Fit a Gaussian to a posterior by DPVIm, with aligned gradients and iterate averaging.

    Args:
        prior: a distribution for each parameter, by name.
        log_likelihood: `log_likelihood(parameters, *row)` scores one row, given a dict of values.
        data: tensors with one entry for each row.
        clip: the bound on a row's gradient in the unconstrained parameters. One that cuts many
            rows biases the posterior.
        epsilon: the budget of the whole fit. Give this or `noise_multiplier`.
        delta: None follows the noisy count of the rows or users.
        batch_size: the expected rows or users a step. None takes all, up to 4096.
        lr: Adam's learning rate.
        covariance: "full" also fits how the parameters vary together.
        aligned: False gives vanilla DPVI, which clips and noises the scales' gradient too.
        first_deviation: of each unconstrained parameter, at the start.
        users: an id for each row. A user is then protected, and counts as one row: their mean.
        seed: makes the noise reproducible, so it is for experiments only.
        ledger: an account in the ledger, which is charged first. `budget` is its limit.

    Example:
        >>> import dpkfc, torch
        >>> from torch.distributions import Bernoulli, Beta
        >>> tosses = (torch.arange(2000) % 4 == 0).float()
        >>> posterior = dpkfc.fit_posterior(
        ...     {"chance": Beta(1.0, 1.0)},
        ...     lambda values, toss: Bernoulli(values["chance"]).log_prob(toss),
        ...     [tosses], clip=1.0, epsilon=1.0, steps=300, lr=0.05, seed=0,
        ... )
        >>> round(float(posterior.draws()["chance"].mean()) * 20) / 20
        0.25
    """
    require_choice("covariance", covariance, ("diagonal", "full"))
    require_count("steps", steps)
    require_number("first_deviation", first_deviation)
    if covariance == "full" and not aligned:
        raise UsageError("vanilla DPVI has a diagonal covariance. Leave one of the two out.")
    if not isinstance(data, tuple | list):
        raise UsageError("data must be a list of tensors, such as [x, y]")
    rows, account = count_examples(columns := tuple(data)), NamedAccount.of(ledger, budget)
    model = _OwnModel(prior, log_likelihood, first_deviation, covariance == "full", aligned)
    owners = None if users is None else owners_of(users)
    if owners is not None and len(owners) != rows:
        raise UsageError(f"users has an id for {len(owners)} rows, and the data has {rows}.")
    exact = rows if owners is None else len(owners.unique())
    Schedule(exact, batch_size or 1, steps)  # which checks that a batch fits
    warn_if_seeded(seed, "seed")
    counted = counted_unless_seeded(exact, epsilon, noise_multiplier, seed)
    units = max(counted.noisy[0], batch_size or 1) if counted else exact
    plan = plan_run(
        Schedule(units, batch_size or min(units, _BATCH), steps),
        Clipping(clip),
        None,
        epsilon=epsilon,
        noise_multiplier=noise_multiplier,
        delta=delta_for(units) if delta is None else delta,
        users=None if owners is None else UserLevel.create(None, "users"),
        counted=counted,
    )
    model.to(columns[0].device)
    optimizer = ElboAscent(model, partial(torch.optim.Adam, lr=lr), units, steps, seed or 0)
    engine = checked_engine("one_pass", model, optimizer, model.loss, None, None)
    gradient = PrivateGradient(engine, plan, None, seed, 2 * _BATCH, owners)
    private = PrivateTraining(gradient, optimizer, Limit(2 * _BATCH))
    if account:
        account.reserve(entry_of(private.plan, "fit_posterior"))
    VariationalFit(private, lambda done: 1.0).fit(lambda rows: (take(columns, rows), rows))
    posterior = Posterior(model, model.named, private.epsilon())
    posterior.warn_unless_converged()
    return posterior
