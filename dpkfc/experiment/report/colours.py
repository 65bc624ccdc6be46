"""Each method's colour, which follows from its name alone."""

import hashlib

import seaborn as sns
from matplotlib.colors import to_hex

# The first ten are seaborn's palette for colour-blind readers, and the most used come first.
_BUILT_IN = {
    "dp_sgd": "#0173b2",
    "dp_kfac_pink": "#de8f05",
    "dp_kfac_public": "#029e73",
    "dp_kfac_private": "#cc78bc",
    "adadps": "#56b4e9",
    "dp_kfac_oracle": "#d55e00",
    "dp_kfac_noise": "#949494",
    "adadps_pink": "#fbafe4",
    "dp_kfac_pink_public": "#ca9161",
    "dp_kfac_public_pink": "#ece133",
    "dp_kfac_fitted": "#882255",
    "dp_fedavg": "#332288",
    "dp_fedavg_kfac": "#999933",
    "nonprivate": "#404040",
}


def colour_of(method: str) -> str:
    """Find a method's colour. A plugin's is a dark one, whose hue is a hash of its name."""
    if method in _BUILT_IN:
        return _BUILT_IN[method]
    hue = int.from_bytes(hashlib.sha256(method.encode(errors="replace")).digest()[:2]) / 2**16
    return to_hex(sns.husl_palette(1, h=hue, s=1, l=0.38)[0])
