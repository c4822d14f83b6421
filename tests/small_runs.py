"""Overrides for complete runs that take a few seconds."""

from micl.data.synthetic import compose_scenes

PAPER = ["+experiment=paper_tiny"]
FAST_STAGES = (
    "initializer",
    "initializer.msc",
    "segmenter",
    "segmenter.splitter.training",
    "detector.training",
)
_SMALL_HEADS = [
    "detector.training.layout.width=16",
    *(f"{stage}.schedule.{key}" for stage in FAST_STAGES for key in ("batch=3", "epochs=0", "min_steps=4")),
]
FAST = ["backbone._target_=tests.custom_components.RandomPatches", "backbone.size=48", *_SMALL_HEADS]
FAST_BUILT_IN = ["backbone.size=84", "backbone.layers=[1]", *_SMALL_HEADS]
"""Uses one block of DINOv2, so its model loads without `allow_custom_code`."""


def make_overrides(directory, recipe):
    """Returns all overrides but `out` of a run on an odd number of images, with its own cache."""
    compose_scenes(directory / "scenes", trainval=11, test=5)
    data = ["data=voc07", f"data.root={directory / 'scenes'}"]
    return [
        *data,
        *recipe,
        f"store.root={directory / 'store'}",
        "trainer.accelerator=cpu",
        "trainer.precision=32",
    ]


def read_outputs(run):
    """Returns the files of a finished run that do not depend on time, memory or paths."""
    assert (run / "metrics.json").exists()
    patterns = ("*.safetensors", "*.csv", "model.json", "detections.json", "pseudo_labels.json")
    return {path.relative_to(run): path.read_bytes() for pattern in patterns for path in run.rglob(pattern)}
