import re

from micl.utils import progress


def test_log_line_has_the_remaining_time_only_once_it_is_estimated(monkeypatch, capsys):
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", -1)
    with progress.progress_bar("features", 3) as advance:
        advance()
        advance()
    first, second, *_ = capsys.readouterr().err.splitlines()
    assert first == "features: 1/3"
    assert re.fullmatch(r"features: 2/3, \d+:\d\d:\d\d left", second)
