"""The labels of data frames. Arguments are read by position, so their labels must agree."""

import zlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from jaxreg.errors import InputError


def column_names(data: Any) -> list[Any]:
    """Those of a pandas, polars or Arrow table. An array has none."""
    if isinstance(data, np.ndarray):
        return []
    if hasattr(type(data), "column_names"):
        return list(data.column_names)
    return list(data.columns) if hasattr(type(data), "columns") else []


def to_numpy(data: Any, dtype: Any = None) -> np.ndarray:
    """`np.asarray`, also for 128-bit integers and string views, which convert only to lists."""
    try:
        return np.asarray(data, dtype)
    except Exception:  # Each library raises its own.
        if hasattr(type(data), "to_list"):
            return np.array(data.to_list(), object)
        if hasattr(type(data), "iter_rows"):
            return np.array(list(data.iter_rows()), object)
        raise


def hash_names(names: Sequence[Any]) -> Int[np.ndarray, " p"]:
    """Names as numbers. As static text, they would keep fits out of each other's `scan`."""
    return np.array([zlib.crc32(f"{name}".encode(errors="replace")) for name in names], "u4").view(
        "i4"
    )


def check_rows(**arguments: Any) -> None:
    """Refuse pandas arguments that would pair one row, or one column, with another."""
    given = [(k, v) for k, v in arguments.items() if v is not None and hasattr(v, "iloc")]
    for name, data in given[1:]:
        first, wanted = given[0]
        if len(data) == len(wanted) and not data.index.equals(wanted.index):
            raise InputError(
                f"The index of {name} differs from that of {first}, so their rows may not match. "
                f"Pass {name}.loc[{first}.index] to pair them by label, or {name}.to_numpy() to "
                "pair them by position."
            )
        ours, theirs = column_names(data), column_names(wanted)
        if ours != theirs and len(ours) == len(theirs) and set(ours) == set(theirs):
            raise InputError(f"{name} has the columns of {first}, but in another order.")


def check_per_column(names: list[Any], **arguments: Any) -> None:
    """Refuse a Series with a value for each column, if its index does not list them."""
    for name, values in arguments.items():
        is_per_column = hasattr(values, "iloc") and len(names) == len(values)
        if is_per_column and list(values.index) not in (names, list(range(len(names)))):
            raise InputError(
                f"The index of {name} differs from the columns of X. Pass "
                f"{name}.loc[X.columns], or {name}.to_numpy() to pair them by position."
            )


def check_columns(fit: Any, X: Any) -> Any:
    """Refuse a frame whose columns are not the fit's. If that is traced, say whether they are."""
    theirs = getattr(fit, "column_hashes", None)
    if theirs is None or not (names := column_names(X)):
        return True
    # Averaging fits turns the hashes to floats. A wrong number of columns has its own message.
    if theirs.dtype.kind != "i" or theirs.shape[-1:] != (len(names),):
        return True
    theirs = theirs if isinstance(theirs, jax.core.Tracer) else np.asarray(theirs)
    ours, positions = (
        np.broadcast_to(hash_names(x), theirs.shape) for x in (names, range(len(names)))
    )
    # pandas numbers the columns that have no names, which says something only if they move.
    is_unnamed = (ours == positions).all() | (theirs == positions).all(-1)
    is_reordering = theirs.sum(-1, np.int32) == ours.sum(-1, np.int32)
    agrees = (theirs == ours).all(-1) | (theirs == 0).all(-1) | (is_unnamed & ~is_reordering)
    if isinstance(agrees, jax.core.Tracer):
        return agrees
    if agrees.all():
        return True
    ours, theirs = ours[~agrees][0], theirs[~agrees][0]
    if (is_new := ~np.isin(ours, theirs)).any():
        raise InputError(
            f"X has the column {names[is_new.argmax()]!r}, which the fit was not made with. If it "
            "has only been renamed, pass an array."
        )
    place = (ours != theirs).argmax()
    raise InputError(
        f"{names[place]!r} is column {place} of X, but was column "
        f"{(theirs == ours[place]).argmax()} when the fit was made. Put them in the same order."
    )


def check_offset(fit: Any, offset: Any) -> Any:
    """Refuse to forget the fit's offset. If that is traced, say whether there is none to forget."""
    if offset is not None or fit.has_offset is None:
        return True
    if isinstance(fit.has_offset, jax.core.Tracer):
        return ~fit.has_offset.astype(bool)
    if np.asarray(fit.has_offset).any():
        raise InputError(
            "The fit was made with an offset, but none is given. Pass the offset of these rows, "
            "or offset=0 to do without."
        )
    return True
