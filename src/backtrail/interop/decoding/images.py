"""Images that a data set keeps encoded, one in each cell."""

import io
from typing import Any

import numpy as np

from backtrail.interop.decoding.damage import Unreadable

_MAX_PIXELS = 2**24


def decode_image(content: bytes) -> Any:
    """The pixels of a JPEG or PNG, as (height, width) or (height, width, channels)."""
    from PIL import Image

    too_large = Unreadable(f"an image is over the limit of {_MAX_PIXELS:,} pixels.")
    try:
        image = Image.open(io.BytesIO(content), formats=("JPEG", "PNG"))
    except Image.DecompressionBombError:
        raise too_large from None
    if image.height * image.width > _MAX_PIXELS:
        raise too_large
    return np.asarray(image.convert("RGB") if image.mode == "P" else image)
