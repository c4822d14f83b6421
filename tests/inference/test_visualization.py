from pathlib import PurePosixPath

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

from micl.inference import visualization
from micl.inference.text_rendering import make_display_names, render_text
from micl.inference.visualization_files import make_visualization_names
from micl.structures import Detections

NAME_PAIRS = {
    "Chinese": ("猫头鹰", "长颈鹿"),
    "Korean": ("고양이", "강아지"),
    "Japanese": ("ねこ", "イヌ"),
    "Thai": ("แมว", "หมา"),
    "Devanagari": ("गाय", "शेर"),
    "Arabic": ("قطة", "كلب"),
    "Hebrew": ("כלב", "דג"),
}


@pytest.mark.parametrize("names", NAME_PAIRS.values(), ids=NAME_PAIRS)
@pytest.mark.filterwarnings("error:Glyph .* missing")
def test_names_are_drawn_with_their_own_glyphs(names):
    assert make_display_names(names) == list(names)
    first, second = (np.asarray(render_text(name, 20)) for name in names)
    assert first.any() and second.any() and not np.array_equal(first, second)


def test_arabic_letters_are_joined():
    assert ndimage.label(np.asarray(render_text("محمل", 60)) > 64)[1] == 1


@pytest.mark.parametrize(
    "classes",
    [
        ("a", "\N{CYRILLIC SMALL LETTER A}"),
        ("cat", "ca\N{ZERO WIDTH SPACE}t"),
        ("\N{TIBETAN LETTER KA}", "\N{TIBETAN LETTER KHA}"),
        ("long " * 30 + "a", "long " * 30 + "b"),
    ],
)
def test_similar_names_are_drawn_differently_even_in_one_color(classes, monkeypatch):
    monkeypatch.setattr(visualization, "_get_class_color", lambda label: (255, 255, 255))
    first, second = (
        visualization.draw_detections(
            Image.new("RGB", (320, 200)),
            Detections(torch.tensor([[10.0, 50, 90, 90]]), torch.ones(1), torch.tensor([label])),
            classes,
        )
        for label in (0, 1)
    )
    assert (np.abs(np.asarray(first, int) - np.asarray(second)).max(-1) > 100).sum() > 10


NAME_PIECES = st.sampled_from(["a", "A", ".png", ".jpg", ".boxes", ".boxes.jpg/a", "猫" * 40])
IMAGE_NAMES = st.builds(
    lambda pieces, suffix: "a" + "".join(pieces) + suffix,
    st.lists(NAME_PIECES, max_size=3),
    st.sampled_from([".jpg", ".JPG", ".png"]),
)


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(IMAGE_NAMES, unique=True, max_size=20))
def test_visualization_names_are_unique_and_legal_on_any_file_system(image_names):
    paths = [PurePosixPath(name.casefold()) for name in make_visualization_names(image_names)]
    assert len(set(paths)) == len(image_names)
    assert not set(paths) & {directory for path in paths for directory in path.parents}
    assert all(len(path.name.encode()) <= 255 for path in paths)
