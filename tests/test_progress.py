"""The bar shows in a terminal or a live notebook, once a run is long, and nowhere else."""

import sys
from types import SimpleNamespace

import pytest

from jaxreg import progress


def shown(capsys):
    assert list(progress.track(iter("abc"), "Counting", total=3)) == ["a", "b", "c"]
    return ["Counting" in text for text in capsys.readouterr()]


def test_a_terminal_shows_only_long_runs(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(progress, "DELAY_SECONDS", 1e6)
    assert shown(capsys) == [False, False]
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    assert shown(capsys) == [False, True]


def test_a_pipe_shows_nothing(capsys, monkeypatch):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    assert shown(capsys) == [False, False]


@pytest.mark.parametrize("is_live", [True, False])
def test_a_notebook_shows_a_bar_only_to_a_person(is_live, capsys, monkeypatch):
    kernel = SimpleNamespace(get_parent=lambda: {"content": {"allow_stdin": is_live}})
    ipython = SimpleNamespace(get_ipython=lambda: SimpleNamespace(kernel=kernel))
    monkeypatch.setitem(sys.modules, "IPython", ipython)
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    assert shown(capsys) == [is_live, False]
