"""From the separate uses of a parameter to its one gradient, preconditioned if need be."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from dpkfc.engine.layout import Block
from dpkfc.engine.rows import EVERY, join
from dpkfc.engine.terms import Lookup, Outer, Scaled, Term, Tied


@dataclass
class Use:
    """Holds what one operation adds to the gradient of a parameter, or of the two in a `block`."""

    terms: dict[str, Term]
    block: Block | None = None


class Transform(Protocol):
    """A linear map on the joint gradient of some parameters, applied before clipping.

    The engine measures and sums the terms that it returns, so the sensitivity is right whatever
    the map is, provided that it treats each example alone and depends on no private data.
    """

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the parameters whose gradients it maps together."""

    def apply(self, uses: Sequence[Use]) -> dict[str, Term]:
        """Add up these uses of its parameters, and return the mapped per-example gradients."""


def combine(uses: Sequence[Use]) -> dict[str, Term]:
    """Add up each parameter's uses. The norm of a sum has cross terms, so this precedes norms."""
    found: dict[str, list[Term]] = {}
    for use in uses:
        for name, term in use.terms.items():
            found.setdefault(name, []).append(term)
    return {name: terms[0] if len(terms) == 1 else _add(terms) for name, terms in found.items()}


def _add(terms: list[Term]) -> Term:
    scaled = [term for term in terms if isinstance(term, Scaled)]
    if len(scaled) == len(terms) and all(term.gains is scaled[0].gains for term in scaled):
        return _add([term.term for term in scaled]).scaled(scaled[0].gains)
    terms = [part for t in terms for part in ((t.lookup, t.head) if isinstance(t, Tied) else (t,))]
    outers = [term for term in terms if isinstance(term, Outer)]
    lookups = [term for term in terms if isinstance(term, Lookup)]
    if len(outers) + len(lookups) == len(terms) and len({term.form for term in outers}) <= 1:
        if not lookups:
            return _chain_outers(outers)
        if not outers:
            return _chain_lookups(lookups)
        if outers[0].form.output_axes == (0,):
            return Tied(_chain_lookups(lookups), _chain_outers(outers))
    return sum((term.stored() for term in terms[1:]), terms[0].stored())


def _chain_outers(terms: list[Outer]) -> Outer:
    """A further use is further positions."""
    if len({term.outputs.dtype for term in terms}) > 1:
        terms = [term.precise() for term in terms]
    outputs = join([term.outputs[EVERY] for term in terms], 2)
    return Outer(outputs, join([term.inputs[EVERY] for term in terms], 2), terms[0].form)


def _chain_lookups(terms: list[Lookup]) -> Lookup:
    ids = join([term.ids for term in terms], 1)
    return Lookup(ids, join([term.values for term in terms], 1), terms[0].size)
