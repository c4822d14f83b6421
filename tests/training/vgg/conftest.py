import pytest

from micl.data.cache import ArrayCache
from micl.data.synthetic import compose_scenes
from micl.data.voc import VOC
from micl.engine.stage import RunContext, Stage
from micl.utils.devices import TrainerConfig


@pytest.fixture(scope="package")
def data(tmp_path_factory):
    """Eight synthetic images, of which the last has no tags."""
    compose_scenes(directory := tmp_path_factory.mktemp("scenes"), trainval=8, test=0)
    return VOC(root=directory).training()


@pytest.fixture
def stage(data, tmp_path):
    context = RunContext(data, 0, TrainerConfig("cpu", precision="32"), ArrayCache(root=tmp_path / "cache"))
    return Stage(context, tmp_path, "stage")
