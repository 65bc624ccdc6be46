"""One site. It trusts its coordinator with nothing but the weights at which to take a step."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dpkfc.engine.batches import Fetch, trainable_parameters
from dpkfc.releases.federated.wire import Letter, packed, unpacked
from dpkfc.training.steps import Training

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
        before_step: is told the number of the round that is about to be spent.
        after_step: must save `state_dict()` if the site is to outlive its process.
    """

    training: Training
    bits: int
    terms: str = ""
    before_step: Callable[[int], None] = lambda step: None
    after_step: Callable[[], None] = lambda: None

    def __post_init__(self) -> None:
        self._last = "", b""  # the hash of a request, and its answer

    def answer(self, request: bytes, fetch: Fetch) -> bytes:
        """Take the round that is asked for. The same request again gets the same answer, free."""
        if (digest := hashlib.sha256(request).hexdigest()) == self._last[0]:
            return self._last[1]
        letter, training = Letter.decoded(request), self.training
        number = letter.values.get("round")
        if letter.kind != "round" or letter.values.get("terms") != self.terms:
            return _refusal("terms")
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
        reply = Letter("gradient", {"round": number}, packed(gradients, self.bits))
        self._last = digest, reply.encoded()
        self.after_step()
        return self._last[1]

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
        return {"training": self.training.state_dict(), "request": self._last[0], "answer": answer}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a saved state."""
        self.training.load_state_dict(state["training"])
        self._last = state["request"], state["answer"].numpy().tobytes()


def _refusal(reason: str) -> bytes:
    return Letter("refusal", {"reason": reason}).encoded()
