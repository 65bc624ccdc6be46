"""What an audit may do with the run that it attacks."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from dpkfc.data import Data, Split
from dpkfc.data.edits import Edit
from dpkfc.engine.batches import Fetch, LossFn
from dpkfc.precondition.probes import ProbeSource
from dpkfc.privacy.streams import Streams
from dpkfc.training.objectives import Objective
from dpkfc.training.steps import Training


class Target(Protocol):
    """The configured run. `training` has not begun, and `loss` is what it minimises."""

    seed: int
    delta: float
    release: bool
    batch_size: int | None
    device: torch.device
    data: Data
    objective: Objective
    loss: LossFn
    training: Training
    home: Path  # for the audit's own files

    def anew(self, loss_fn: LossFn, streams: Streams, edit: Edit | None = None) -> Training:
        """Build the training again on the same model, and with `edit` on other data."""

    def probes(self, kind: str) -> ProbeSource:
        """Make a registered source of inputs for the trained part of the model."""

    def prepare(self) -> Fetch:
        """Do what comes before the first private step, and return the training rows."""

    def fit(self, training: Training, fetch: Fetch) -> None:
        """Train in memory, with the configured learning rate."""

    def table(self, user: str | None) -> tuple[list[dict[str, object]], list[int]]:
        """Read the cells of each row of the user's table, and a number for each row's unit."""

    def model(self, role: str, edit: Edit | None, path: Path | None = None) -> Any:
        """Plan a shadow model, which is an ordinary run with a `folder`, on changed rows."""

    def twin(self, role: str, edit: Edit | None) -> Any:
        """Plan the same shadow model without privacy."""

    def module(self, model: Any) -> nn.Module:
        """Load a finished model. None gives the untrained one."""

    def releases(self, runs: Sequence[tuple[str, Path]], roles_epsilon: float | None) -> list[Any]:
        """Plan shadow models as releases, each by its role and its file, in a ledger apart.

        With `roles_epsilon`, each reuses the roles of a run at that epsilon, which is trained now.
        """

    def shared(self, model: Any) -> dict[str, bytes]:
        """Read all that may leave of a finished model, by file. `movement` has its tensors."""

    def train(self, models: Sequence[Any]) -> None:
        """Train those of the models that are not yet finished."""

    def losses(self, model: Any, examples: Split) -> Tensor:
        """Compute a finished model's loss on each example."""

    def answers(self, model: Any, questions: Split) -> dict[str, Tensor]:
        """Score a finished model's answer to each question. None gives the untrained model's."""

    def movement(self, model: Any) -> dict[str, Tensor]:
        """Describe by name all that a finished model shows: its weights' moves and its schema."""


def confidences(losses: Tensor) -> Tensor:
    """Compute ln(p / (1 - p)), where p = exp(-loss) is the chance given to each target."""
    loss = losses.cpu().nan_to_num(1e9, 1e9).clamp(min=1e-17)
    return -loss - (-loss).expm1().neg().log()


def results(models: Sequence[Any]) -> list[dict[str, Any]]:
    """Read the models' results."""
    return [model.folder.result() or {} for model in models]


def claim_of(models: Sequence[Any]) -> float | None:
    """Find the highest epsilon that the models claim, or None if one has no guarantee."""
    spent = [result["epsilon"] for result in results(models)]
    return None if None in spent else float(max(spent))
