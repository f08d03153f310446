"""Saving and loading. Only a formula model imports the formula front end."""

import os
import pathlib
import sys
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxreg.backend.programs import holds_tracer
from jaxreg.errors import FormatError, InputError
from jaxreg.models.result import Fit
from jaxreg.models.schemes import is_grouped
from jaxreg.precision import in_float64
from jaxreg.saving.archive import pack, unpack
from jaxreg.saving.atomic import write_atomically
from jaxreg.saving.fits import read_fit, read_path, write_fit, write_path
from jaxreg.saving.records import Document, Record
from jaxreg.tuning.paths import Path

if TYPE_CHECKING:
    from jaxreg.formula import Model

_TOO_DEEP = "it is nested too deeply"


def save(path: str | os.PathLike[str], model: "Fit | Model") -> None:
    """Write a fit, a batch of fits or a formula model to a file, without its training rows.

    An earlier file is replaced in one step, so a save that fails leaves it whole.
    :doc:`/guides/saving` says what the file holds.

    Parameters
    ----------
    path
        Used as given. The conventional suffix is ``.jaxreg``.
    model
        A :class:`Fit`, a :class:`Path` or a :class:`formula.Model`.

    Examples
    --------
    >>> import os, tempfile, jaxreg
    >>> fit = jaxreg.fit_linear([[0.0], [1.0], [2.0]], [1.0, 3.0, 5.0])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     jaxreg.save(f"{folder}/line.jaxreg", fit)
    ...     os.listdir(folder)
    ['line.jaxreg']
    """
    target = _as_path(path)
    try:
        document = _write(model)
        _read(Record(document))  # What could not be loaded is never written.
        content = pack(document)
    except FormatError as error:
        raise InputError(f"Cannot save this model: {error}.") from None
    except RecursionError:
        raise InputError(f"Cannot save this model: {_TOO_DEEP}.") from None
    write_atomically(target, content)


def load(path: str | os.PathLike[str]) -> Any:
    """Read the fit, batch of fits or formula model that :func:`save` wrote.

    It predicts bit for bit as the original does, and nothing in the file is run as code.

    Raises
    ------
    FormatError
        If the file is truncated, altered, of another kind, or in a later version of the format.

    Examples
    --------
    >>> import tempfile, jaxreg
    >>> fit = jaxreg.fit_linear([[0.0], [1.0], [2.0]], [1.0, 3.0, 5.0])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     jaxreg.save(f"{folder}/line.jaxreg", fit)
    ...     loaded = jaxreg.load(f"{folder}/line.jaxreg")
    >>> jaxreg.predict(loaded, [[3.0]]).round(6).tolist()
    [7.0]
    """
    with _as_path(path).open("rb") as file:
        try:
            model = _read(unpack(file))
        except (FormatError, RecursionError) as error:
            reason = error if isinstance(error, FormatError) else _TOO_DEEP
            raise FormatError(f"Cannot load {os.fspath(path)!r}: {reason}.") from None
    return _as_fitted(model) if isinstance(model, Fit) else model


def _as_path(path: object) -> pathlib.Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"The file's path comes first, but a {type(path).__name__} was given.")
    return pathlib.Path(path)


def _write(model: Any) -> Document:
    if holds_tracer(model):
        raise InputError("This fit is traced. Return it from jit, vmap or grad, then save it.")
    # Exact types, as a subclass would silently lose its own fields.
    if type(model) is Fit:
        version = {"version": 3} if is_grouped(model.model) else {}
        return {**version, "kind": "fit", "fit": write_fit(model)}
    if type(model) is Path:
        return {"kind": "path", **write_path(model)}
    formula = sys.modules.get("jaxreg.formula")
    if formula is None or type(model) is not formula.Model:
        raise InputError(
            f"model must be a Fit, a Path or a formula model, but is a {type(model).__name__}. If "
            "it holds one of those, save that."
        )
    from jaxreg.saving.formulas import write_model

    return {"kind": "formula", **write_model(model)}


def _read(record: Record) -> "Fit | Model":
    kind = record["kind"].one_of(["fit", "path", "formula"])
    if kind != "formula":
        return read_path(record) if kind == "path" else read_fit(record["fit"])
    from jaxreg.saving.formulas import read_model

    return read_model(record)


def _as_fitted(fit: Fit) -> Fit:
    """The kind of arrays that a fitter returns: JAX's, or NumPy's for float64 with x64 off."""
    is_wide = any(leaf.dtype == np.float64 for leaf in jax.tree.leaves(fit))
    with jax.ensure_compile_time_eval():
        placed: Fit = in_float64(lambda: jax.device_put(fit)) if is_wide else jax.device_put(fit)
    return placed
