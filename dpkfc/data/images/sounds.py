"""Read WAV and FLAC recordings as signals [channels, samples]."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dpkfc.data.images.pictures import decoding
from dpkfc.data.source import Window
from dpkfc.data.storage import Array, require_within
from dpkfc.errors import UsageError
from dpkfc.extras import require

SUFFIXES = (".wav", ".flac")
HIGHEST_RATE = 10**6
_DEVIATION = 0.5  # that of the probes


def signal_of(
    file: Path, shape: Sequence[int], rate: int, window: Window | None, cut: list[Path]
) -> Array:
    """Read a recording's start at `rate`, and fill `shape` with silence after its end.

    The window becomes [-1, 1]. Without one, it is scaled by its own loudness. If it is too long, it
    is added to `cut`.
    """
    from scipy.signal import resample_poly

    channels, length = shape
    with decoding(file), require("soundfile", "medical").SoundFile(file) as sound:
        if sound.samplerate > HIGHEST_RATE:
            raise ValueError(f"its rate is past the limit of {HIGHEST_RATE:,} samples a second")
        if channels not in (1, sound.channels):
            raise UsageError(
                f"{file} has {sound.channels} channels, where {channels} fit. Give all files as "
                "many, or train with dataset.channels=1 to mix them."
            )
        frames = min(sound.frames, math.ceil(length * sound.samplerate / rate))
        require_within("values a scan", frames * sound.channels, file)
        values = sound.read(frames, always_2d=True).T
        if not (values.size and np.isfinite(values).all()):
            raise ValueError("it has no samples, or some that are not finite")
        cut += [file] * (sound.frames > frames)
        values = values.mean(0, keepdims=True) if channels == 1 else values
        if window:
            values = np.interp(values, window, (-1, 1))
        else:
            values -= values.mean(1, keepdims=True)
            values *= _DEVIATION / (values.std() or 1)
        values = resample_poly(values, rate, sound.samplerate, axis=1)[:, :length]
    return np.pad(values, [(0, 0), (0, length - values.shape[1])]).astype(np.float32)
