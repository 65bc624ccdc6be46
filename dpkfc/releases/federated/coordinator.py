"""The coordinator's side: a step's gradient is the mean of what the sites answer."""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dpkfc.engine.batches import Batch, Fetch, trainable_parameters
from dpkfc.engine.views import View
from dpkfc.errors import UsageError
from dpkfc.privacy.plan import PrivacyPlan
from dpkfc.releases.federated.options import Sites
from dpkfc.releases.federated.site import REFUSALS, Site
from dpkfc.releases.federated.wire import Letter, packed, unpacked
from dpkfc.training.gradient import Batches, Gradient
from dpkfc.training.recalibration import Question
from dpkfc.training.refresh import Preconditioning
from dpkfc.training.unaccounted import permitted


class Federation(ABC):
    """The sites of a run.

    Attributes:
        divisors: by each site's name, what it divides its sums by. That is its weight in the mean.
        terms: the hash that its sites expect in a request.
        keeps_own_ledgers: whether the sites outlive the coordinator's process.
    """

    divisors: Mapping[str, int]
    terms = ""
    keeps_own_ledgers = True

    @abstractmethod
    def exchange(
        self, request: bytes, names: Sequence[str], fetch: Fetch | None
    ) -> dict[str, bytes]:
        """Send a request to some sites, and return the answers of those that gave one."""

    def state_dict(self) -> dict[str, Any]:
        """Return what the coordinator has to keep for the sites."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Take that up again."""

    def finish(self, model: nn.Module) -> None:  # noqa: B027
        """Give the sites the final weights."""


class Simulation(Federation):
    """Sites in this process, which share the coordinator's model. `rows` are those of each."""

    keeps_own_ledgers = False

    def __init__(self, sites: Mapping[str, Site], rows: Mapping[str, Tensor]) -> None:
        self._sites, self._rows = sites, rows
        plans: dict[str, Any] = {name: site.training.plan for name, site in sites.items()}
        self.divisors = {name: plan.divisor for name, plan in plans.items()}

    def exchange(
        self, request: bytes, names: Sequence[str], fetch: Fetch | None
    ) -> dict[str, bytes]:
        assert fetch is not None
        own = {name: partial(_fetch_among, fetch, self._rows[name]) for name in names}
        return {name: self._sites[name].answer(request, own[name]) for name in names}

    def state_dict(self) -> dict[str, Any]:
        shared = {"estimate": None, "period": None}  # the coordinator keeps the one preconditioner
        return {name: site.training.state_dict() | shared for name, site in self._sites.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, site in self._sites.items():
            site.training.load_state_dict(state[name])


def _fetch_among(fetch: Fetch, rows: Tensor, places: Tensor) -> tuple[Batch, Batch]:
    return fetch(rows[places])


class FederatedGradient(Gradient):
    """Sends the trainable weights to the sites, and leaves the mean of their answers in `.grad`.

    Each site's plan differs from `plan` only in its size, so the guarantee is the same for all.
    """

    plan: PrivacyPlan

    def __init__(
        self,
        model: nn.Module,
        plan: PrivacyPlan,
        federation: Federation,
        preconditioning: Preconditioning,
        options: Sites,
        seed: int,
    ) -> None:
        super().__init__(model, plan.schedule, seed)
        self.plan, self.preconditioning = plan, preconditioning
        self.federation, self._options = federation, options
        self._notes = {"total_bytes_down": 0.0, "total_bytes_up": 0.0}
        count = len(federation.divisors)
        if (asked := options.per_round or count) > count:
            raise UsageError(f"sites.per_round={asked} is more than the {count} sites. Lower it.")
        self.variance = plan.noise_variance / plan.divisor**2 * count**2 / asked

    @property
    def has_guarantee(self) -> bool:
        return self.plan.noise_multiplier > 0

    @property
    def made_release(self) -> bool:
        return self.federation.keeps_own_ledgers  # each round is then spent for good

    def rows(self, step: int | None = None) -> Tensor:
        return torch.zeros(0, dtype=torch.int64)

    def notes(self) -> dict[str, float]:
        return {name: int(count) for name, count in self._notes.items()}

    @contextmanager
    def updating(self) -> Iterator[None]:
        with permitted(), self.preconditioning.updating():
            yield

    def forfeit_until(self, step: int) -> None:
        if not self.federation.keeps_own_ledgers:  # or a site repeats its last answer for free
            super().forfeit_until(step)

    def state_dict(self) -> dict[str, Any]:
        own = {"notes": self._notes, "sites": self.federation.state_dict()}
        return super().state_dict() | self.preconditioning.state_dict() | own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.preconditioning.load_state_dict(state)
        self.federation.load_state_dict(state["sites"])
        self._notes = state["notes"]

    def ask(self, question: Question, fetch: Fetch) -> tuple[Tensor, float] | None:
        """Add up all sites' noisy sums for a calibration, at the present weights."""
        assert self.plan.calibration
        names, values = sorted(self.federation.divisors), {"sum": question.number}
        numbers = packed([*trainable_parameters(self.model).values(), *question[1:]], 32)
        request = Letter("calibrate", values | {"terms": self.federation.terms}, numbers)
        replies = self.federation.exchange(request.encoded(), names, fetch)
        like = question.shift.new_zeros(len(question.shift), len(question.weights))
        wanted = Letter("sum", values), [like], 32, "the calibration"
        sums = [x[0] for name in names if (x := _read(name, replies.get(name), *wanted))]
        noise = self.plan.calibration.noise_multiplier * math.sqrt(len(sums))
        return (torch.stack(sums).sum(0), noise) if sums else None

    def _gradients(
        self, batches: Batches, views: Sequence[View], fetch: Fetch | None, sizes: Tensor | None
    ) -> dict[str, Tensor]:
        federation, number = self.federation, self.steps_taken
        parameters: dict[str, Any] = trainable_parameters(self.model)
        weights = [p.detach().clone() for p in parameters.values()]
        if not all(x.isfinite().all() for x in weights):
            raise UsageError("training has diverged. Lower lr.")
        if self.preconditioning.maps_updates:
            self.preconditioning.before(number, None)
        values = {"round": number, "terms": federation.terms}
        request = Letter("round", values, packed(weights, self._options.bits)).encoded()
        try:
            replies = federation.exchange(request, asked := self._asked(), fetch)
            if not replies and (others := sorted(federation.divisors.keys() - asked)):
                replies, asked = federation.exchange(request, others, fetch), asked + others
        finally:
            with torch.no_grad():  # simulated sites have rounded them
                torch._foreach_copy_([*parameters.values()], weights)
        totals, divisor, answered = [torch.zeros_like(x) for x in weights], 0, 0
        wanted = Letter("gradient", {"round": number}), weights, self._options.bits
        for name in asked:
            if gradients := _read(name, replies.get(name), *wanted, f"round {number + 1}"):
                torch._foreach_add_(totals, gradients, alpha=federation.divisors[name])
                divisor, answered = divisor + federation.divisors[name], answered + 1
        # A round that a killed site has spent is lost for good. Other faults can be mended.
        letters = map(Letter.decoded, replies.values())
        if not (answered or any(x.values.get("reason") == "spent" for x in letters)):
            raise UsageError(
                f"no site has given a gradient in round {number + 1}. Start them with this study's "
                "settings, and then this command again."
            )
        self._note(len(request) * len(asked), sum(map(len, replies.values())), answered)
        return {name: x / (divisor or 1) for name, x in zip(parameters, totals, strict=True)}

    def _asked(self) -> list[str]:
        names = sorted(self.federation.divisors)
        generator = torch.Generator().manual_seed(self.streams.seed("sites", self.steps_taken))
        chosen = torch.randperm(len(names), generator=generator)[: self._options.per_round]
        return [names[n] for n in sorted(chosen.tolist())]

    def _note(self, down: int, up: int, answered: int) -> None:
        self._notes = {
            "sites": answered,
            "bytes_down": down,
            "bytes_up": up,
            "total_empty_rounds": self._notes.get("total_empty_rounds", 0) + (not answered),
            "total_bytes_down": self._notes["total_bytes_down"] + down,
            "total_bytes_up": self._notes["total_bytes_up"] + up,
        }


def _read(
    name: str, reply: bytes | None, wanted: Letter, like: list[Tensor], bits: int, what: str
) -> list[Tensor] | None:
    """Unpack a site's answer, or warn that `what` goes on without it."""
    letter, fault = Letter.decoded(reply or b""), "its answer cannot be used"
    if letter[:2] == wanted[:2] and (found := unpacked(letter.numbers, like, bits)):
        return found
    if letter.kind == "refusal":
        fault = REFUSALS.get(str(letter.values.get("reason")), fault)
    warnings.warn(
        f"{what} goes on without site {name}: {fault if reply else 'it has not answered'}",
        stacklevel=1,
    )
    return None
