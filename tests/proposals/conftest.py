import numpy as np
import pytest


@pytest.fixture
def scene():
    """Returns a noisy 240 x 180 image and the boxes of its objects. The last has two colors."""
    pixels = np.full((180, 240, 3), (90, 140, 90), np.int16)
    pixels[20:70, 30:110] = (220, 30, 30)
    pixels[100:130, 150:210] = (30, 30, 220)
    pixels[130:160, 150:210] = (30, 130, 250)
    pixels += np.random.default_rng(0).integers(-4, 5, pixels.shape)
    return pixels.astype(np.uint8), np.float32([[30, 20, 110, 70], [150, 100, 210, 160]])
