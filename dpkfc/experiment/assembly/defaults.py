"""Choose the default model and method from the shape of an input, which is public."""

import math
import re
from typing import Any

from dpkfc.data import Data
from dpkfc.experiment.assembly import parent
from dpkfc.experiment.assembly.reading import read
from dpkfc.experiment.config.compose import choices_of, varied
from dpkfc.experiment.config.schema import MEDICAL, Config

_LEAST_SIDE, _MOST_VALUES = 16, 3 * 64 * 64  # of an image. A larger one has too many features.
_LEAST_LENGTH, _MOST_CHANNELS = 64, 32  # of a signal. Anything else may be a small table.
_FROM_FILES = ("npz", "image_folder")
_MAY_HOLD_IMAGES = (*_FROM_FILES, *MEDICAL, "mnist", "fashion_mnist", "cifar10", "cifar100")
# Whoever sets one of these has the data set's usual network in mind, or its usual method.
_OF_A_NETWORK = re.compile(
    r"(model|optimizer|augment|parent|public_phase)(\..*)?|trainable|lr|clip|pretrain_steps|privacy"
)
_OF_A_METHOD = re.compile(r"method(\..*)?|kfac\.repeat|engine")


def with_suited_defaults(config: Config) -> Config:
    """Replace the model and the method that a command leaves open, where others are better."""
    is_open = not (config.experiment or config.has_sites or choices_of(config).get("sweeps"))
    is_open &= not getattr(config.task, "dataset_size", None)  # which spares the reading
    if not (is_open and config.dataset.name in _MAY_HOLD_IMAGES):
        return config
    has_model, has_method = (
        any(map(keys.fullmatch, config._stated)) for keys in (_OF_A_NETWORK, _OF_A_METHOD)
    )
    if inherited := parent.model_of(config):  # whose default may have been chosen here
        has_model = "model" in config._stated
    chosen: dict[str, Any] = {}
    is_image = True
    if config.dataset.name in (*_FROM_FILES, *MEDICAL) and not (has_model and has_method):
        data = read(config, public=False).data
        chosen = {} if has_model else _model_for(data, config)
        is_image = _is_grid(data.shape) and len(data.shape) == 3
    if inherited and chosen.get("model") != inherited:
        return config
    is_from_scratch = config.is_from_scratch and chosen.get("model", "cnn") == "cnn"
    if is_image and is_from_scratch and config.epsilon and not has_method:
        chosen["method"] = "dp_kfac_fitted"  # on signals and volumes it has gained nothing
    if not chosen:
        return config
    suited = varied(config, chosen, dropping=())
    suited._stated = config._stated  # a release is still found by what its command has said
    return suited


def _model_for(data: Data, config: Config) -> dict[str, Any]:
    """Small images get fixed features and a head, which need far fewer rows than a network."""
    if data.objective == "segmentation" or not _is_grid(shape := data.shape):
        return {}
    is_image = len(shape) == 3 and min(shape[1:]) >= _LEAST_SIDE and shape[0] in (1, 3)
    if not is_image or math.prod(shape) > _MOST_VALUES:
        return {} if config.model.name == "cnn" else {"model": "cnn"}
    chosen: dict[str, Any] = {"model": "wavelet_linear"}
    if "method" not in config._stated:  # probes know little of these features
        chosen["method"] = "dp_kfac_private"
    if not data.pixels:  # floats have no known black and white
        chosen["kfac.brightness"] = None
    return chosen


def _is_grid(shape: tuple[int, ...]) -> bool:
    """Whether it is evidently a signal, an image or a volume, with its channels first."""
    least = {2: _LEAST_LENGTH, 3: _LEAST_SIDE, 4: _LEAST_SIDE // 2}.get(len(shape))
    return least is not None and shape[0] <= _MOST_CHANNELS and min(shape[1:]) >= least
