"""A progress bar for long runs that somebody is watching."""

import sys
from collections.abc import Iterable, Iterator
from typing import TextIO

DELAY_SECONDS = 2.0


def track[T](items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Yield the items, under a bar once they have taken a while. Logs and pipes get no bar.

    JAX returns before it has computed, so wait for each item's result to make the bar truthful.
    """
    if (screen := _screen()) is None:
        yield from items
        return
    from tqdm import tqdm

    with tqdm(items, description, total, file=screen, delay=DELAY_SECONDS, leave=False) as bar:
        yield from bar


def _screen() -> TextIO | None:
    """The stream that a person is looking at, if there is one."""
    if sys.stderr is not None and sys.stderr.isatty():
        return sys.stderr
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if not hasattr(getattr(shell, "kernel", None), "get_parent"):
        return None
    # A front end offers to answer `input()`. A program that executes a notebook does not.
    request = shell.kernel.get_parent()  # type: ignore[union-attr]
    return sys.stdout if request.get("content", {}).get("allow_stdin") else None
