"""Saying which extra to install when a front end's dependency is missing."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def requiring(extra: str) -> Iterator[None]:
    """Wrap the imports of the module that has this extra's name."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"jaxreg.{extra} needs {error.name}. In jaxreg's source folder, run: "
            f'pip install ".[{extra}]"',
            name=error.name,
        ) from error
