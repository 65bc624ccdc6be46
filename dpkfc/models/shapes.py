"""What a model needs of the data."""

import math

from dpkfc.data import Data, Tokens
from dpkfc.errors import UsageError


def image_shape(data: Data, model: str, least_side: int) -> tuple[int, int, int]:
    """Return (channels, height, width), and raise unless the data has images that large."""
    if data.tokens or len(data.shape) != 3 or min(data.shape[1:]) < least_side:
        raise UsageError(
            f"model={model} needs images of at least {least_side} x {least_side}, but the data set "
            f"has {_describe(data)}. Choose another model, such as {_alternative(data)}."
        )
    channels, height, width = data.shape
    return channels, height, width


def grid_shape(data: Data, model: str, least_side: int) -> tuple[int, ...]:
    """Return (channels, *space), and raise unless the data has signals, images or volumes."""
    if data.tokens or len(data.shape) not in (2, 3, 4) or min(data.shape[1:]) < least_side:
        raise UsageError(
            f"model={model} needs signals [C, T], images [C, H, W] or volumes [C, D, H, W], with "
            f"sides of at least {least_side}, but the data set has {_describe(data)}. If the "
            f"channels are last, set dataset.layout=channels_last, or choose another model, such "
            f"as {_alternative(data)}."
        )
    return data.shape


def feature_count(data: Data, model: str) -> int:
    """Count the values in one example, and raise if the data is tokens."""
    if data.tokens:
        raise UsageError(f"model={model} cannot read tokens. Choose {_alternative(data)}.")
    return math.prod(data.shape)


def tokens(data: Data, model: str, *, next_token: bool, longest: int) -> Tokens:
    """Describe the data's tokens, and raise unless its length and targets suit the model."""
    if not data.tokens or data.tokens.next_token != next_token or data.shape[0] > longest:
        raise UsageError(
            f"model={model} needs texts of at most {longest} tokens with "
            f"{'next-token targets' if next_token else 'labels'}, but the data set has "
            f"{_describe(data)}. Choose another data set or model, such as {_alternative(data)}."
        )
    return data.tokens


def _describe(data: Data) -> str:
    return f"texts of {data.shape[0]} tokens" if data.tokens else f"examples of shape {data.shape}"


def _alternative(data: Data) -> str:
    if data.tokens:
        return "model=distilgpt2" if data.tokens.next_token else "model=distilbert"
    return "model=cnn" if len(data.shape) in (2, 4) and min(data.shape[1:]) >= 4 else "model=mlp"
