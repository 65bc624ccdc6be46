"""Choose the default model and method from the shape of an input, which is public."""

import math
import re
from typing import Any

from dpkfc.data import Data
from dpkfc.data.examples import report
from dpkfc.experiment.assembly import parent
from dpkfc.experiment.assembly.reading import read
from dpkfc.experiment.config.compose import choices_of, varied
from dpkfc.experiment.config.schema import MEDICAL, Config

_LEAST_SIDE, _MOST_VALUES = 16, 3 * 64 * 64  # of an image. A larger one has too many features.
_LEAST_LENGTH, _MOST_CHANNELS = 64, 32  # of a signal. Anything else may be a small table.
_MOST_OBLONG = 1.5  # of an array without channels, that is taken for an image
_CHOSEN = ("wavelet_linear", "cnn")
_OF_IMAGES = (*_CHOSEN, "tanh_cnn", "tiny_vit", "small_resnet")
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
    model = config.model.name if has_model else None
    if config.parent.path and "model" not in config._stated:  # its default may come from here
        model = inherited if (inherited := parent.model_of(config)) in _CHOSEN else model
    chosen: dict[str, Any] = {} if model in (None, config.model.name) else _for(model, config)
    is_image = True
    if config.dataset.name in (*_FROM_FILES, *MEDICAL) and model in (None, "mlp", *_OF_IMAGES):
        data = read(config, public=False).data
        if model != "mlp" and (layout := _layout_of(config, data)):
            chosen["dataset.layout"] = layout
            data = read(varied(config, {"dataset.layout": layout}), public=False).data
        if not model and (model := _model_for(data)):
            chosen |= _for(model, config)
        if chosen.get("model") == "wavelet_linear" and not data.pixels:
            chosen["kfac.brightness"] = None  # floats have no known black and white
        is_image = _is_grid(data.shape) and len(data.shape) == 3
    is_from_scratch = config.is_from_scratch and model != "wavelet_linear"
    if is_image and is_from_scratch and config.epsilon and not has_method:
        chosen["method"] = "dp_kfac_fitted"  # on signals and volumes it has gained nothing
    if not chosen:
        return config
    suited = varied(config, chosen, dropping=())
    suited._stated = config._stated  # a release is still found by what its command has said
    return suited


def _layout_of(config: Config, data: Data) -> str | None:
    """Find the layout of floats that look like images. That of `uint8` is always read so."""
    is_open = config.dataset.name == "npz" and "dataset.layout" not in config._stated
    if not is_open or data.pixels or data.objective == "segmentation" or len(data.shape) < 2:
        return None
    (height, width), channels = data.shape[:2], data.shape[2:]
    if min(height, width) < _LEAST_SIDE or channels not in ((), (1,), (3,)):
        return None
    if not channels and max(height, width) > _MOST_OBLONG * min(height, width):
        return None
    layout = "channels_last" if channels else "grey"
    report(
        f"examples of shape {data.shape} are read as images, with dataset.layout={layout}. If the "
        "first axis holds channels, set dataset.layout=channels_first."
    )
    return layout


def _for(model: Any, config: Config) -> dict[str, Any]:
    """Probes know little of wavelet features, so those get a private factor."""
    is_open = model == "wavelet_linear" and "method" not in config._stated
    return {"model": model} | ({"method": "dp_kfac_private"} if is_open else {})


def _model_for(data: Data) -> str | None:
    """Small images get fixed features and a head, which need far fewer rows than a network."""
    if data.objective == "segmentation" or not _is_grid(shape := data.shape):
        return None
    is_small = len(shape) == 3 and shape[0] in (1, 3) and math.prod(shape) <= _MOST_VALUES
    return "wavelet_linear" if is_small else "cnn"


def _is_grid(shape: tuple[int, ...]) -> bool:
    """Whether it is evidently a signal, an image or a volume, with its channels first."""
    least = {2: _LEAST_LENGTH, 3: _LEAST_SIDE, 4: _LEAST_SIDE // 2}.get(len(shape))
    return least is not None and shape[0] <= _MOST_CHANNELS and min(shape[1:]) >= least
