"""Training on the public data: a phase before the private steps, and a share in each of them."""

from dataclasses import replace

import torch

from dpkfc.data import Data
from dpkfc.data.public import PublicProbes
from dpkfc.engine.batches import device_of
from dpkfc.engine.ranks import Ranks
from dpkfc.errors import UsageError
from dpkfc.experiment.assembly.objective import build_loss, evaluator_of
from dpkfc.experiment.assembly.steps import build_lr_schedule
from dpkfc.experiment.config.schema import Config
from dpkfc.models.features import Features
from dpkfc.privacy.schedule import Schedule
from dpkfc.privacy.streams import Streams
from dpkfc.releases.sgd.continual import Patience, reset_moments
from dpkfc.terminal import say
from dpkfc.training.gradient import PlainGradient
from dpkfc.training.loop import train
from dpkfc.training.physical import Limit
from dpkfc.training.steps import Training

_WATCHED = 0.1  # the share of the public rows whose loss patience follows


def public_rows(config: Config, private: Data, features: Features | None = None) -> Data:
    """Prepare the public rows for training. `test` has those that patience follows."""
    assert private.public
    public = PublicProbes(private.public, private).for_training()
    if config.public_phase.steps and config.public_phase.patience:
        kept, watched = public.train.hold_out(
            _WATCHED, config.split_seed, "patience", by_position=True
        )
        if not (len(kept) and len(watched)):
            raise UsageError("public_phase.patience needs more public rows. Set it to null.")
        public = replace(public, train=kept, test=watched)
    return features.of(public) if features else public


def run_public_phase(config: Config, training: Training, public: Data, steps: int) -> None:
    """Train on public rows with `training`'s own optimizer, so that its moments carry over."""
    phase, model, score = config.public_phase, training.model, evaluator_of(config, public)
    schedule = Schedule(len(public.train), min(phase.batch_size, len(public.train)), steps)
    streams = Streams.create(config.seed).branch("public phase")
    gradient = PlainGradient(model, build_loss(config, public), schedule, streams, score.autocast)
    plain = Training(gradient, training.optimizer, Limit(config.physical_batch_size))
    fetch, watched = (public.fetcher(x, device_of(model)) for x in (public.train, public.test))
    rows = torch.arange(len(public.test))
    patience = Patience(plain, lambda: score(model, watched, rows)["loss"], phase.patience)
    rates = [phase.lr * (rate / float(config.lr)) for rate in training.base_rates]
    lr_schedule = build_lr_schedule(config, "constant" if phase.patience else None)
    train(plain, fetch, rates, lr_schedule, after_step=patience)
    reset_moments(training.optimizer, phase.reset)
    if Ranks.current().leads:
        say(f"public phase: {plain.steps_taken} steps on {len(public.train)} rows")
