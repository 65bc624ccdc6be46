"""Train in memory and leave no run folder, for tasks that study training."""

from collections.abc import Callable
from dataclasses import dataclass

from dpkfc.config.schema import Config
from dpkfc.parts.assemble import learning_rate
from dpkfc.training.loop import train
from dpkfc.training.steps import Fetch, Training


@dataclass(frozen=True)
class _AtEvaluations:
    training: Training
    period: int
    look: Callable[[], None]

    def before_step(self) -> None:
        pass

    def after_step(self) -> None:
        taken = self.training.steps_taken
        if taken % self.period == 0 or taken == self.training.steps:
            self.look()


def rehearse(config: Config, training: Training, fetch: Fetch, look: Callable[[], None]) -> None:
    """Calls `look` wherever a run would evaluate."""
    listener = _AtEvaluations(training, training.schedule.steps_in(config.eval_epochs), look)
    train(training, fetch, learning_rate(config, training), config.lr_schedule, listener)
