import runpy
from pathlib import Path


def test_the_reference_page_is_current():
    tool = runpy.run_path(str(Path(__file__).parents[2] / "tools/config-reference"))
    expected = tool["format_reference"]()
    assert "| `max_rounds` | int > 0 | `2` |" in expected
    assert tool["REFERENCE_PATH"].read_text(encoding="utf-8") == expected, "Run tools/config-reference."
