"""How every figure looks and is saved."""

import io
from typing import Any

import seaborn as sns
from matplotlib.figure import Figure

STYLE: dict[Any, Any] = {
    **sns.axes_style("ticks", {"axes.grid": True, "grid.color": "0.92"}),
    **sns.plotting_context("paper"),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "text.parse_math": False,  # a name may hold $
    "text.usetex": False,
}


def render(figure: Figure) -> tuple[bytes, bytes]:
    """As PDF and as PNG."""
    pdf, png = io.BytesIO(), io.BytesIO()
    figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    figure.set_layout_engine("none")  # laying out is most of the cost, and is done
    figure.savefig(png, format="png", dpi=200)
    return pdf.getvalue(), png.getvalue()
