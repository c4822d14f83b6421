"""Lists the images in a directory or a dataset, and reports all that cannot be read."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from micl.data.images import check_decodable, read_upright_size
from micl.errors import InputError
from micl.structures import Photo

SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif", ".ppm", ".pgm"),
    *(".heic", ".heif", ".hif"),
)
DECODER_THREADS = 4
"""Bounds memory use: each thread may hold a full-size image."""


def photo_names(directory: Path) -> list[str]:
    """Returns the sorted relative POSIX paths of the images under `directory`, skipping hidden entries."""
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory. Check the path.")
    return sorted(_walk_directory(directory, "", frozenset()))


def find_images(path: Path) -> tuple[list[Photo], list[str]]:
    """Returns the image at `path` or those under it, with ids from 1, and an error per unreadable file."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Specify an image or a directory of images.")
    directory, names = (path, photo_names(path)) if path.is_dir() else (path.parent, [path.name])
    if not names:
        raise InputError(f"{path} contains no images. The supported suffixes are {', '.join(SUFFIXES)}.")
    return _read_headers(directory, names, range(1, len(names) + 1))


def read_listed_images(
    directory: Path, names: Sequence[str], ids: Sequence[int | str] | None = None, key: str = "data.root"
) -> list[Photo]:
    """Reads the headers of `names`, and raises `InputError` if any is unreadable.

    `ids` defaults to 1, 2, ... `key` is the config key that sets `directory`, for the error message.
    """
    images, errors = _read_headers(directory, names, range(1, len(names) + 1) if ids is None else ids)
    if errors and not any(os.path.lexists(directory / name) for name in names):
        raise InputError(
            f"None of the {len(names)} listed images is in {directory}: the first would be "
            f"{directory / names[0]}. Check {key}."
        )
    if errors:
        # Truncated images are reported in the same message, so that the user can fix all at once.
        raise _make_unreadable_error(errors + _collect_decoding_errors(images))
    return images


def check_images(images: Sequence[Photo]) -> None:
    """Raises an `InputError` that names every missing or truncated image."""
    if errors := _collect_decoding_errors(images):
        raise _make_unreadable_error(errors)


def _walk_directory(directory: Path, prefix: str, ancestors: frozenset[Path]) -> Iterator[str]:
    if (real_path := directory.resolve()) in ancestors:  # A symbolic link cycle.
        return
    try:
        # Unlike `Path.iterdir`, `scandir` needs no system call per entry to tell directories from files.
        with os.scandir(directory) as iterator:
            entries = [entry for entry in iterator if not entry.name.startswith(".")]
    except OSError as error:
        raise InputError(f"{directory} cannot be read: {error}.") from error
    for entry in entries:
        name = entry.name
        # `DirEntry.is_dir` raises on a symbolic link to itself.
        if (directory / name).is_dir() if entry.is_symlink() else entry.is_dir():
            yield from _walk_directory(directory / name, f"{prefix}{name}/", ancestors | {real_path})
        elif name.lower().endswith(SUFFIXES):
            yield prefix + name


def _read_headers(
    directory: Path, names: Sequence[str], ids: Sequence[int | str]
) -> tuple[list[Photo], list[str]]:
    images, errors = [], []
    for name, image_id in zip(names, ids, strict=True):
        path = directory / name
        try:
            images.append(Photo(path, name, *read_upright_size(path), image_id))
        except InputError as error:
            errors.append(str(error))
    return images, errors


def _get_decoding_error(image: Photo) -> str | None:
    try:
        check_decodable(image.path)
    except InputError as error:
        return str(error)
    return None


def _collect_decoding_errors(images: Sequence[Photo]) -> list[str]:
    with ThreadPoolExecutor(DECODER_THREADS) as pool:
        return [error for error in pool.map(_get_decoding_error, images) if error]


def _make_unreadable_error(errors: Sequence[str]) -> InputError:
    count = "1 image" if len(errors) == 1 else f"{len(errors)} images"
    return InputError(
        "\n  ".join([f"{count} cannot be used. Replace each, or remove it from the dataset:", *errors])
    )
