import pytest

from micl.errors import make_unknown_name_error


@pytest.mark.parametrize(("name", "expected"), [("bets", "best"), ("FAST", "fast"), ("papr", "paper")])
def test_a_close_name_is_suggested(name, expected):
    error = make_unknown_name_error("recipe", name, ["best", "fast", "paper"])
    assert f"Did you mean '{expected}'?" in str(error)


def test_a_distant_name_gets_the_valid_names_and_no_suggestion():
    error = make_unknown_name_error("recipe", "oicr", ["best", "fast", "paper"])
    assert str(error) == "Unknown recipe 'oicr'. Valid names: best, fast, paper."


def test_a_common_prefix_does_not_make_keys_close():
    error = make_unknown_name_error("key", "xyz", ["lr", "batch"], "detector.training.schedule.")
    assert "Did you mean" not in str(error)


def test_a_long_list_of_names_is_truncated():
    assert str(make_unknown_name_error("class", "cat", map(str, range(1000)))).endswith("29 and 970 more.")
