"""`micl demo`: trains on a generated data set."""

from dataclasses import dataclass, replace

from filelock import FileLock

from micl.commands import train
from micl.data.cache import get_cache_directory
from micl.data.synthetic import compose_scenes
from micl.data.voc import VOC
from micl.inference.predictor import Predictor
from micl.utils import progress


@dataclass(frozen=True, kw_only=True)
class Settings(train.Settings):
    scenes: int = 96
    """The number of training images. A third as many are generated for evaluation."""


def run(settings: Settings) -> Predictor | None:
    directory = get_cache_directory() / "datasets" / f"demo-{settings.scenes}"
    directory.mkdir(parents=True, exist_ok=True)
    with FileLock(directory / ".lock"):
        compose_scenes(directory, trainval=settings.scenes, test=settings.scenes // 3)
    progress.log_info(
        f"The images in {directory} are synthetic: objects from four scikit-image samples, on plain "
        "backgrounds. They show that training works, and say nothing about accuracy on real images."
    )
    return train.run(replace(settings, data=VOC(root=directory)))
