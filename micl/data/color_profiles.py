"""Converts images with an embedded ICC profile to sRGB."""

import io
from functools import lru_cache
from itertools import product

import numpy as np
from PIL import Image, ImageCms

_PROFILE_MODES = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}


def convert_to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Returns an RGB copy of `image`, without its alpha channel. `profile` is its ICC profile."""
    if (transform := get_srgb_transform(image.mode, profile)) is None:
        return image.convert("RGB")
    return transform.apply(image.convert(transform.input_mode))


@lru_cache(maxsize=16)
def get_srgb_transform(mode: str, profile: bytes | None) -> ImageCms.ImageCmsTransform | None:
    """Returns None if `profile` equals sRGB, or is corrupt or not for `mode`: viewers ignore those."""
    if not profile:
        return None
    try:
        source = ImageCms.getOpenProfile(io.BytesIO(profile))
        input_mode = _PROFILE_MODES.get(source.profile.xcolor_space)
        if input_mode not in (["CMYK"] if mode == "CMYK" else ["RGB", Image.getmodebase(mode)]):
            return None
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), input_mode, "RGB")
    except (ImageCms.PyCMSError, UnicodeError):
        return None
    # The many variants of the sRGB profile differ by rounding, so colors are compared, not bytes or names.
    colors = np.array([list(product(range(0, 256, 17), repeat=3))], np.uint8)
    probe = Image.fromarray(colors).convert(input_mode)
    difference = np.asarray(transform.apply(probe), np.int16) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(difference).max() > 1 else None
