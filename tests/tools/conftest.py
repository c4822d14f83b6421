import re
import runpy
import sys
from pathlib import Path

import pytest

TOOLS = Path(__file__).parents[2] / "tools"


@pytest.fixture
def run_tool(monkeypatch, capsys):
    """Runs a tool in this process, and returns its exit status and its output with spaces collapsed."""
    monkeypatch.syspath_prepend(TOOLS)

    def run(name, *overrides):
        monkeypatch.setattr(sys, "argv", [name, *map(str, overrides)])
        try:
            status = runpy.run_path(str(TOOLS / name))["main"]() or 0
        except SystemExit as exit_request:
            status = exit_request.code
        return status, re.sub(" +", " ", "".join(capsys.readouterr()))

    return run
