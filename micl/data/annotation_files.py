"""Directories with an annotation file per image: pairs the files, and infers splits from directory names."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path

from micl.data.names import match_annotation_files
from micl.errors import InputError
from micl.utils.messages import format_list

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_CONTENT_WORDS = re.compile(r"(jpeg)?images?|imgs?|photos?|annotations?|labels?|xmls?")
"""Words in a directory name that say what type of file it contains, and so differ within a pair."""


def list_annotation_files(directory: Path, suffix: str) -> list[str]:
    """Returns the sorted relative POSIX paths that end with `suffix` in any case, except hidden ones."""
    names, visited = [], set()
    for parent, subdirectories, files in os.walk(directory, followlinks=True):
        is_repeated = (real_path := os.path.realpath(parent)) in visited  # A symbolic link cycle.
        visited.add(real_path)
        subdirectories[:] = [] if is_repeated else sorted(name for name in subdirectories if name[0] != ".")
        prefix = Path(parent).relative_to(directory)
        names += [
            (prefix / name).as_posix() for name in files if name[0] != "." and name.lower().endswith(suffix)
        ]
    return sorted(names)


def pair_annotation_files(
    image_names: Iterable[str], annotation_names: Iterable[str], directory: Path
) -> dict[str, str]:
    """Maps each image that has an annotation file to that file's path under `directory`.

    Equal paths take precedence. Then `train/images/a.jpg` matches `train/labels/a.txt`, and
    `Validation_Images/a.jpg` matches `Validation_Annotations/a.xml`. If nothing matches, only the
    split and the file name are compared.
    """
    image_names, annotation_names = list(image_names), list(annotation_names)
    pairs: dict[str, str] = {}

    def match_remaining(get_key: Callable[[str], str], exact: bool) -> None:
        assigned, files_by_key = set(pairs.values()), defaultdict(list)
        for name in annotation_names:
            if name not in assigned:
                files_by_key[get_key(name)].append(name)
        keys = {name: get_key(name) for name in image_names if name not in pairs}
        if exact:
            keys_by_stem = {_remove_suffix(key): key for key in files_by_key}
            matches = {key: keys_by_stem.get(_remove_suffix(key)) for key in keys.values()}
        else:
            matches = match_annotation_files(keys.values(), files_by_key, str(directory))
        for name, key in keys.items():
            if len(files := files_by_key.get(matches[key] or "", [])) > 1:
                raise InputError(f"{directory}: {name} could be annotated by {files[0]} or {files[1]}.")
            if files:
                pairs[name] = files[0]

    match_remaining(str, exact=True)
    match_remaining(_remove_content_words, exact=True)
    match_remaining(_remove_content_words, exact=False)
    if not pairs and len(set(map(_get_split_and_file_name, image_names))) == len(image_names):
        match_remaining(_get_split_and_file_name, exact=False)
    return pairs


def group_by_split(image_names: Sequence[str], pairs: Mapping[str, str]) -> dict[str, list[str]]:
    """Groups images into `train`, `val` and `test` by their directory names, for a dataset without lists.

    Without a training directory, the images outside any split are for training. A directory is skipped if
    none of its images is in `pairs`, because it may contain masks, previews or unlabeled images.
    """
    annotated_directories = set(map(_get_directory_name, pairs))
    groups: dict[str | None, list[str]] = defaultdict(list)
    for name in image_names:
        if (directory_name := _get_directory_name(name)) in annotated_directories:
            groups[_infer_split(directory_name)].append(name)
    if "train" not in groups and None in groups:
        groups["train"] = groups[None]
    return {split: names for split, names in groups.items() if split is not None}


def describe_unannotated_images(image_names: Sequence[str], suffix: str) -> list[str]:
    """Returns the summary's note on images without an annotation file, if there are any."""
    listed = f"{len(image_names):,} ({format_list(image_names)})"
    return [f"Images with no {suffix} file, read as having no class: {listed}."] if image_names else []


def describe_unpaired_files(annotation_names: Iterable[str], pairs: Mapping[str, str]) -> list[str]:
    """Returns the summary's note on annotation files without an image, if there are any."""
    names = sorted(set(annotation_names) - set(pairs.values()))
    return [f"Annotation files with no image: {len(names):,} ({format_list(names)})."] if names else []


@lru_cache
def _infer_split(directory_name: str) -> str | None:
    """The innermost name decides, so `train_test/val` is `val`. `TrainImages` and `val2017` also count."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", directory_name)
    return next((SPLIT_WORDS[word] for word in map(str.lower, reversed(words)) if word in SPLIT_WORDS), None)


def _remove_content_words(name: str) -> str:
    return "/".join(
        filter(None, (_normalize_directory_name(_get_directory_name(name)), _get_file_name(name)))
    )


@lru_cache
def _normalize_directory_name(directory_name: str) -> str:
    components = (
        "_".join(word for word in re.split(r"[-_ ]", component) if not _CONTENT_WORDS.fullmatch(word))
        for component in directory_name.lower().split("/")
    )
    return "/".join(filter(None, components))


def _get_split_and_file_name(name: str) -> str:
    return "/".join(filter(None, (_infer_split(_get_directory_name(name)), _get_file_name(name))))


def _get_directory_name(name: str) -> str:
    return name.rpartition("/")[0]


def _get_file_name(name: str) -> str:
    return name.rpartition("/")[2]


def _remove_suffix(name: str) -> str:
    return name.rpartition(".")[0]
