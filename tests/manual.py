"""Reads the code blocks of the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *dict.fromkeys(re.findall(r"\| \[.*\]\((docs/.*)\)", (ROOT / "README.md").read_text()))]


def read_blocks(page):
    """Returns the language and the text of each fenced block."""
    return re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def write_file_block(block, directory):
    """Writes a block whose first line is a comment with a file name. Returns whether it is such a block."""
    if match := re.match(r"# ([\w/]+\.(?:py|yaml))\n", block):
        (path := directory / match[1]).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(block[match.end() :])
    return bool(match)
