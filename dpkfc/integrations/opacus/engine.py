"""`PrivacyEngine`."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, get_args

import torch
from torch import nn
from torch.utils import data

from dpkfc.checks import require_choice, require_count, require_number
from dpkfc.engine.batches import Batch
from dpkfc.engine.ranks import Ranks
from dpkfc.engine.views import PLAIN
from dpkfc.errors import UsageError
from dpkfc.integrations.opacus.accountant import Accountant
from dpkfc.integrations.opacus.hook import Hook
from dpkfc.integrations.opacus.lending import adopt, is_poisson
from dpkfc.integrations.opacus.steps import Steps, clipping_for
from dpkfc.integrations.opacus.validator import ModuleValidator
from dpkfc.integrations.opacus.wrappers import DPOptimizer, GradSampleModule
from dpkfc.precondition.base import Preconditioner
from dpkfc.privacy import accounting
from dpkfc.privacy.counting import delta_for_stated
from dpkfc.privacy.ledger.named import NamedAccount
from dpkfc.privacy.plan import require_delta
from dpkfc.privacy.schedule import Schedule
from dpkfc.training.loader import PrivateLoader, options_of
from dpkfc.training.optimizers import views_of
from dpkfc.training.planning import Auto, Planner, plan_run, warn_if_seeded
from dpkfc.training.steps import only_optimized, require_own_parameters
from dpkfc.training.user_loop import LoopGradient

_ENDLESS = 2**40  # steps; make_private is not told how long it will run
_SAVED = ("optimizer", "noise_scheduler", "grad_clip_scheduler")


@dataclass(frozen=True)
class _OnceAnEpoch(Schedule):
    """Opacus's rate, at which a row is drawn once on average in an epoch of `length` batches."""

    length: int
    own_rate: float | None = None  # of a loader that samples already

    @property
    def rate(self) -> float:
        return self.own_rate or 1 / self.length

    @classmethod
    def of(cls, loader: data.DataLoader[Any], epochs: int | None) -> "_OnceAnEpoch":
        size, length = _size_and_length(loader)
        rate = loader.batch_sampler.sample_rate if is_poisson(loader) else None  # type: ignore[union-attr]
        batch = max(1, int(size * rate)) if rate else size // length
        return cls(size, batch, epochs * length if epochs else _ENDLESS, length, rate)


class PrivacyEngine:
    """Makes a training loop private, with the arguments and results of Opacus's class.

    Args:
        accountant: "pld", "prv" or "rdp".
        secure_mode: refuse a `noise_generator`. Without one, noise is always cryptographic.
        ledger: the name of an account in the ledger, to which each step is charged beforehand.
        budget: the epsilon that all runs on that account may spend together.

    Example:
        >>> import torch
        >>> from torch.utils.data import DataLoader, TensorDataset
        >>> from dpkfc.integrations.opacus import PrivacyEngine
        >>> rows = TensorDataset(torch.randn(200, 4), torch.randint(2, (200,)))
        >>> engine, model = PrivacyEngine(), torch.nn.Linear(4, 2)
        >>> model, optimizer, loader = engine.make_private(
        ...     module=model,
        ...     optimizer=torch.optim.SGD(model.parameters(), lr=0.5),
        ...     data_loader=DataLoader(rows, batch_size=100),
        ...     noise_multiplier=4.0,
        ...     max_grad_norm=1.0,
        ... )
        >>> for x, y in loader:
        ...     optimizer.zero_grad()
        ...     torch.nn.functional.cross_entropy(model(x), y).backward()
        ...     optimizer.step()
        >>> engine.get_epsilon(1e-5) < 1
        True
    """

    def __init__(
        self,
        *,
        accountant: accounting.Accountant = "pld",
        secure_mode: bool = False,
        ledger: str | None = None,
        budget: float | None = None,
    ) -> None:
        require_choice("accountant", accountant, get_args(accounting.Accountant))
        self.accountant, self.secure_mode = Accountant(accountant), secure_mode
        self._account = NamedAccount.of(ledger, budget)

    def make_private(
        self,
        *,
        module: nn.Module,
        optimizer: torch.optim.Optimizer,
        data_loader: data.DataLoader[Any],
        noise_multiplier: float,
        max_grad_norm: float | list[float],
        criterion: Any = None,
        batch_first: bool = True,
        loss_reduction: str = "mean",
        poisson_sampling: bool = True,
        clipping: str = "flat",
        noise_generator: torch.Generator | None = None,
        grad_sample_mode: str = "hooks",
        wrap_model: bool = True,
        rand_on_empty: bool = False,
        preconditioner: Preconditioner | None = None,
        target_delta: float | None = None,
    ) -> tuple[Any, ...]:
        """Return the model, the optimizer and the loader to train with.

        With `grad_sample_mode="ghost"` the criterion comes before the loader. `preconditioner`,
        such as `dpkfc.Kfac(dpkfc.PinkNoise((1, 28, 28)))`, turns on DP-KFC. `target_delta` is the
        delta of the ledger's entries.
        """
        module, optimizer = _unwrapped(module, optimizer)
        require_choice("loss_reduction", loss_reduction, ("mean", "sum"))
        _refuse_unsupported(batch_first, clipping, max_grad_norm, optimizer)
        require_own_parameters(module, optimizer)
        ModuleValidator.validate(module, strict=True)
        schedule, hook = _OnceAnEpoch.of(data_loader, None), Hook(module)
        size, length = schedule.dataset_size, schedule.length
        plan = plan_run(
            schedule,
            clipping_for(module, optimizer, max_grad_norm),
            preconditioner,
            epsilon=None,
            noise_multiplier=noise_multiplier,
            delta=target_delta or delta_for_stated(size),
        )

        @contextlib.contextmanager
        def scope() -> Iterator[None]:
            with only_optimized(module, optimizer), hook.open():
                yield

        seed, is_mean = self._seed(noise_generator), loss_reduction == "mean"
        gradient = LoopGradient(module, plan, preconditioner, seed, is_mean, scope)
        self.accountant.gradients.append(gradient)
        batches = (
            None if poisson_sampling or is_poisson(data_loader) else _fixed_batches(data_loader)
        )
        settings = noise_multiplier, max_grad_norm, length, batches, self._account, hook
        steps = Steps(module, optimizer, gradient, self.accountant, *settings)
        options: dict[str, Any] = options_of(data_loader) | {
            "lend": steps.lend,
            "on_leaving": steps.warn_of_untaken,
        }
        loader = PrivateLoader(data_loader.dataset, steps, lambda: length, **options)
        vars(loader.batch_sampler)["batch_size"] = data_loader.batch_size or schedule.batch_size
        hook.install(steps.call)
        adopt(data_loader, loader, module)
        criteria = [criterion or nn.CrossEntropyLoss()] if "ghost" in grad_sample_mode else []
        return GradSampleModule(module, steps), DPOptimizer(steps), *criteria, loader

    def make_private_with_epsilon(
        self,
        *,
        module: nn.Module,
        optimizer: torch.optim.Optimizer,
        data_loader: data.DataLoader[Any],
        target_epsilon: float,
        target_delta: float,
        epochs: int,
        max_grad_norm: float | list[float] | Auto,
        lr: Auto | None = None,
        example: tuple[Batch, Batch] | None = None,
        epsilon_tolerance: float | None = None,
        alphas: object = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        """Like `make_private`, with the noise at which so many epochs spend `target_epsilon`.

        A step after those epochs raises an error. `max_grad_norm="auto"`, `lr="auto"` and `example`
        work as in `dpkfc.make_private`.
        """
        require_number("target_epsilon", target_epsilon)
        require_delta(target_delta)
        require_count("epochs", epochs)
        if earlier := len(self.accountant):
            warnings.warn(
                "this engine has taken steps already, and target_epsilon adds to theirs",
                stacklevel=2,
            )
        module, optimizer = _unwrapped(module, optimizer)
        schedule = _OnceAnEpoch.of(data_loader, epochs)
        if not (options.get("poisson_sampling", True) or is_poisson(data_loader)):
            size = schedule.dataset_size  # an epoch is then one sum over all rows
            schedule = _OnceAnEpoch(size, size, epochs, 1)
            if lr:
                raise UsageError("lr='auto' needs Poisson batches. Leave poisson_sampling out.")
        planner = Planner(module, optimizer, options.get("preconditioner"), example)
        norm = planner.clip(max_grad_norm)
        plan = plan_run(
            schedule,
            clipping_for(module, optimizer, norm),
            planner.preconditioner,
            epsilon=target_epsilon,
            noise_multiplier=None,
            delta=target_delta,
            accountant=self.accountant.mechanism(),
        )
        options |= {"module": module, "optimizer": optimizer, "max_grad_norm": norm}
        options["noise_multiplier"] = plan.noise_multiplier
        options["preconditioner"] = planner.settle(plan, lr)
        results = self.make_private(data_loader=data_loader, target_delta=target_delta, **options)
        results[1]._steps.allowance = earlier + schedule.steps
        return results

    def get_epsilon(self, delta: float) -> float:
        """Compute the epsilon of all steps so far. It is infinite if there is no guarantee."""
        return self.accountant.get_epsilon(delta)

    def is_compatible(self, *, module: nn.Module, **unused: Any) -> bool:
        """Tell whether `ModuleValidator` accepts a model."""
        return ModuleValidator.is_valid(module)

    def validate(self, *, module: nn.Module, **unused: Any) -> None:
        """Raise unless `ModuleValidator` accepts a model."""
        ModuleValidator.validate(module, strict=True)

    @classmethod
    def get_compatible_module(cls, module: nn.Module) -> nn.Module:
        """Return `ModuleValidator`'s fixed copy of a model."""
        return ModuleValidator.fix_and_validate(module)

    def save_checkpoint(
        self,
        *,
        path: Any,
        module: nn.Module,
        checkpoint_dict: dict[str, Any] | None = None,
        module_state_dict_kwargs: dict[str, Any] | None = None,
        torch_save_kwargs: dict[str, Any] | None = None,
        **parts: Any,
    ) -> None:
        """Save the model and the steps spent.

        It also takes an `optimizer`, a `noise_scheduler` and a `grad_clip_scheduler`.
        """
        state = {f"{name}_state_dict": part.state_dict() for name, part in _parts(parts)}
        state["module_state_dict"] = module.state_dict(**module_state_dict_kwargs or {})
        state["privacy_accountant_state_dict"] = self.accountant.state_dict()
        if optimizer := parts.get("optimizer"):  # its schedulers go on from these
            state["privacy_settings"] = optimizer.noise_multiplier, optimizer.max_grad_norm
        torch.save((checkpoint_dict or {}) | state, path, **torch_save_kwargs or {})

    def load_checkpoint(
        self,
        *,
        path: Any,
        module: nn.Module,
        module_load_dict_kwargs: dict[str, Any] | None = None,
        torch_load_kwargs: dict[str, Any] | None = None,
        **parts: Any,
    ) -> dict[str, Any]:
        """Load what `save_checkpoint` or Opacus saved, and return the checkpoint's contents."""
        state = torch.load(path, **torch_load_kwargs or {})
        module.load_state_dict(state["module_state_dict"], **module_load_dict_kwargs or {})
        self.accountant.load_state_dict(state["privacy_accountant_state_dict"])
        for name, part in _parts(parts):
            if f"{name}_state_dict" not in state:
                raise UsageError(f"this checkpoint was saved without its {name}. Leave that out.")
            part.load_state_dict(state[f"{name}_state_dict"])
        if (optimizer := parts.get("optimizer")) and "privacy_settings" in state:
            noise, norm = state["privacy_settings"]
            optimizer.noise_multiplier = (
                noise if parts.get("noise_scheduler") else optimizer.noise_multiplier
            )
            optimizer.max_grad_norm = (
                norm if parts.get("grad_clip_scheduler") else optimizer.max_grad_norm
            )
        return state

    def _seed(self, generator: torch.Generator | None) -> int | None:
        if generator is None:
            return None
        if self.secure_mode or self._account:
            raise UsageError("a noise_generator cannot be used with secure_mode or a ledger")
        warn_if_seeded(generator, "noise_generator")
        return int(torch.randint(2**62, (), generator=generator, device=generator.device))


def _parts(parts: dict[str, Any]) -> list[tuple[str, Any]]:
    if unknown := parts.keys() - {*_SAVED}:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    return [(name, part) for name, part in parts.items() if part is not None]


def _unwrapped(module: Any, optimizer: Any) -> tuple[nn.Module, torch.optim.Optimizer]:
    """The ranks add up their clipped sums themselves, so a parallel wrapper has nothing to do."""
    if hasattr(type(module), "to_standard_module"):  # ours, or Opacus's
        module = module.to_standard_module()
    if type(module).__name__.endswith(("DistributedDataParallel", "FabricModule")):
        module = module.module
    Hook.remove_from(module)
    return module, getattr(optimizer, "original_optimizer", optimizer)


def _refuse_unsupported(batch_first: bool, clipping: str, norm: object, optimizer: Any) -> None:
    if clipping == "adaptive":
        raise UsageError(
            "clipping='adaptive' releases counts that Opacus does not account for. Use a scheduler "
            "such as ExponentialGradClip."
        )
    require_choice("clipping", clipping, ("flat", "per_layer"))
    if (clipping == "per_layer") != isinstance(norm, list | tuple):
        raise UsageError("max_grad_norm is a list with clipping='per_layer', and else one number")
    if not batch_first:
        raise UsageError(
            "batch_first=False is not supported. Transpose inside the model's forward."
        )
    if views_of(optimizer) != PLAIN:
        raise UsageError(
            "this optimizer takes several passes a step. Use dpkfc.make_private for it."
        )


def _size_and_length(loader: data.DataLoader[Any]) -> tuple[int, int]:
    """The rows, and the batches of an epoch. Any sampler that favours some rows is refused."""
    dataset: Any = loader.dataset
    if (
        isinstance(loader, PrivateLoader)
        or is_poisson(loader)
        or hasattr(loader.batch_sampler, "draws")
    ):
        return len(dataset), len(loader)
    if isinstance(dataset, data.IterableDataset):
        raise UsageError("an IterableDataset cannot be sampled. Use a data set with __getitem__.")
    sampler: Any = getattr(loader.batch_sampler, "sampler", None)
    kinds = data.SequentialSampler, data.RandomSampler, data.DistributedSampler
    is_plain = type(loader.batch_sampler) is data.BatchSampler and type(sampler) in kinds
    shares = getattr(sampler, "num_replicas", 1)
    if (
        not is_plain
        or getattr(sampler, "replacement", False)
        or abs(len(sampler) * shares - len(dataset)) >= shares
    ):
        kind = type(
            sampler if type(loader.batch_sampler) is data.BatchSampler else loader.batch_sampler
        )
        raise UsageError(
            f"the loader's {kind.__name__} does not read each row once an epoch, which the "
            "accounting needs. Use a plain or shuffled loader. To train on some of the rows, "
            "wrap the data set in torch.utils.data.Subset, and to weigh rows, weigh their losses."
        )
    if not len(loader):
        raise UsageError("the loader has no batch. Lower its batch_size, or set drop_last=False.")
    return len(dataset), len(loader)


def _fixed_batches(loader: data.DataLoader[Any]) -> Iterable[list[int]]:
    if Ranks.current().size > 1 or isinstance(loader, PrivateLoader):
        raise UsageError("poisson_sampling=False needs one process and a loader of your own")
    warnings.warn(
        "poisson_sampling=False gets no credit for sampling, so each epoch is charged as one noisy "
        "sum over all rows, for neighbours in which one row's gradient is zero. Opacus's smaller "
        "epsilon for such batches is not proven.",
        stacklevel=3,
    )
    assert loader.batch_sampler
    return loader.batch_sampler
