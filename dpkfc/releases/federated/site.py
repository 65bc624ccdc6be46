"""One site. It trusts its coordinator with nothing but the weights at which to take a step."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dpkfc.engine.batches import Fetch, trainable_parameters
from dpkfc.releases.federated.wire import Letter, packed, unpacked
from dpkfc.training.calibration_rows import CalibrationRows
from dpkfc.training.recalibration import ROUNDS, Question
from dpkfc.training.steps import PrivateTraining

# All that a site ever says of a failure, since an error's own text could hold its data.
REFUSALS = {
    "terms": "it has other settings, another schema or another version of dpkfc",
    "spent": "it has spent this round already, on other weights or in a process that was killed",
    "budget": "the round is past its budget",
    "weights": "the weights do not fit its model, or are not finite",
}


@dataclass
class Site:
    """Answers each round once, with a gradient that has the site's whole noise.

    Round t is step t of its own plan. So a round that it misses is forfeited, and no order of
    requests can take more steps than it has paid for.

    Attributes:
        terms: a hash of the settings and the schema, which each request must repeat.
        form: the tasks and classes of the calibration that follows the rounds, if any does.
        before_step: is told the number of the round that is about to be spent.
        after_step: must save `state_dict()` if the site is to outlive its process.
        may_release_sum: takes a sum of the calibration, once for all copies of the site's run.
    """

    training: PrivateTraining
    bits: int
    terms: str = ""
    form: tuple[int, int] | None = None
    before_step: Callable[[int], None] = lambda step: None
    after_step: Callable[[], None] = lambda: None
    may_release_sum: Callable[[int], bool] = lambda number: True

    def __post_init__(self) -> None:
        self._last = "", b""  # the hash of a request, and its answer
        self._sums = 0  # of the calibration, that are spent
        self._rows: CalibrationRows | None = None

    def answer(self, request: bytes, fetch: Fetch) -> bytes:
        """Release what is asked for. The same request again gets the same answer, free."""
        if (digest := hashlib.sha256(request).hexdigest()) == self._last[0]:
            return self._last[1]
        letter = Letter.decoded(request)
        release = {"round": self._round, "calibrate": self._sum}.get(letter.kind)
        if not release or letter.values.get("terms") != self.terms:
            return _refusal("terms").encoded()
        if (reply := release(letter, fetch)).kind != "refusal":
            self._last = digest, reply.encoded()
            self.after_step()
        return reply.encoded()

    def _round(self, letter: Letter, fetch: Fetch) -> Letter:
        training, number = self.training, letter.values.get("round")
        if not (isinstance(number, int) and number < training.steps):
            return _refusal("budget")
        if number < training.steps_taken:
            return _refusal("spent")
        if not self.load_weights(letter.numbers, self.bits):
            return _refusal("weights")
        training.gradient.forfeit_until(number)
        self.before_step(number)
        next(training.batches())
        training.backward_with(fetch)
        gradients: Any = [p.grad for p in trainable_parameters(training.model).values()]
        return Letter("gradient", {"round": number}, packed(gradients, self.bits))

    @torch.no_grad()
    def _sum(self, letter: Letter, fetch: Fetch) -> Letter:
        """A calibration ends the rounds, and reads the rows once, at its first weights."""
        training, number = self.training, letter.values.get("sum")
        if not (self.form and isinstance(number, int) and number < ROUNDS):
            return _refusal("budget")
        if number < self._sums:
            return _refusal("spent")
        parameters: list[Any] = [*trainable_parameters(training.model).values()]
        like = [*parameters, *Question.first(*self.form)[1:]]
        if (found := unpacked(letter.numbers, like, 32)) is None:
            return _refusal("weights")
        torch._foreach_copy_(parameters, found[:-3])
        self.before_step(training.steps - 1)
        training.gradient.forfeit_until(training.steps)
        self._sums, limit = number + 1, training.physical_batch_size
        self._rows = self._rows or CalibrationRows(training.gradient, fetch, limit)
        total, _ = self._rows.answer(Question(number, *found[-3:]))
        if not self.may_release_sum(number):
            return _refusal("spent")
        return Letter("sum", {"sum": number}, packed([total], 32))

    @torch.no_grad()
    def load_weights(self, numbers: bytes, bits: int) -> bool:
        """Take up the coordinator's trainable weights, unless they do not fit."""
        parameters: list[Any] = [*trainable_parameters(self.training.model).values()]
        if (weights := unpacked(numbers, parameters, bits)) is not None:
            torch._foreach_copy_(parameters, weights)
        return weights is not None

    def state_dict(self) -> dict[str, Any]:
        """Return what is spent, and the last answer."""
        answer = torch.from_numpy(np.frombuffer(self._last[1], np.uint8).copy())
        last = {"request": self._last[0], "answer": answer}
        return {"training": self.training.state_dict(), "sums": self._sums} | last

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a saved state."""
        self.training.load_state_dict(state["training"])
        self._last = state["request"], state["answer"].numpy().tobytes()
        self._sums = state.get("sums", 0)


def _refusal(reason: str) -> Letter:
    return Letter("refusal", {"reason": reason})
