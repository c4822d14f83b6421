"""OpenCV's Selective Search in fast mode, from the contrib wheel."""

from collections.abc import Callable

import cv2
import numpy as np


def prepare(thread_count: int) -> Callable[[np.ndarray], np.ndarray]:
    cv2.setUseOptimized(True)
    cv2.setNumThreads(thread_count)

    def search(pixels: np.ndarray) -> np.ndarray:
        searcher = cv2.ximgproc.segmentation.createSelectiveSearchSegmentation()
        searcher.setBaseImage(cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))
        searcher.switchToSelectiveSearchFast()
        boxes = np.asarray(searcher.process(), np.float32)
        boxes[:, 2:] += boxes[:, :2]
        return boxes

    return search
