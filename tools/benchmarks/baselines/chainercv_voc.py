"""chainercv's `eval_detection_voc`. It is single-threaded.

The package's C extension does not build on Python 3.11 or later. Evaluation does not use it, so the two
required modules are executed unchanged from the source archive.
"""

import subprocess
import sys
import tarfile
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

VERSION = "0.13.1"
ARCHIVE = Path(sys.prefix) / f"chainercv-{VERSION}.tar.gz"


def prepare(thread_count: int) -> Callable[[dict[str, Any]], dict[str, Any]]:
    if not ARCHIVE.exists():
        download = ["download", "-qq", "--no-deps", "--no-build-isolation", "--dest", sys.prefix]
        if subprocess.run([sys.executable, "-m", "pip", *download, f"chainercv=={VERSION}"]).returncode:
            raise ImportError("chainercv could not be downloaded")
    # chainercv uses Chainer only to select NumPy or CuPy for an array.
    sys.modules["chainer.backends"] = SimpleNamespace(cuda=SimpleNamespace(get_array_module=lambda _: np))
    load_module("chainercv.utils.bbox.bbox_iou")
    voc = load_module("chainercv.evaluations.eval_detection_voc")

    def compute_ap(case: dict[str, Any]) -> dict[str, Any]:
        """Makes the same two calls as `eval_detection_voc`, and also returns the curves."""
        with np.errstate(invalid="ignore"):
            precision, recall = voc.calc_detection_voc_prec_rec(*case["columns"])
        ap = voc.calc_detection_voc_ap(precision, recall, use_07_metric=case["eleven_point"])
        return {"ap": ap, "curves": list(zip(precision, recall, strict=True))}

    return compute_ap


def load_module(name: str) -> ModuleType:
    sys.modules[name] = module = ModuleType(name)
    with tarfile.open(ARCHIVE) as archive:
        exec(archive.extractfile(f"chainercv-{VERSION}/{name.replace('.', '/')}.py").read(), vars(module))
    return module
