"""What a run has paid to learn before it could plan: its noisy count, and roles or labels."""

from typing import Any

from pydantic import BaseModel, PositiveInt

from dpkfc import migrations
from dpkfc.errors import UsageError
from dpkfc.experiment.runs.folder import JOURNAL, RunFolder
from dpkfc.files import NewerFormatError, read_versioned, write_json

VERSION = 2
FILE = "discovery.json"  # roles.yaml is the user's to edit, and this is what the run goes by


class Findings(BaseModel):
    """The content of that file.

    Attributes:
        counts: of the units at each simulated site, or of all.
        pays: false for a run that takes its size and its labels as public.
    """

    counts: tuple[PositiveInt, ...] | None = None
    roles: dict[str, Any] | None = None
    pays: bool = True

    @classmethod
    def load(cls, folder: RunFolder) -> "Findings":
        """Read a run's findings. It has none if the file is missing or damaged."""
        path, values = folder.path / FILE, {}
        try:
            values = read_versioned(path, VERSION, cls)
        except NewerFormatError:
            raise
        except UsageError:
            pass
        if migrations.predates_the_count(path, folder.path / JOURNAL):
            values["pays"] = False
        return cls(**values)

    def save(self, folder: RunFolder) -> None:
        """Write them into a run's folder."""
        write_json(folder.path / FILE, {"format_version": VERSION} | self.model_dump())
