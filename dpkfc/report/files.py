"""Write the report's folder."""

import re
from pathlib import Path

from dpkfc.files import write_atomically, writing
from dpkfc.report.comparison import Comparison
from dpkfc.report.figures import pictures
from dpkfc.report.markup import latex_tables, markdown_report
from dpkfc.report.page import page
from dpkfc.report.tables import panel_tables
from dpkfc.report.tidy import runs_csv
from dpkfc.runs.folder import RunFolder, require_writable


def write_report(comparison: Comparison, sweep_folder: Path) -> list[Path]:
    """Returns what to open. All is rendered first, so that a fault leaves the last report whole."""
    folder = sweep_folder / "report"
    figures = folder / "figures"
    require_writable(figures)
    name, panels = sweep_folder.name, comparison.panels
    tables = [panel_tables(panel, comparison) for panel in panels]
    drawn = [pictures(panel, panels) for panel in panels]
    texts = {
        folder / "runs.csv": runs_csv(comparison),
        folder / "report.md": markdown_report(name, comparison, tables),
        folder / "summary.tex": latex_tables(comparison, (group[0] for group in tables)),
        folder / "differences.tex": latex_tables(comparison, (t for g in tables for t in g[1:])),
        folder / "report.html": page(name, comparison, tables, drawn),
    }
    contents = {}
    for stem, group in zip(_stems([panel.title for panel in panels]), drawn, strict=True):
        for picture in group:
            contents[figures / f"{stem}-{picture.kind}.pdf"] = picture.pdf
            contents[figures / f"{stem}-{picture.kind}.png"] = picture.png
    contents |= {path: text.encode() for path, text in texts.items()}
    with RunFolder(folder).locked(), writing(folder):
        figures.mkdir(parents=True, exist_ok=True)
        for path, content in contents.items():
            write_atomically(path, content)
        for path in {*figures.glob("*.pdf"), *figures.glob("*.png")} - contents.keys():
            path.unlink()
    return [figures, *texts]


def _stems(titles: list[str]) -> list[str]:
    """File names that are safe anywhere, and distinct."""
    stems = ["-".join(re.findall(r"[a-z0-9_]+", title.lower()))[:100] for title in titles]
    if all(stems) and len(set(stems)) == len(stems):
        return stems
    return [f"{number}-{stem}" for number, stem in enumerate(stems, 1)]
