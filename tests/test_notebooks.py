from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests import small_runs

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.slow


@pytest.fixture
def run_notebook(tmp_path, monkeypatch):
    """Runs a notebook with `source` added to its parameters, and counts the images that it shows."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("MICL_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("MPLBACKEND", raising=False)

    def run_notebook(name, source):
        notebook = nbformat.read(ROOT / "notebooks" / name, as_version=4)
        (parameters,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
        parameters.source += f"\n{source}"
        NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
        outputs = (output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ()))
        return sum("image/png" in data or "image/jpeg" in data for data in outputs)

    return run_notebook


def test_the_notebook_on_own_images_writes_visualizations_and_a_yolo_set(run_notebook, tmp_path):
    assert (
        run_notebook(
            "own-images.ipynb",
            f"OVERRIDES, SCENE_COUNT = {[*small_runs.FAST_BUILT_IN, 'data.holdout=0.4']}, 16",
        )
        == 3
    )
    assert len(list(tmp_path.glob("runs/own-images/pictures/*.jpg"))) == 17
    assert any(path.read_text() for path in tmp_path.glob("runs/own-images/yolo/labels/*.txt"))


def test_the_tour_shows_every_stage(run_notebook, tmp_path):
    assert (
        run_notebook(
            "method-tour.ipynb", f"OVERRIDES = {small_runs.make_overrides(tmp_path, small_runs.FAST)}"
        )
        == 6
    )
