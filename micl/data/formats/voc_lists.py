"""The text files in VOC's `ImageSets/Main`: `SPLIT.txt` lists images, and `CLASS_SPLIT.txt` tags them."""

import glob
import re
from pathlib import Path

from micl.data.formats.text import read_text
from micl.errors import InputError
from micl.structures import ABSENT, PRESENT, UNKNOWN

_CLASS_LIST_LINE = re.compile(r"(.*\S)\s+\+?(-1|0|1)")
_TAG_VALUES = {"1": PRESENT, "-1": ABSENT, "0": UNKNOWN}


def find_class_lists(directory: Path, split: str) -> list[Path]:
    return sorted(directory.glob(f"[!.]*_{glob.escape(split)}.txt"))


def read_class_lists(directory: Path, split: str) -> dict[str, dict[str, int]]:
    """Returns the tag values by class name and image stem."""
    class_lists = {}
    for path in find_class_lists(directory, split):
        lines = _read_lines(path)
        matches = [_CLASS_LIST_LINE.fullmatch(line) for line in lines]
        if not any(matches):  # A list of images with a similar name, such as small_train.txt.
            continue
        if not all(matches):
            raise InputError(
                f"{path}: the line '{lines[matches.index(None)]}' is not an image name followed by "
                "1 (present), -1 (absent) or 0 (unknown)."
            )
        class_name = path.stem.removesuffix(f"_{split}")
        class_lists[class_name] = {match[1]: _TAG_VALUES[match[2]] for match in matches if match}
    return class_lists


def read_split_stems(directory: Path, split: str) -> list[str]:
    """Returns the distinct image stems in `SPLIT.txt`, or else in the split's class lists."""
    if (path := directory / f"{split}.txt").is_file():
        stems = _read_lines(path)
    else:
        stems = [stem for tags in read_class_lists(directory, split).values() for stem in tags]
    if not stems:
        raise InputError(f"{path} is missing or empty. List one image per line, without its suffix.")
    return list(dict.fromkeys(stems))


def _read_lines(path: Path) -> list[str]:
    return list(filter(None, map(str.strip, read_text(path).splitlines())))
