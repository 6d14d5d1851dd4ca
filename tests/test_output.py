import sys

import pytest

from raymoe import output


def progress_over(seconds, monkeypatch, capsys, terminal):
    """What a read of 1 MB a second shows."""
    now = [0]
    monkeypatch.setattr(output.time, "monotonic", lambda: now[0])
    monkeypatch.setattr(sys.stderr, "isatty", lambda: bool(terminal))
    monkeypatch.setenv("TERM", terminal or "xterm")
    with output.Progress("Reading [b]", seconds * 10**6) as shown:
        for now[0] in range(1, seconds + 1):
            shown.advance(10**6)
    return capsys.readouterr().err


@pytest.mark.parametrize("terminal", [None, "xterm"])
def test_a_short_read_shows_no_progress(monkeypatch, capsys, terminal):
    assert progress_over(1, monkeypatch, capsys, terminal) == ""


@pytest.mark.parametrize(("terminal", "has_rich"), [(None, True), ("dumb", True), ("xterm", False)])
def test_progress_is_plain_and_rare_where_no_bar_can_be_drawn(monkeypatch, capsys, terminal, has_rich):
    if not has_rich:
        monkeypatch.setitem(sys.modules, "rich", None)
    first, *more, last = progress_over(100, monkeypatch, capsys, terminal).splitlines()
    assert first == "Reading [b]: 2 of 100 MB, 1.0 MB/s, 98 s left"
    assert (len(more), last) == (3, "Reading [b]: 100 MB in 100 s")


def test_progress_is_a_bar_on_a_terminal(monkeypatch, capsys):
    shown = progress_over(100, monkeypatch, capsys, "xterm")
    assert "Reading [b] " in shown and "2.0/100.0 MB" in shown and "100.0/100.0 MB" in shown
    assert shown.endswith("Reading [b]: 100 MB in 100 s\n") and " left" not in shown
