"""Krähenbühl's dense CRF, through pydensecrf's maintained fork. It is single-threaded."""

from collections.abc import Callable
from typing import Any

import numpy as np
from pydensecrf.densecrf import DenseCRF2D


def prepare(thread_count: int) -> Callable[[dict[str, Any]], np.ndarray]:
    def infer(case: dict[str, Any]) -> np.ndarray:
        parameters, results = case["parameters"], []
        for energy, pixels in zip(case["energies"], case["pixels"], strict=True):
            classes, height, width = energy.shape
            crf = DenseCRF2D(width, height, classes)
            crf.setUnaryEnergy(energy.reshape(classes, -1))
            crf.addPairwiseGaussian(parameters["gaussian_xy"], parameters["gaussian_weight"])
            crf.addPairwiseBilateral(
                parameters["bilateral_xy"],
                parameters["bilateral_rgb"],
                pixels,
                parameters["bilateral_weight"],
            )
            results.append(np.asarray(crf.inference(parameters["steps"])).reshape(energy.shape))
        return np.stack(results)

    return infer
