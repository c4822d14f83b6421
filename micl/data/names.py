"""Matches the image names in tables and annotation files to known paths."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from urllib.parse import unquote

from micl.data.listing import SUFFIXES, photo_names
from micl.errors import InputError

PathKey = tuple[str, ...]
"""The components of a normalized path. The empty tuple matches nothing."""

_URL = re.compile(r"(?:https?://|.*/local-files/\?d=)([^?#]*).*")
_UPLOAD_PATH = re.compile(r"(.*/)?(upload|upload/\d+|images/\d+)/[0-9a-f]{8}-[^/]+")


class NameIndex:
    """Looks up known paths in time proportional to the path depth.

    A name may differ from its path by backslashes, letter case, a missing suffix, leading directories,
    leading zeros of a numeric stem, or Label Studio's renaming of uploads.
    """

    def __init__(self, names: Iterable[str]) -> None:
        self._keys = {name: _split_path(name) for name in names}
        self._stems: dict[str, list[str]] = defaultdict(list)
        for name in self._keys:
            self._stems[_remove_suffix(name)].append(name)
        self._indexes: dict[Callable[[PathKey], PathKey], _TrailingPathIndex] = {}

    def find_name(self, name: str, location: str) -> str | None:
        """Returns the known path that `name` refers to, or None. `location` prefixes error messages."""
        if name in self._keys:
            return name
        if len(matches := self._stems.get(name) or self._find_matches(_split_path(name))) > 1:
            raise InputError(
                f"{location}: '{name}' could be {matches[0]} or {matches[1]}. Specify its full path."
            )
        return matches[0] if matches else None

    def find_names(self, locations: Mapping[str, str]) -> dict[str, str | None]:
        """Calls `find_name` for each name and location. Refuses two different paths with the same match."""
        matches = {name: self.find_name(name, location) for name, location in locations.items()}
        first_names: dict[str, str] = {}
        for name, match in matches.items():
            other = name if match is None else first_names.setdefault(match, name)
            if other != name and _get_stem_key(_split_path(other)) != _get_stem_key(_split_path(name)):
                raise InputError(
                    f"{locations[name]}: '{name}' and '{other}' would both be {match}. "
                    "Specify each image's path relative to data.root."
                )
        return matches

    def _find_matches(self, key: PathKey) -> Sequence[str]:
        for transform_name, transform_known in _MATCH_RULES:
            if query := transform_name(key):
                if transform_known not in self._indexes:  # Lazily: most files need only the first rule.
                    self._indexes[transform_known] = _TrailingPathIndex(
                        (transform_known(known_key), name) for name, known_key in self._keys.items()
                    )
                if matches := self._indexes[transform_known].find_paths(query):
                    return matches
        return ()


class _TrailingPathIndex:
    """Finds the paths that end with a key, or else the longest path that the key ends with."""

    def __init__(self, entries: Iterable[tuple[PathKey, str]]) -> None:
        self._complete: dict[PathKey, list[str]] = defaultdict(list)
        self._trailing: dict[PathKey, list[str]] = defaultdict(list)
        for key, name in entries:
            self._complete[key].append(name)
            for start in range(1, len(key)):
                self._trailing[key[start:]].append(name)

    def find_paths(self, key: PathKey) -> Sequence[str]:
        matches = self._complete.get(key) or self._trailing.get(key)
        shorter_matches = (self._complete.get(key[start:]) for start in range(1, len(key)))
        return matches or next(filter(None, shorter_matches), ())


def resolve_image_names(
    directory: Path, locations: Mapping[str, str], image_names: Sequence[str] | None = None
) -> dict[str, str]:
    """Maps each name in `locations` to its image's path under `directory`, or to itself if none matches.

    If no name matches with its directories, the file was written for another directory layout, and unique
    file names are matched instead. `image_names` is `photo_names(directory)`, if already computed.
    """
    index = NameIndex(photo_names(directory) if image_names is None else image_names)
    matches = index.find_names(locations)
    if not any(matches.values()):
        file_names = {name: _split_path(name)[-1] for name in locations}
        if len(set(file_names.values())) == len(file_names):
            matches = {name: index.find_name(file_names[name], locations[name]) for name in locations}
    for name, match in matches.items():
        if (
            (Path(name).is_absolute() or ".." in name.split("/"))
            and (directory / name).is_file()
            and not (match and (directory / match).samefile(directory / name))
        ):
            raise InputError(
                f"{locations[name]}: {name} is not under {directory}. Set data.root to a directory above it."
            )
    return {name: match or name for name, match in matches.items()}


def match_annotation_files(
    image_names: Iterable[str], annotation_names: Iterable[str], location: str
) -> dict[str, str | None]:
    """Maps each image path to the path of its per-image annotation file, such as `a.jpg` to `a.xml`.

    An equal stem takes precedence. An image without one gets `a.jpg.xml`, unless that file already belongs
    to `a.jpg.jpg`. `location` prefixes error messages.
    """

    def match_stems(stems: Mapping[str, str], candidates: Iterable[str]) -> dict[str, str | None]:
        # A common suffix prevents the `.JPG` of the stem `a.JPG` from being taken for the suffix.
        files = {name.rpartition(".")[0] + ".stem": name for name in candidates}
        keys = NameIndex(files).find_names({f"{stem}.stem": location for stem in stems.values()})
        return {name: files.get(keys[f"{stem}.stem"] or "") for name, stem in stems.items()}

    annotation_names = list(annotation_names)
    matches = match_stems({name: _remove_suffix(name) for name in image_names}, annotation_names)
    assigned = set(matches.values())
    unmatched = {name: name for name, match in matches.items() if match is None}
    return matches | match_stems(unmatched, (name for name in annotation_names if name not in assigned))


def _split_path(name: str) -> PathKey:
    path = name.strip().replace("\\", "/")
    if url := _URL.fullmatch(path):
        path = unquote(url[1])
    components = unicodedata.normalize("NFKC", path).casefold().split("/")
    return tuple(component for component in components if component not in ("", ".")) or ("",)


def _remove_suffix(name: str) -> str:
    stem, dot, suffix = name.rpartition(".")
    return stem if stem and (dot + suffix).lower() in SUFFIXES else name


def _get_path_key(key: PathKey) -> PathKey:
    return key


def _get_stem_key(key: PathKey) -> PathKey:
    return (*key[:-1], _remove_suffix(key[-1]))


def _get_suffixless_key(key: PathKey) -> PathKey:
    return key if key == _get_stem_key(key) else ()


def _get_numeric_key(key: PathKey) -> PathKey:
    # A spreadsheet converts the name 000012 to the number 12, and pandas may write that as 12.0.
    number = key[-1].removesuffix(".0")
    return (*key[:-1], number.lstrip("0")) if number.isdecimal() else ()


def _get_numeric_stem_key(key: PathKey) -> PathKey:
    return _get_numeric_key(_get_stem_key(key))


def _get_file_name_key(key: PathKey) -> PathKey:
    """Returns the file name as Label Studio stores an upload: underscores for spaces, and no punctuation."""
    return (re.sub(r"[^-\w.]", "", key[-1].replace(" ", "_")),)


def _get_upload_key(key: PathKey) -> PathKey:
    """Returns the file name of a Label Studio upload, `upload/PROJECT/8_HEX_DIGITS-NAME`."""
    return _get_file_name_key((unquote(key[-1]).casefold(),)) if _UPLOAD_PATH.fullmatch("/".join(key)) else ()


def _get_original_upload_key(key: PathKey) -> PathKey:
    """Returns the name that a Label Studio upload had before it received its random prefix."""
    return tuple(name.partition("-")[2] for name in _get_upload_key(key))


_MATCH_RULES = (
    (_get_path_key, _get_path_key),
    (_get_path_key, _get_stem_key),
    (_get_stem_key, _get_suffixless_key),
    (_get_numeric_key, _get_numeric_stem_key),
    (_get_upload_key, _get_file_name_key),
    (_get_file_name_key, _get_upload_key),
    (_get_original_upload_key, _get_file_name_key),
    (_get_file_name_key, _get_original_upload_key),
)
"""Pairs of transforms, for the name and for the known paths. The first pair with equal keys wins."""
