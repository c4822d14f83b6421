"""`suspect_tags.csv`: the tags that are probably incorrect."""

from collections.abc import Sequence
from pathlib import Path

from micl.structures import TaggedPhotos
from micl.utils.files import write_csv


def write_suspects(path: Path, data: TaggedPhotos, suspects: Sequence[tuple[int, int, float]]) -> None:
    """Writes a row per (image index, label, confidence that the tag is correct), by ascending confidence."""
    rows = [
        (data.photos[image_index].name, data.classes[label], f"{confidence:.6g}")
        for image_index, label, confidence in sorted(suspects, key=lambda suspect: suspect[2])
    ]
    write_csv(path, [("image", "tag", "confidence"), *rows])
