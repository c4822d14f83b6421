"""Stump training and the sliding window of the boosted detector."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from benchmarks.harness import Comparison, Options
from benchmarks.isolation import IsolatedBaseline
from PIL import Image
from sklearn.ensemble import HistGradientBoostingClassifier

from micl.boosting.estimator import BagBoostClassifier
from micl.boosting.features import compute_features, initialize_scores, sample_features
from micl.boosting.stumps import Stumps
from micl.data.formats.voc_xml import read_annotation
from micl.data.images import open_image
from micl.models.sliding_window import SlidingWindowConfig, WindowDetector

SCAN_CONFIG = SlidingWindowConfig((64, 128))
IMAGE_COUNT, WINDOWS_PER_IMAGE, FEATURE_COUNT = 200, 200, 1000
BASELINE_STUMPS, CANDIDATE_STUMPS = 200, 560
"""A baseline stump has two leaf values and the paper's has one step, so equal loss needs more stumps."""
FEATURES_PER_STUMP = 32
"""With noisy labels and redundant features, subsampling features works better than subsampling rows."""
LIGHTGBM = IsolatedBaseline("lightgbm_stumps.py", (("lightgbm==4.6.0",),))
HOG = IsolatedBaseline("opencv_hog.py", (("opencv-python-headless==4.12.0.88",),))


def generate_comparisons(options: Options) -> Iterator[Comparison]:
    yield make_scan_comparison(options)
    case = make_training_case(options)
    step = f"Stumps on {len(case['values']):,} x {FEATURE_COUNT:,} features"
    check = partial(check_losses, case, predict_scikit_learn)
    yield Comparison(step, "scikit-learn", fit_micl, fit_scikit_learn, [case], check, target_speedup=2)
    subsampled = {
        "lightgbm": {"feature_fraction": FEATURES_PER_STUMP / FEATURE_COUNT},
        "baseline_stumps": 300,
        "candidate_stumps": 640,
    }
    for name, parameters in (
        ("LightGBM", {"lightgbm": {}}),
        (f"LightGBM, {FEATURES_PER_STUMP} features per stump", subsampled),
    ):
        cases = [case | parameters]
        check = partial(check_losses, cases[0], predict_lightgbm)
        yield Comparison(step, name, fit_micl, LIGHTGBM, cases, check, target_speedup=2)


def make_scan_comparison(options: Options) -> Comparison:
    """The scan has no early exit, so random stumps take the same time as trained ones."""
    rng = np.random.default_rng(0)
    stumps = Stumps(np.arange(500), np.full(500, 32, np.uint8), rng.normal(0, 0.2, 500).astype("f"), 0)
    detector = WindowDetector(SCAN_CONFIG, sample_features(500, SCAN_CONFIG.window, rng), stumps)
    paths = sorted((options.voc / "JPEGImages").glob("*.jpg"))[: options.image_count or 30]
    cases = [np.asarray(open_image(path)) for path in paths]

    def check(_: list[Any], baseline: list[int]) -> tuple[bool, str]:
        pyramids = (SCAN_CONFIG.build_pyramid(Image.fromarray(pixels)) for pixels in cases)
        scanned = np.mean(
            [np.isfinite(initialize_scores(pyramid, SCAN_CONFIG.window, 0)).sum() for pyramid in pyramids]
        )
        expected = np.mean([count_opencv_windows(*pixels.shape[:2]) for pixels in cases])
        return scanned >= 0.98 * expected, f"{scanned:,.0f} windows per image, against {expected:,.0f}"

    def detect(pixels: np.ndarray) -> Any:
        return detector.detect([Image.fromarray(pixels)])

    return Comparison(
        "Scan of an image, 500 stumps", "OpenCV HOG", detect, HOG, cases, check, target_speedup=2
    )


def count_opencv_windows(height: int, width: int) -> int:
    """Returns the number of windows that `detectMultiScale` evaluates in its 64 pyramid levels."""
    sizes = np.rint(np.array([width, height]) / 2 ** (np.arange(64)[:, None] / 10))
    return int(((sizes - SCAN_CONFIG.window) // 4 + 1).clip(0).prod(1).sum())


def make_training_case(options: Options) -> dict[str, Any]:
    """Returns the features of random windows, each labeled by whether its image contains a person."""
    rng = np.random.default_rng(0)
    features, values, labels = sample_features(FEATURE_COUNT, SCAN_CONFIG.window, rng), [], []
    for path in sorted((options.voc / "JPEGImages").glob("*.jpg"))[:IMAGE_COUNT]:
        pyramid = SlidingWindowConfig(SCAN_CONFIG.window, scales_per_octave=1).build_pyramid(open_image(path))
        positions = np.flatnonzero(np.isfinite(initialize_scores(pyramid, SCAN_CONFIG.window, 0)))
        values.append(compute_features(pyramid, rng.permutation(positions)[:WINDOWS_PER_IMAGE], features))
        tags = read_annotation(options.voc / "Annotations" / f"{path.stem}.xml").tags
        labels += ["person" in tags] * len(values[-1])
    return {
        "values": np.concatenate(values).astype("f"),
        "labels": np.array(labels),
        "baseline_stumps": BASELINE_STUMPS,
        "candidate_stumps": CANDIDATE_STUMPS,
    }


def fit_micl(case: dict[str, Any]) -> BagBoostClassifier:
    model = BagBoostClassifier(
        "logitboost",
        stumps=case["candidate_stumps"],
        candidates=FEATURES_PER_STUMP,
        sample=None,
        random_state=0,
    )
    return model.fit(case["values"], case["labels"])


def fit_scikit_learn(case: dict[str, Any]) -> HistGradientBoostingClassifier:
    parameters = {"max_depth": 1, "min_samples_leaf": 1, "learning_rate": 1, "early_stopping": False}
    model = HistGradientBoostingClassifier(max_iter=case["baseline_stumps"], **parameters)
    return model.fit(case["values"], case["labels"])


def predict_scikit_learn(model: HistGradientBoostingClassifier, values: np.ndarray) -> np.ndarray:
    return model.decision_function(values)


def predict_lightgbm(trees: list[dict[str, Any]], values: np.ndarray) -> np.ndarray:
    """Returns the scores of LightGBM's dumped stumps."""
    scores = np.zeros(len(values))
    for tree in trees:
        is_left = values[:, tree["split_feature"]] <= tree["threshold"]
        scores += np.where(is_left, tree["left_child"]["leaf_value"], tree["right_child"]["leaf_value"])
    return scores


def check_losses(
    case: dict[str, Any], predict_baseline: Callable, candidate: list[Any], baseline: list[Any]
) -> tuple[bool, str]:
    signs = np.where(case["labels"], -1, 1)
    scores = (
        np.concatenate(candidate[0].instance_scores(case["values"])),
        predict_baseline(baseline[0], case["values"]),
    )
    candidate_loss, baseline_loss = (np.logaddexp(0, signs * logits).mean() for logits in scores)
    return candidate_loss <= baseline_loss, (
        f"loss {candidate_loss:.4f} after {case['candidate_stumps']} stumps, "
        f"against {baseline_loss:.4f} after {case['baseline_stumps']}"
    )
