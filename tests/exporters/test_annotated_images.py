from hypothesis import given, settings
from hypothesis import strategies as st

from micl.exporters.annotated_images import make_file_stems


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.text("aA./\\-2 \n猫", max_size=4) | st.just("猫" * 300), max_size=12))
def test_stems_are_single_file_names_that_differ_on_any_file_system(names):
    stems = make_file_stems(names)
    assert len({stem.casefold() for stem in stems}) == len(names)
    for stem in stems:
        assert not set(stem) & set("/\\\n") and stem[0] not in ". " and len(stem.encode()) < 250


def test_duplicate_names_are_numbered():
    assert make_file_stems(["a", "a-2", "A", "a"]) == ["a", "a-2", "A-3", "a-4"]


def test_an_ordinary_name_is_kept():
    assert make_file_stems(["image (1), copy", "000012", "é"]) == ["image (1), copy", "000012", "é"]
