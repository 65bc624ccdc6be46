"""Hugging Face's `Trainer`, with private steps."""

import contextlib
import copy
import math
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset
from transformers import Trainer, TrainerCallback, TrainingArguments, get_scheduler
from transformers.trainer_utils import get_last_checkpoint

from dpkfc.engine.batches import Batch, device_of, to_device
from dpkfc.engine.clipping import Clipping
from dpkfc.errors import UsageError
from dpkfc.files import read_versioned, write_json, write_text
from dpkfc.integrations.writing import (
    has_raw_rows,
    has_usual_loss_on_texts,
    padded,
    texts_of,
    tokenized,
    writing_engine,
)
from dpkfc.precondition.base import Preconditioner
from dpkfc.privacy.accounting import Accountant
from dpkfc.privacy.counting import USUAL_DELTA, Count, delta_for
from dpkfc.privacy.ledger.journal import Journal
from dpkfc.privacy.ledger.named import Charges, NamedAccount, entry_of
from dpkfc.privacy.schedule import Schedule
from dpkfc.privacy.statement import statement
from dpkfc.privacy.streams import Streams
from dpkfc.training.loader import Draw, PrivateLoader, options_of
from dpkfc.training.loop import LrSchedule
from dpkfc.training.optimizers import announce_noise
from dpkfc.training.planning import Auto, Planner, counted_unless_seeded, plan_run, warn_if_seeded
from dpkfc.training.private import PrivateGradient
from dpkfc.training.spending import warn_of_lost_steps
from dpkfc.training.steps import only_optimized
from dpkfc.training.user_loop import LoopGradient
from dpkfc.version import __version__
from dpkfc.waiting import doing

__all__ = ["PrivateTrainer"]

_FILE, _VERSION = "privacy.json", 2


class PrivateTrainer(Trainer):
    """A `Trainer` whose weights are differentially private. It takes `Trainer`'s arguments too.

    The expected batch is per_device_train_batch_size x gradient_accumulation_steps x processes, and
    the first of those is the most examples in memory. The sampling rate and the length of an epoch
    follow from a noisy count of the rows.

    A causal language model also takes the raw rows of `dataset=text`, with its tokenizer as
    `processing_class`. For TRL, derive a class from this one and then `SFTTrainer`.

    Args:
        epsilon: the budget for the whole run. Give this or `noise_multiplier`.
        delta: the chance that the bound fails. None follows the noisy count of the rows.
        clip: the bound on each example's gradient norm. None takes `args.max_grad_norm`, and
            "auto" follows the rule of `make_private`.
        lr: "auto" replaces `args.learning_rate` by that rule's rate.
        example: a few public or made-up `(inputs, targets)`, as that rule's probes if there is no
            preconditioner.
        preconditioner: such as `dpkfc.Kfac(dpkfc.RandomTokens(...))`. None gives DP-SGD.
        log_unprotected_loss: log the training loss, which has no noise.
        ledger: the name of an account in the ledger, which the run is charged to beforehand.
        budget: the epsilon that all runs on that account may spend together.
        noise_seed: makes the noise reproducible, so it is for experiments only.
    """

    model: Any
    optimizer: Any
    train_dataset: Any

    def __init__(
        self,
        model: Any = None,
        args: TrainingArguments | None = None,
        *arguments: Any,
        epsilon: float | None = None,
        noise_multiplier: float | None = None,
        delta: float | None = None,
        clip: float | Auto | None = None,
        lr: Auto | None = None,
        example: tuple[Batch, Batch] | None = None,
        accountant: Accountant = "pld",
        preconditioner: Preconditioner | None = None,
        log_unprotected_loss: bool = False,
        ledger: str | None = None,
        budget: float | None = None,
        noise_seed: int | None = None,
        **options: Any,
    ) -> None:
        args = copy.copy(args or TrainingArguments("tmp_trainer"))
        _refuse_unsupported(args, options)
        batch_size = (
            args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
        )
        clip = args.max_grad_norm if clip is None else clip
        args.gradient_accumulation_steps, args.max_grad_norm = 1, 0.0  # both happen in our step
        super().__init__(model, args, *arguments, **options)
        dataset = self.train_dataset
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
            raise UsageError(
                "PrivateTrainer samples rows, so it needs a train_dataset with a length"
            )
        Schedule(len(dataset), batch_size, 1)  # which checks that a batch fits
        if has_raw_rows(self):
            self.train_dataset, self.data_collator = tokenized(self, dataset), padded
            if self.eval_dataset is not None:
                self.eval_dataset = tokenized(self, self.eval_dataset)
        if lr or clip == "auto":
            self.create_optimizer()
        warn_if_seeded(noise_seed, "noise_seed")
        planner = Planner(self.model, self.optimizer, preconditioner, example)
        stated_steps, clipping = args.max_steps, Clipping(planner.clip(clip))
        account, journal = NamedAccount.of(ledger, budget), partial(_journal, self._home)

        def follow(counted: Count | None) -> None:
            """Plan the run by a count: a new one, or that of a run that it resumes."""
            units = max(counted.noisy[0], batch_size) if counted else len(dataset)
            self._epoch_length = Schedule(units, batch_size, 1).batches_an_epoch
            if stated_steps <= 0:
                args.max_steps = math.ceil(args.num_train_epochs * self._epoch_length)
            usual_delta = delta_for(units) if counted else USUAL_DELTA
            self.plan = plan_run(
                Schedule(units, batch_size, args.max_steps),
                clipping,
                preconditioner,
                epsilon=epsilon,
                noise_multiplier=noise_multiplier,
                delta=usual_delta if delta is None else delta,
                accountant=accountant,
                counted=counted,
            )
            settled = planner.settle(self.plan, lr, _lr_schedule(args) if lr else lambda done: 1.0)
            if lr:
                args.learning_rate = self.optimizer.param_groups[0]["lr"]
            self._writes = has_usual_loss_on_texts(self) and not log_unprotected_loss
            self.gradient: PrivateGradient = (
                PrivateGradient(writing_engine(self), self.plan, settled, noise_seed, batch_size)
                if self._writes
                else LoopGradient(self.model, self.plan, settled, noise_seed, True, self._scope)
            )
            self._charges = Charges(self.plan, "PrivateTrainer", account, journal)
            self.gradient.charges = self._charges
            self.remove_callback(_AroundTheStep)
            self.add_callback(_AroundTheStep(self.gradient))

        self._follow, self._logs_loss, self._batches = (
            follow,
            log_unprotected_loss,
            iter(list[Any]()),
        )
        follow(counted_unless_seeded(len(dataset), epsilon, noise_multiplier, noise_seed))

    def epsilon(self, delta: float | None = None) -> float:
        """Compute the epsilon spent so far, which is infinite if there is no guarantee."""
        return self.gradient.epsilon(delta)

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        """Train until the budget is spent.

        Steps that a killed run took after its checkpoint stay spent.
        """
        if self._writes and not (self.gradient.steps_taken or has_usual_loss_on_texts(self)):
            self._follow(self.plan.counted)  # it was given another loss since it was made
        checkpoint = resume_from_checkpoint
        if checkpoint is True and not (checkpoint := get_last_checkpoint(self._home)):
            raise UsageError(f"{self._home} has no checkpoint to resume from")
        if checkpoint:
            self._resume(Path(checkpoint))
        elif self.gradient.steps_taken:
            raise UsageError(
                "this trainer has spent its steps. Resume from a checkpoint, or make another."
            )
        elif any(self._home.glob("privacy-*.json")):
            warnings.warn(
                f"{self._home} holds an earlier private run, and this one's epsilon adds to it. To "
                "go on with that run, pass resume_from_checkpoint=True.",
                stacklevel=2,
            )
        if self.gradient.steps_taken < self.args.max_steps:
            self._batches = iter(self._sampled_loader())
        output = super().train(checkpoint or None, *arguments, **options)
        if self._logs_loss:
            return output
        output.metrics.pop("train_loss", None)
        return output._replace(training_loss=math.nan)

    def get_train_dataloader(self) -> DataLoader[Any]:
        """Give `Trainer` an empty item for each step, which loads its own rows."""
        return DataLoader(range(self._epoch_length), collate_fn=lambda _: {})  # type: ignore[arg-type]

    def training_step(
        self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None
    ) -> Tensor:
        """Leave one sampled batch's clipped and noised gradient in the parameters."""
        gradient, total = self.gradient, torch.zeros((), device=self.args.device)
        if gradient.steps_taken >= self.args.max_steps:  # a killed run has taken them all
            self.control.should_training_stop = True
            return total
        self.model.train()
        if isinstance(gradient, LoopGradient):
            total += self._follow_the_loss(gradient)
        else:
            texts = texts_of(next(self._batches), len(gradient.rows()))
            with self._scope():
                if not gradient.steps_taken:  # a model that is refused then spends nothing
                    with doing("checking the model's gradients"):
                        gradient.engine.checked_for(
                            *(to_device(x, device_of(self.model)) for x in texts)
                        )
                gradient.backward([texts])
        announce_noise(getattr(self.optimizer, "optimizer", self.optimizer), gradient.variance)
        return total.nan_to_num()

    def _follow_the_loss(self, gradient: LoopGradient) -> Tensor:
        total = torch.zeros((), device=self.args.device)
        while not gradient.is_ready:
            batch = self._prepare_inputs(next(self._batches))
            assert gradient.draw
            if not (count := len(gradient.draw.rows)):
                gradient.skip()
                continue
            with self.compute_loss_context_manager():
                loss: Any = self.compute_loss(_Calling(self.model, gradient), batch)
            loss.backward()
            total += loss.detach() * count / self.plan.schedule.batch_size * self._logs_loss
        gradient.finish()
        return total

    def log(self, logs: dict[str, float], *arguments: Any, **options: Any) -> None:
        """Log the epsilon spent too, and the training loss only if that was asked for."""
        hidden = () if self._logs_loss else ("loss", "train_loss")
        if not self._logs_loss:  # SFTTrainer adds statistics of the training batches from here
            getattr(self, "_metrics", {}).get("train", {}).clear()
        kept = {key: value for key, value in logs.items() if key not in hidden}
        super().log(kept | {"epsilon": self.epsilon()}, *arguments, **options)

    def save_model(self, output_dir: str | None = None, *arguments: Any, **options: Any) -> None:
        """Save the model with its privacy statement, and with what a resumed run must know."""
        super().save_model(output_dir, *arguments, **options)
        if self.args.should_save:
            folder, gradient = Path(output_dir or self._home), self.gradient
            guarantee = self.plan.whole if gradient.has_guarantee else None
            unprotected = ["The training loss in the logs."] * self._logs_loss
            text = statement(
                guarantee,
                secure=gradient.streams.secure,
                probes=None,
                words=None,
                unprotected=unprotected,
                remarks=[f"It was trained by dpkfc {__version__}."],
            )
            write_text(folder / "privacy.md", text, "output_dir")
            state = {
                "run": self._charges.reservation,
                "settings": self.plan.settings(),
                "steps": gradient.steps_taken,
                "ledger": self._charges.account and self._charges.account.name,
                "count": self.plan.counted and self.plan.counted.noisy,
            }
            write_json(folder / _FILE, {"format_version": _VERSION, **state}, "output_dir")
            self._charges.give_back()

    @property
    def _home(self) -> Path:
        return Path(str(self.args.output_dir))

    def _scope(self) -> contextlib.AbstractContextManager[Any]:
        return only_optimized(self.model, self.optimizer)

    def _sampled_loader(self) -> DataLoader[Any]:
        usual = self._get_dataloader(self.train_dataset, "Training", 1)  # it drops unused columns
        # The engine cuts texts by their lengths, and for that needs them all.
        drawer, limit = (
            _Drawer(self.gradient),
            None if self._writes else self.args.per_device_train_batch_size,
        )
        return PrivateLoader(
            usual.dataset, drawer, lambda: self.args.max_steps, limit, **options_of(usual)
        )

    def _resume(self, checkpoint: Path) -> None:
        if not (checkpoint / _FILE).exists():
            raise UsageError(
                f"{checkpoint} has no {_FILE}, so what its weights have spent is unknown"
            )
        saved = read_versioned(checkpoint / _FILE, _VERSION)
        counted, noisy = self.plan.counted, saved.get("count")  # version 1 took it as public
        if counted and not self.gradient.steps_taken:
            self._follow(replace(counted, noisy=(*noisy,)) if noisy else None)
        if saved["settings"] != self.plan.settings():
            raise UsageError(
                f"{checkpoint} was saved under {saved['settings']}, not {self.plan.settings()}. "
                "Resume with the same data size, batch size, epochs and budget."
            )
        self._charges.give_back()
        journals = [_journal(home, saved["run"]) for home in (self._home, checkpoint.parent)]
        if not (counts := [count.steps for count in map(Journal.read, journals) if count]):
            raise UsageError(
                f"{journals[0].path} is missing, and it counts the run's steps. Restore it."
            )
        self.gradient.forfeit_until(max(saved["steps"], *counts))
        self._charges.reservation, self._charges.counted = saved["run"], self.gradient.steps_taken
        account = self._charges.account
        if account and saved.get("ledger", account.name) != account.name:
            entry = entry_of(self.plan, self._charges.who, saved["run"])
            self.gradient.ranks.from_leader(partial(account.reserve, entry))
        warn_of_lost_steps(self.gradient.steps_taken - saved["steps"])


def _journal(home: Path, reservation: str) -> Journal:
    return Journal(home / f"privacy-{reservation}.json", "output_dir")


def _lr_schedule(args: TrainingArguments) -> LrSchedule:
    """Read Trainer's schedule off a spare optimizer. One that follows a metric counts as flat."""
    spare, steps = torch.optim.SGD([torch.zeros(1)]), args.max_steps
    lengths = args.get_warmup_steps(steps), steps
    made = get_scheduler(args.lr_scheduler_type, spare, *lengths, args.lr_scheduler_kwargs)  # type: ignore[arg-type]
    factor = getattr(made, "lr_lambdas", [lambda step: 1.0])[0]
    return lambda done: factor(round(done * steps))


class _Calling(nn.Module):
    """The model, as `compute_loss` gets it."""

    def __init__(self, module: nn.Module, gradient: LoopGradient) -> None:
        super().__init__()
        self.module, self.forward = module, gradient.call

    def __getattr__(self, name: str) -> Any:
        module = super().__getattr__("module")
        return module if name == "module" else getattr(module, name)


class _Drawer:
    def __init__(self, gradient: PrivateGradient) -> None:
        self._gradient = gradient

    def hand_over(self, draw: Draw) -> None:
        if isinstance(self._gradient, LoopGradient):
            self._gradient.hand_over(draw)

    @property
    def streams(self) -> Streams:
        return self._gradient.streams

    def draws(self) -> Iterator[Draw]:
        steps = range(self._gradient.steps_taken, self._gradient.schedule.steps)
        return (Draw(step, self._gradient.rows(step)) for step in steps)

    def end_pass(self) -> None:
        pass


class _AroundTheStep(TrainerCallback):
    """Marks the optimizer's step as the private one, and ends the run with the budget."""

    def __init__(self, gradient: PrivateGradient) -> None:
        self._gradient, self._stack = gradient, contextlib.ExitStack()

    def on_pre_optimizer_step(self, *arguments: Any, **options: Any) -> None:
        self._stack.enter_context(self._gradient.updating())

    def on_optimizer_step(self, *arguments: Any, **options: Any) -> None:
        self._stack.close()

    def on_step_end(self, args: Any, state: Any, control: Any, **options: Any) -> None:
        if self._gradient.steps_taken >= self._gradient.schedule.steps:
            control.should_training_stop = True
            control.should_save |= args.save_strategy != "no"


def _refuse_unsupported(args: TrainingArguments, options: dict[str, Any]) -> None:
    reasons = {
        "fp16=True scales the loss by what the private gradients were. Use bf16=True": args.fp16,
        "label_smoothing_factor divides by a private count. Pass a compute_loss_func that calls "
        "cross_entropy with label_smoothing": args.label_smoothing_factor,
        "auto_find_batch_size would change the sampling rate": args.auto_find_batch_size,
        "deepspeed and fsdp share gradients before they are clipped. Leave them out": args.deepspeed
        or args.fsdp,
        "DataParallel shares gradients before they are clipped. Start one process for each GPU "
        "with torchrun, or set CUDA_VISIBLE_DEVICES": args.n_gpu > 1,
        "packing and padding_free put several examples into one row, which is clipped as one. "
        "Leave them out": getattr(args, "packing", False) or getattr(args, "padding_free", False),
        "model_init makes a new model for each run. Pass model": options.get("model_init"),
    }
    if reason := next((text for text, applies in reasons.items() if applies), None):
        raise UsageError(f"{reason}.")
