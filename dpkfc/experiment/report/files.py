"""Write the report's folder."""

import re
from pathlib import Path

from dpkfc.experiment.report.comparison import Comparison
from dpkfc.experiment.report.figures import pictures
from dpkfc.experiment.report.markup import latex_tables, markdown_report, page
from dpkfc.experiment.report.paper_table import compiled, paper_tables
from dpkfc.experiment.report.tables import panel_tables
from dpkfc.experiment.report.tidy import runs_csv
from dpkfc.experiment.runs.folder import RunFolder, require_writable
from dpkfc.files import write_atomically, writing


def write_report(comparison: Comparison, name: str, folder: Path) -> list[Path]:
    """Write the report, and list what to open.

    A fault while rendering leaves the last one whole.
    """
    figures, panels = folder / "figures", comparison.panels
    require_writable(figures)
    tables = [panel_tables(panel, comparison) for panel in panels]
    drawn = [pictures(panel, comparison) for panel in panels]
    texts = {
        folder / "runs.csv": runs_csv(comparison),
        folder / "report.md": markdown_report(name, comparison, tables),
        folder / "table.tex": paper_tables(name, comparison),
        folder / "summary.tex": latex_tables(comparison, (group[0] for group in tables)),
        folder / "differences.tex": latex_tables(comparison, (t for g in tables for t in g[1:])),
        folder / "report.html": page(name, comparison, tables, drawn),
    }
    pdf = compiled(texts[folder / "table.tex"])
    contents = {folder / "table.pdf": pdf} if pdf else {}
    for stem, group in zip(_stems([panel.title for panel in panels]), drawn, strict=True):
        for picture in group:
            contents[figures / f"{stem}-{picture.kind}.pdf"] = picture.pdf
            contents[figures / f"{stem}-{picture.kind}.png"] = picture.png
    contents |= {path: text.encode() for path, text in texts.items()}
    with RunFolder(folder).locked(), writing(folder):
        figures.mkdir(parents=True, exist_ok=True)
        for path, content in contents.items():
            write_atomically(path, content)
        stale = {*figures.glob("*.pdf"), *figures.glob("*.png"), folder / "table.pdf"}
        for path in stale - contents.keys():
            path.unlink(missing_ok=True)
    return [figures, *(path for path in contents if path.parent == folder)]


def _stems(titles: list[str]) -> list[str]:
    """File names that are safe anywhere, and distinct."""
    stems = ["-".join(re.findall(r"[a-z0-9_]+", title.lower()))[:100] for title in titles]
    if all(stems) and len(set(stems)) == len(stems):
        return stems
    return [f"{number}-{stem}" for number, stem in enumerate(stems, 1)]
