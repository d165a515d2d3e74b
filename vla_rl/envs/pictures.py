"""Pictures as simulators give them."""

from typing import Any

import numpy as np
from PIL import Image

from vla_rl.errors import UserError


def as_image(key: str, value: Any) -> Image.Image:
    """From an image, or an array of bytes or of floats from 0 to 1, with its channels first or last."""
    if isinstance(value, Image.Image):
        return value
    pixels = np.asarray(value)
    if pixels.ndim == 3 and pixels.shape[0] in (1, 3) and pixels.shape[2] > 4:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.dtype.kind == "f" and pixels.size and pixels.min() >= 0 and pixels.max() <= 1:
        pixels = (pixels * 255).round().astype(np.uint8)
    if pixels.dtype != np.uint8 or pixels.ndim not in (2, 3) or pixels.shape[2:] not in ((), (1,), (3,), (4,)):
        raise UserError(
            f"The env's '{key}' is {pixels.dtype} {list(pixels.shape)}, not an image of bytes or of floats from 0 "
            "to 1. Check env.cameras, or what the env returns."
        )
    return Image.fromarray(np.array(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)).convert("RGB")
