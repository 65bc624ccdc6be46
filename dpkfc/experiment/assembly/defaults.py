"""Choose the default model from the shape of an input, which is public."""

import math
import re
from typing import Any

from dpkfc.experiment.assembly.reading import read
from dpkfc.experiment.config.compose import choices_of, varied
from dpkfc.experiment.config.schema import MEDICAL, Config

_LEAST_SIDE, _MOST_VALUES = 16, 3 * 64 * 64  # of an image. A larger one has too many features.
# Whoever sets one of these has the data set's usual network in mind.
_OF_A_NETWORK = re.compile(
    r"(model|optimizer|augment|parent|public_phase)(\..*)?|trainable|lr|clip|pretrain_steps|privacy"
)


def with_suited_model(config: Config) -> Config:
    """Give small images fixed features and a head, which need far fewer rows than a network."""
    is_open = not (config.experiment or config.has_sites or choices_of(config).get("sweeps"))
    is_open &= not any(map(_OF_A_NETWORK.fullmatch, config._stated))
    is_open &= not getattr(config.task, "dataset_size", None)  # which spares the reading
    if not (is_open and config.dataset.name in ("npz", "image_folder", *MEDICAL)):
        return config
    data = read(config, public=False).data
    is_image = (
        len(data.shape) == 3 and min(data.shape[1:]) >= _LEAST_SIDE and data.shape[0] in (1, 3)
    )
    if not is_image or math.prod(data.shape) > _MOST_VALUES or data.objective == "segmentation":
        return config
    chosen: dict[str, Any] = {"model": "wavelet_linear"}
    if "method" not in config._stated:  # probes know little of these features
        chosen["method"] = "dp_kfac_private"
    if not data.pixels:  # floats have no known black and white
        chosen["kfac.brightness"] = None
    suited = varied(config, chosen, dropping="model")
    suited._stated = config._stated  # a release is still found by what its command has said
    return suited
