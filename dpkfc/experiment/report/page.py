"""One HTML page that needs no other file, no script and no network."""

from base64 import b64encode
from collections.abc import Sequence
from functools import partial

import jinja2

from dpkfc.escape import plain
from dpkfc.experiment.report.comparison import CAVEAT, Comparison
from dpkfc.experiment.report.figures import Picture
from dpkfc.experiment.report.tables import (
    Table,
    audit_tables,
    coefficient_tables,
    flag_table,
    origin_tables,
)

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("dpkfc.experiment.report"),
    autoescape=True,
    # Escaping alone would keep control characters. What a macro returns is already HTML.
    finalize=lambda value: value if hasattr(value, "__html__") else plain(str(value)),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)
TEMPLATES.globals.update(b64encode=b64encode, zip=partial(zip, strict=True))


def page(
    name: str,
    comparison: Comparison,
    tables: Sequence[Sequence[Table]],
    pictures: Sequence[Sequence[Picture]],
) -> str:
    """Write `report.html`. `tables` and `pictures` have one entry for each panel."""
    return TEMPLATES.get_template("report.html").render(
        title=name,
        comparison=comparison,
        caveat=CAVEAT,
        panels=zip(comparison.panels, pictures, tables, strict=True),
        coefficients=coefficient_tables(comparison),
        audits=audit_tables(comparison),
        origins=origin_tables(comparison),
        flags=flag_table(comparison),
    )
