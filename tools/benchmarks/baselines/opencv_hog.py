"""OpenCV's HOG people detector, which was removed from the main wheel in version 5."""

from collections.abc import Callable

import cv2
import numpy as np


def prepare(thread_count: int) -> Callable[[np.ndarray], int]:
    cv2.setNumThreads(thread_count)
    hog = cv2.HOGDescriptor()
    hog.setSVMDetector(cv2.HOGDescriptor_getDefaultPeopleDetector())

    def scan(pixels: np.ndarray) -> int:
        # micl scans grayscale, which is also faster than color for HOG.
        gray = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
        return len(hog.detectMultiScale(gray, winStride=(4, 4), padding=(0, 0), scale=2 ** (1 / 10))[0])

    return scan
