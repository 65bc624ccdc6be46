"""Find what tells two sets of runs apart in the bytes that they share, beside their weights."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

_TOKEN = re.compile(rb"(-?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]?\d+)?)(?!\w)|[\w\x80-\xff]+")
_REPEATS = 8  # of the numbers after one word, so many are told apart

Signs = dict[str, float]


class Test(NamedTuple):
    """Says that the unit was in the data if a sign times `direction` is above `threshold`."""

    sign: str
    direction: float
    threshold: float

    def score(self, signs: Signs) -> float:
        """Score a run. Above 0 is a guess that it had the unit."""
        return self.direction * signs.get(self.sign, 0.0) - self.threshold


def signs_of(files: Mapping[str, bytes]) -> Signs:
    """List each file's size, the words and numbers that it holds, and each number by its place."""
    signs: Signs = {}
    for name, content in files.items():
        signs |= {f"bytes of {name}": len(content), f"lines of {name}": content.count(b"\n")}
        word, seen = "", Counter[str]()
        for token in _TOKEN.finditer(content):
            text = token[0].decode(errors="replace")[:60]
            signs[f"{name} has {text}"] = 1
            if token[1] is None:
                word = text
            elif seen[word] < _REPEATS and math.isfinite(value := float(text.replace(",", ""))):
                seen[word] += 1
                signs[f"number {seen[word]} after {word} in {name}"] = value
    return signs


def best_tests(inside: Sequence[Signs], outside: Sequence[Signs], count: int) -> list[Test]:
    """Choose the signs whose means differ most between the sides, for their spread."""
    names = sorted({name for signs in (*inside, *outside) for name in signs})
    ours, theirs = (
        np.array([[signs.get(name, 0.0) for name in names] for signs in side]).clip(-1e100, 1e100)
        for side in (inside, outside)
    )
    gaps, middles = ours.mean(0) - theirs.mean(0), (ours.mean(0) + theirs.mean(0)) / 2
    strengths = abs(gaps) / (ours.std(0) + theirs.std(0) + 1e-6 * abs(gaps) + 1e-12)
    best = [n for n in (-strengths).argsort(kind="stable")[:count] if gaps[n]]
    directions = np.sign(gaps)
    return [Test(names[n], float(directions[n]), float(directions[n] * middles[n])) for n in best]
