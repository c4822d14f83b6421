"""Rasterizes class names in any script, without system fonts.

Matplotlib does the layout, because it bundles font fallback, shaping and bidirectional text. Pillow has no
font fallback, and shapes Arabic or Devanagari only if the system has FriBiDi.
"""

import unicodedata
from collections import Counter
from functools import cache, lru_cache
from importlib.resources import files
from pathlib import Path

import matplotlib
from matplotlib.font_manager import get_font
from matplotlib.ft2font import FT2Font, LoadFlags
from PIL import Image

FONT_PACKAGES = {"manimgx_fonts": "Noto*.ttf", "noto_cjk_sans_jp_regular": "*.otf"}
"""Noto fonts. The CJK font covers Chinese and Korean too, with the Japanese forms of shared ideographs."""
MIN_FONT_SIZE = 14
"""In pixels. Below it, the strokes of dense ideographs merge."""


def render_text(text: str, font_size: int) -> Image.Image:
    """Returns the mode "L" coverage mask of one line of text, cropped to its glyphs."""
    font = get_font(_list_font_paths())
    font.set_size(font_size, 72)
    font.set_text(text, flags=LoadFlags.NO_HINTING)
    font.draw_glyphs_to_bitmap()
    return Image.fromarray(font.get_image().copy())


@lru_cache(maxsize=8)
def make_display_names(classes: tuple[str, ...]) -> list[str]:
    """Returns a text for each class, such that no two are rendered the same.

    A character that no font has is written as its code point. Names that still look identical, such as a
    Latin and a Cyrillic "a", are prefixed with their class index.
    """
    names = ["".join(map(_escape_missing_glyph, name)) for name in classes]
    masks = [render_text(_remove_format_characters(name), MIN_FONT_SIZE) for name in names]
    keys = [(mask.size, mask.tobytes()) for mask in masks]
    counts = Counter(keys)
    return [
        name if counts[key] == 1 else prefix_class_index(name, index)
        for index, (name, key) in enumerate(zip(names, keys, strict=True))
    ]


def prefix_class_index(text: str, index: int) -> str:
    # The mark keeps the index at the left end of right-to-left text too.
    return f"\N{LEFT-TO-RIGHT MARK}#{index} {text}"


def _remove_format_characters(text: str) -> str:
    """Removes the likes of a zero-width space, which may shift a glyph by too little to be visible."""
    return "".join(character for character in text if unicodedata.category(character) != "Cf")


def _escape_missing_glyph(character: str) -> str:
    has_glyph = any(font.get_char_index(ord(character)) for font in _load_fonts())
    return character if has_glyph else f"<U+{ord(character):04X}>"


@cache
def _load_fonts() -> list[FT2Font]:
    return [FT2Font(path) for path in _list_font_paths()]


@cache
def _list_font_paths() -> list[str]:
    """Returns the font files in fallback order."""
    paths = [Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")]
    for package, pattern in FONT_PACKAGES.items():
        paths += sorted(Path(str(files(package))).glob(pattern))
    return [str(path) for path in paths if "Italic" not in path.name]
