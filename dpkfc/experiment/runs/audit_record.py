"""The saved result of an audit, `audit.json`."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, NonNegativeFloat

from dpkfc.files import read_versioned, write_json

FOLDER, FILE = "audits", "audit.json"
VERSION = 1


class Record(BaseModel, strict=True, allow_inf_nan=False):
    """Holds an audit's settings, measurements and conclusion, as they are saved in `audit.json`."""

    audit: str
    dataset: str
    model: str
    method: str
    seed: int
    epsilon_claimed: NonNegativeFloat | None
    delta: float
    epsilon_lower_bound: NonNegativeFloat
    confidence: float
    refuted: bool
    refutation_level: float
    refutable_below: NonNegativeFloat | None  # a perfect attack of this size refutes no more
    reasons: list[str]
    measured: list[dict[str, Any]]
    options: dict[str, Any]
    settings: dict[str, Any]

    @property
    def verdict(self) -> str:
        """The conclusion in words: refuted, not refuted, not tested, or no claim."""
        if self.refuted:
            return "REFUTED: " + "; ".join(self.reasons)
        if self.epsilon_claimed is None:
            return "no claim"
        if self.refutable_below is not None and self.refutable_below <= self.epsilon_claimed:
            return f"not tested: it can refute only an epsilon below {self.refutable_below:.2g}"
        return "not refuted"

    def save(self, folder: Path) -> None:
        """Write `audit.json` into an audit's folder."""
        write_json(folder / FILE, {"format_version": VERSION} | self.model_dump())

    @classmethod
    def load(cls, folder: Path) -> "Record":
        """Read an audit's folder."""
        return cls(**read_versioned(folder / FILE, VERSION, cls))
