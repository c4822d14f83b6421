"""The list of commands, which `micl --help` prints."""

from typing import NamedTuple


class Command(NamedTuple):
    usage: str
    summary: str


COMMANDS = {
    "demo": Command("[out=RUN]", "Train on synthetic images, without a data set."),
    "train": Command(
        "data=voc07|tags|folders|coco|yolo data.root=DIR [recipe=fast] out=RUN", "Train a detector from tags."
    ),
    "predict": Command("model=RUN images=FILE_OR_DIR out=detections.json", "Detect objects in images."),
    "evaluate": Command(
        "data=voc07 data.root=DIR (model=RUN | detections=FILE) out=metrics.json",
        "Score detections against ground-truth boxes.",
    ),
    "export": Command(
        "model=RUN format=onnx|coco|voc|yolo|voc_results out=PATH", "Export the detector or its boxes."
    ),
    "prepare": Command(
        "data=voc07 data.root=DIR [recipe=fast]", "Download data and weights, and fill the cache."
    ),
    "proposals": Command("images=FILE_OR_DIR out=proposals.npz", "Compute Selective Search proposals."),
    "boost": Command(
        "data=voc07 data.root=DIR class_name=NAME [method=cr_milboost] out=RUN", "Train a boosted detector."
    ),
}


def format_overview() -> str:
    commands = "\n".join(f"  {format_usage(name)}" for name in COMMANDS)
    return (
        f"Train an object detector from image tags alone.\n\n{commands}\n\n"
        "`micl COMMAND --help` lists a command's config groups and keys. `micl --version` prints the version."
    )


def format_usage(name: str) -> str:
    return f"micl {name} {COMMANDS[name].usage}\n      {COMMANDS[name].summary}"
