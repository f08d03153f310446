"""Reading a source of batches, pass after pass, as checked blocks of one precision."""

import re
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxreg.errors import InputError
from jaxreg.labels import check_columns, check_offset, check_rows, column_names
from jaxreg.models.arrays import (
    as_numbers,
    cast,
    exact_responses,
    is_sparse,
    working_dtype,
)
from jaxreg.models.call import MAX_CLASSES
from jaxreg.models.inputs import Inputs, read_features, read_per_row, read_responses
from jaxreg.models.program import Spec
from jaxreg.models.result import Fit
from jaxreg.models.schemes import MODELS, ModelKey, Scheme
from jaxreg.models.values import are_proportions, check_values, signs_of_trials
from jaxreg.progress import track
from jaxreg.streaming.checksum import MODULUS, checksum

Batches = Iterable[Sequence[Any]] | Callable[[], Iterable[Sequence[Any]]]

BLOCK_ELEMENTS, MAX_BLOCK_ROWS = 2**22, 2**16

HOW_TO_REREAD = (
    "Pass a list of batches, an object that can be iterated many times, or a function that "
    "starts afresh on each call, such as the generator function itself."
)
# The row in "y[7]" and in "X[7, 0] (row 7, column 0)".
_ROW = re.compile(r"(?<=\[)\d+|(?<=\(row )\d+")


class Batch(NamedTuple):
    """Some rows, as NumPy arrays."""

    X: Any
    y: Any
    weights: Any
    offset: Any

    def map(self, function: Callable[[Any], Any]) -> "Batch":
        return Batch(*(None if part is None else function(part) for part in self))

    def take(self, rows: Any) -> "Batch":
        return self.map(lambda part: part[rows])

    def put(self, rows: Any, values: "Batch") -> None:
        for part, value in zip(self, values, strict=True):
            if part is not None:
                part[rows] = value

    def empty(self, length: int, dtype: Any = None) -> "Batch":
        return self.map(lambda part: np.empty((length, *part.shape[1:]), dtype or part.dtype))


class Source:
    """Batches that must hold the same rows on every pass, in any order and any grouping.

    If they are for a `fit` that is already made, they must have its columns and offset.
    """

    def __init__(
        self,
        batches: Batches,
        model: ModelKey,
        num_classes: int | None,
        fit: Fit | None = None,
        cov: str | None = None,
    ) -> None:
        if not (isinstance(batches, Iterable) or callable(batches)):
            raise InputError(f"batches is a {type(batches).__name__}. {HOW_TO_REREAD}")
        self.batches, self._fit, scheme = batches, fit, MODELS[model]
        outputs = (num_classes or MAX_CLASSES,) if scheme.is_multiclass else ()
        # What values are checked against, for which the precision and the options do not matter.
        self._spec = Spec(model, outputs, np.dtype(np.float64), True, False, None, True)
        self._cov = cov
        # For a sandwich: `signs_of_trials`, over the rows so far.
        self.has_fractions, self.are_counted = False, True
        self.passes = self.num_rows = self._num_batches = 0
        self._checksum: int | None = None
        self.total_weight = np.float64(0)
        # The rows among which a bad value was found, if one was.
        self.bad_rows: Batch | None = None
        # No rows, but the columns and precision that the first batch set for all.
        self._empty: Batch | None = None
        self.names: dict[str, list[Any]] = {}
        self.has_offset = False
        # Some of the distinct responses: enough to tell whether all are 0 or 1.
        self.responses = np.zeros(0)

    def blocks(
        self, is_compared: bool = True, were_finite: Callable[[], bool] | None = None
    ) -> Generator[Batch]:
        """One pass over the rows that have weight. With an identity link, y comes less its offset.

        A block may share the source's memory, so it holds only until the next one is read. A pass
        that nothing will be combined with need not be `is_compared`, which saves its checksum. A
        reader whose own sums tell whether the features so far `were_finite` saves a look at them.
        """
        self.passes += 1
        rows = total = 0
        has_identity_link = self._spec.family.has_identity_link
        for block in _join_short(self._pieces(were_finite)):
            rows += len(block.X)
            if self.passes > 1 and rows > self.num_rows:
                break
            if is_compared:
                total = (total + checksum(block)) % MODULUS
            if self.passes == 1:
                self.total_weight += block.weights.sum(dtype=np.float64)
                self.has_offset |= block.offset is not None and bool(block.offset.any())
                if has_identity_link and len(self.responses) <= 2:
                    self._note_responses(block.y)
            if has_identity_link and block.offset is not None:
                block = block._replace(y=block.y - block.offset, offset=None)
            # Inference keeps the first block, for its coordinates.
            is_kept = self._fit is not None and self.passes == 1 and rows == len(block.X)
            yield block.map(np.copy) if is_kept else block
        if self.passes == 1:
            self.num_rows = rows
        if is_compared and self._checksum is None:
            self._checksum = total
        self._compare(rows, is_compared and total != self._checksum)

    def _note_responses(self, y: np.ndarray) -> None:
        others = y[(y != 0) & (y != 1)][:3]
        self.responses = np.union1d(self.responses, [*others, y.min(), y.max()])

    def _compare(self, rows: int, has_other_values: bool) -> None:
        if rows == 0 and self.passes == 1:
            raise InputError(
                "The batches hold no rows with weight, so there is nothing to fit. A generator "
                "that was read before is exhausted."
            )
        if rows == 0:
            raise InputError(f"The batches were exhausted on pass {self.passes}. {HOW_TO_REREAD}")
        if rows != self.num_rows or has_other_values:
            found = "more" if rows > self.num_rows else f"{rows:,}"
            raise InputError(
                f"The batches changed between passes: pass 1 had {self.num_rows:,} rows with "
                f"weight, and pass {self.passes} had "
                f"{'other values' if rows == self.num_rows else found}. Every pass must give the "
                "same rows, in any order. Fix random seeds, and do not drop a last, short batch."
            )

    def _pieces(self, were_finite: Callable[[], bool] | None) -> Iterator[Batch]:
        """Runs of rows no longer than a block."""
        batches = self.batches if isinstance(self.batches, Iterable) else self.batches()
        if not isinstance(batches, Iterable):
            raise InputError(f"batches() must return an iterable, but returned {batches!r}.")
        numbered = enumerate(track(batches, f"Pass {self.passes}", self._num_batches or None))
        count = 0
        for number, given in numbered:
            try:
                batch = _read(given, self._spec.scheme)
                if len(batch.X):
                    dtype = self._match(batch)
                    self._match_names(given)
                    if self._fit is not None:
                        check_columns(self._fit, given[0])
                        check_offset(self._fit, batch.offset)
                    yield from self._cut(batch, dtype, were_finite)
            except InputError as error:
                raise InputError(f"In batch {number}: {error}") from None
            count += 1
        self._num_batches = count

    def _cut(
        self, batch: Batch, dtype: np.dtype[Any], were_finite: Callable[[], bool] | None
    ) -> Iterator[Batch]:
        n = len(batch.X)
        length = -(-n // -(-n // _block_length(batch)))  # Even, so that no piece is short.
        for start in range(0, n, length):
            given = batch.take(slice(start, start + length))
            given = given._replace(weights=np.ascontiguousarray(given.weights))
            if self.passes == 1:
                self._check(given, start, has_finite_features=were_finite is not None)
            piece = given._replace(weights=cast("weights", given.weights, dtype))
            if not (counts := piece.weights > 0).all():
                piece = piece.take(counts)
            if len(piece.X):
                yield piece.map(lambda part: part.astype(dtype, copy=False))
                # The reader has by now seen a long piece, but may not have seen a short one.
                if were_finite and (len(piece.X) < _least_length(piece) or not were_finite()):
                    self._check(given, start)

    def _match(self, batch: Batch) -> np.dtype[Any]:
        """The precision to work in."""
        precise = [batch.X]
        if self._spec.family.has_identity_link and batch.y.dtype.kind == "f":
            precise.append(batch.y)
        elif self._spec.family.has_identity_link:
            # The extremes decide as all of y would, and a memory map is not copied.
            precise.append(exact_responses(np.array([batch.y.min(), batch.y.max()])))
        dtype = working_dtype(False, *precise, *([] if batch.offset is None else [batch.offset]))
        if self._empty is None:
            self._empty = batch.empty(0, dtype)
        for name, own, first in zip(Batch._fields, batch, self._empty, strict=True):
            if (found := _describe(own)) != (wanted := _describe(first)):
                raise InputError(f"{name} is {found}, but in the first batch it was {wanted}.")
        if dtype.itemsize > self._empty.X.itemsize:
            raise InputError(
                "these values need float64, but the first batch set the precision to float32. "
                "Give every batch the same type."
            )
        return self._empty.X.dtype  # type: ignore[no-any-return]

    def _match_names(self, given: Sequence[Any]) -> None:
        """Frames are read by position, so they must all have the same columns in the same order."""
        for name, part in zip(Batch._fields, given, strict=False):
            if own := column_names(part):
                first = self.names.setdefault(name, own)
                for place, (found, wanted) in enumerate(zip(own, first, strict=False)):
                    if found != wanted:
                        raise InputError(
                            f"column {place} of {name} is {found!r}, but in an earlier batch it "
                            f"was {wanted!r}. Select the same columns, in the same order, from "
                            "every batch, and encode categories with one fixed list of levels."
                        )

    def _check(self, rows: Batch, start: int, has_finite_features: bool = False) -> None:
        """Check the rows that begin at row `start` of their batch."""
        is_valid = (
            all(part is None or np.isfinite(part).all() for part in rows[has_finite_features:])
            and rows.weights.min() >= 0
            and self._spec.scheme.responses.accepts(np.asarray(rows.y, float)).all()  # type: ignore[arg-type]
        )
        try:
            if not is_valid and np.any(rows.weights):
                inputs = Inputs._make([None] * len(Inputs._fields))._replace(**rows._asdict())
                check_values(inputs, self._spec)
            if self._cov == "classical":
                are_proportions(rows.y, rows.weights, self._spec.scheme, traced=False)
            elif self._cov and self.are_counted:
                signs = signs_of_trials(rows.y, rows.weights, self._spec.scheme, traced=False)
                self.has_fractions, self.are_counted = self.has_fractions or signs[0], signs[1]
        except InputError as error:
            self.bad_rows = rows
            raise InputError(_ROW.sub(lambda row: str(start + int(row[0])), str(error))) from None


def _read(given: Any, scheme: Scheme) -> Batch:
    """One batch, with checked shapes. A memory map is not copied."""
    if not (isinstance(given, tuple | list) and 2 <= len(given) <= 4):
        size = f" of length {len(given)}" if isinstance(given, tuple | list) else ""
        raise InputError(
            "a batch must be (X, y), (X, y, weights) or (X, y, weights, offset), but this is a "
            f"{type(given).__name__}{size}."
        )
    X, y, weights, offset = [*given, None, None][:4]
    check_rows(X=X, y=y, weights=weights, offset=offset)
    if is_sparse(X):
        raise InputError("X is sparse, but batches must be dense. Yield X.toarray().")
    X = np.asarray(read_features(X))
    y = read_responses(y, scheme, n := len(X))
    ones = np.broadcast_to(1.0, n)
    weights = ones if weights is None else read_per_row("weights", weights, (n,))
    if offset is not None:
        offset = as_numbers("offset", offset)
        outputs = offset.shape[1:2] if scheme.is_multiclass else y.shape[1:]
        offset = read_per_row("offset", offset, (n, *outputs))
    return Batch(X, y, weights, offset).map(np.asarray)


def _describe(part: np.ndarray | None) -> str:
    if part is None:
        return "absent"
    return f"of shape (rows,{''.join(f' {size}' for size in part.shape[1:])})"


def _block_length(rows: Batch) -> int:
    width = int(rows.X.shape[1] + rows.y[0].size)
    return min(max(BLOCK_ELEMENTS // width, 256), MAX_BLOCK_ROWS)


def _least_length(rows: Batch) -> int:
    """Shorter batches are worth the copy that joins them."""
    return _block_length(rows) // 8


def _join_short(pieces: Iterable[Batch]) -> Iterator[Batch]:
    """Long pieces as they are, and short ones copied together, as a source may reuse its memory."""
    joined, filled = None, 0
    for piece in pieces:
        enough = _least_length(piece)
        if len(piece.X) >= enough:
            yield piece
            continue
        joined = joined or piece.empty(2 * enough)
        joined.put(slice(filled, filled + len(piece.X)), piece)
        filled += len(piece.X)
        if filled >= enough:
            yield joined.take(slice(filled))
            joined, filled = None, 0
    if joined is not None:
        yield joined.take(slice(filled))
