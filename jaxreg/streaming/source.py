"""Reading a source of batches, pass after pass, as checked blocks of one shape."""

import re
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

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
from jaxreg.models.inputs import Inputs, read_features, read_per_row
from jaxreg.models.program import Spec
from jaxreg.models.result import Fit
from jaxreg.models.schemes import ModelName, SchemeName
from jaxreg.models.values import check_values
from jaxreg.progress import track

Batches = Iterable[Sequence[Any]] | Callable[[], Iterable[Sequence[Any]]]

BLOCK_ELEMENTS, MAX_BLOCK_ROWS = 2**19, 2**15

HOW_TO_REREAD = (
    "Pass a list of batches, an object that can be iterated many times, or a function that "
    "starts afresh on each call, such as the generator function itself."
)
# The row in "y[7]" and in "X[7, 0] (row 7, column 0)".
_ROW = re.compile(r"(?<=\[)\d+|(?<=\(row )\d+")


class Batch(NamedTuple):
    """Some rows, on the host or the device. Those that pad a block are zeros, with no weight."""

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

    def zeros(self, length: int, dtype: Any = None) -> "Batch":
        return self.map(lambda part: np.zeros((length, *part.shape[1:]), dtype or part.dtype))

    def unpadded(self) -> "Batch":
        return self.take(slice(np.count_nonzero(self.weights)))

    def for_output(self, k: Any, spec: Spec) -> "Batch":
        """The rows as the k-th separate fit sees them, with a column of offsets for each logit."""
        X, y, weights, offset = self
        offset = None if offset is None else offset.reshape(len(y), -1)
        if not spec.has_separate_fits:
            return Batch(X, y, weights, offset)
        if spec.model == "linear":
            return Batch(X, y[:, k], weights, None)
        is_own = y == k.astype(y.dtype)
        if spec.model == "baseline":
            weights = jnp.where(is_own | (y == 0), weights, 0)
        offset = None if offset is None else own_column(offset, k, spec)
        return Batch(X, is_own.astype(y.dtype), weights, offset)


def own_column(values: Any, k: Any, spec: Spec) -> Any:
    """The k-th separate fit's part of something that has a column for each output."""
    return values[:, k, None] - values[:, :1] if spec.model == "baseline" else values[:, k, None]


def fit_numbers(spec: Spec) -> jax.Array:
    """The k of each separate fit, or a lone 0."""
    count = spec.outputs[0] if spec.has_separate_fits else 1
    return jnp.arange(int(spec.model == "baseline"), count, dtype=jnp.int32)


class Source:
    """Batches that must hold the same rows on every pass, in any order and any grouping.

    If they are for a `fit` that is already made, they must have its columns and offset.
    """

    def __init__(
        self, batches: Batches, model: ModelName, num_classes: int | None, fit: Fit | None = None
    ) -> None:
        if not (isinstance(batches, Iterable) or callable(batches)):
            raise InputError(f"batches is a {type(batches).__name__}. {HOW_TO_REREAD}")
        self.batches, self.model, self.num_classes, self._fit = batches, model, num_classes, fit
        self.passes = self.num_rows = self._num_batches = self._digest = 0
        self.total_weight = np.float64(0)
        # The rows among which a bad value was found, if one was.
        self.bad_rows: Batch | None = None
        self._empty: Batch | None = None
        self.names: dict[str, list[Any]] = {}
        self.has_offset = False
        # Some of the distinct responses: enough to tell whether all are 0 or 1.
        self.responses = np.zeros(0)

    def blocks(self) -> Generator[Batch, None, None]:
        """One pass over the rows that have weight. A linear model's y comes less its offset."""
        self.passes += 1
        rows, digest = 0, np.uint64(0)
        for block in _regroup(self._pieces()):
            rows += len(block.unpadded().X)
            with jax.enable_x64(True):
                # This runs while the next block is read. Waiting for the last one bounds the queue.
                digest = _add_digest(np.asarray(digest), block)
            if self.passes > 1 and rows > self.num_rows:
                break
            if self.passes == 1:
                self.total_weight += block.weights.sum(dtype=np.float64)
                self.has_offset |= block.offset is not None and bool(block.offset.any())
                if self.model == "linear" and len(self.responses) <= 2:
                    self.responses = np.union1d(self.responses, block.unpadded().y)
            if self.model == "linear" and block.offset is not None:
                block = block._replace(y=block.y - block.offset, offset=None)
            yield block
        if self.passes == 1:
            self.num_rows, self._digest = rows, np.asarray(digest).item()
        self._compare(rows, np.asarray(digest).item())

    def _compare(self, rows: int, digest: int) -> None:
        if rows == 0 and self.passes == 1:
            raise InputError(
                "The batches hold no rows with weight, so there is nothing to fit. A generator "
                "that was read before is exhausted."
            )
        if rows == 0:
            raise InputError(f"The batches were exhausted on pass {self.passes}. {HOW_TO_REREAD}")
        if rows != self.num_rows or digest != self._digest:
            found = "more" if rows > self.num_rows else f"{rows:,}"
            raise InputError(
                f"The batches changed between passes: pass 1 had {self.num_rows:,} rows with "
                f"weight, and pass {self.passes} had "
                f"{'other values' if rows == self.num_rows else found}. Every pass must give the "
                "same rows, in any order. Fix random seeds, and do not drop a last, short batch."
            )

    def _pieces(self) -> Iterator[tuple[Batch, Batch]]:
        """Runs of rows no longer than a block, each with an empty block of the right kind."""
        batches = self.batches if isinstance(self.batches, Iterable) else self.batches()
        if not isinstance(batches, Iterable):
            raise InputError(f"batches() must return an iterable, but returned {batches!r}.")
        numbered = enumerate(track(batches, f"Pass {self.passes}", self._num_batches or None))
        count = 0
        for number, given in numbered:
            try:
                batch = _read(given, self.model)
                if len(batch.X):
                    empty = self._match(batch)
                    self._match_names(given)
                    if self._fit is not None:
                        check_columns(self._fit, given[0])
                        check_offset(self._fit, batch.offset)
                    yield from ((piece, empty) for piece in self._cut(batch, empty))
            except InputError as error:
                raise InputError(f"In batch {number}: {error}") from None
            count += 1
        self._num_batches = count

    def _cut(self, batch: Batch, empty: Batch) -> Iterator[Batch]:
        for start in range(0, len(batch.X), len(empty.X)):
            piece = batch.take(slice(start, start + len(empty.X)))
            if self.passes == 1:
                self._check(piece, start)
            piece = piece._replace(weights=cast("weights", piece.weights, empty.X.dtype))
            counts = piece.weights > 0
            yield piece if counts.all() else piece.take(counts)

    def _match(self, batch: Batch) -> Batch:
        """The empty block, whose columns and precision the first batch sets for all."""
        precise = [batch.X]
        if self.model == "linear":
            # The extremes decide as all of y would, and a memory map is not copied.
            precise.append(exact_responses(np.array([batch.y.min(), batch.y.max()])))
        dtype = working_dtype(False, *precise, *([] if batch.offset is None else [batch.offset]))
        if self._empty is None:
            width = batch.X.shape[1] + batch.y[0].size
            length = min(max(BLOCK_ELEMENTS // width // 256, 1) * 256, MAX_BLOCK_ROWS)
            self._empty = batch.zeros(length, dtype)
        for name, own, first in zip(Batch._fields, batch, self._empty, strict=True):
            if (found := _describe(own)) != (wanted := _describe(first)):
                raise InputError(f"{name} is {found}, but in the first batch it was {wanted}.")
        if dtype.itemsize > self._empty.X.itemsize:
            raise InputError(
                "these values need float64, but the first batch set the precision to float32. "
                "Give every batch the same type."
            )
        return self._empty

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

    def _check(self, rows: Batch, start: int) -> None:
        """Check the rows that begin at row `start` of their batch."""
        if not np.any(rows.weights):
            return
        outputs = (self.num_classes or MAX_CLASSES,) if self.model in get_args(SchemeName) else ()
        inputs = Inputs._make([None] * len(Inputs._fields))._replace(**rows._asdict())
        try:
            check_values(inputs, Spec(self.model, outputs, rows.X.dtype, True, False, None))
        except InputError as error:
            self.bad_rows = rows
            raise InputError(_ROW.sub(lambda row: str(start + int(row[0])), str(error))) from None


def _read(given: Any, model: ModelName) -> Batch:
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
    X, y = np.asarray(read_features(X)), as_numbers("y", y)
    n, outputs = len(X), y.shape[1:2] if model == "linear" else ()
    if outputs == (0,):
        raise InputError("y has no columns, so there is nothing to fit.")
    y = read_per_row("y", y, (n, *outputs))
    weights = np.broadcast_to(1, n) if weights is None else read_per_row("weights", weights, (n,))
    if offset is not None:
        offset = as_numbers("offset", offset)
        outputs = offset.shape[1:2] if model in get_args(SchemeName) else outputs
        offset = read_per_row("offset", offset, (n, *outputs))
    return Batch(X, y, weights, offset).map(np.asarray)


def _describe(part: np.ndarray | None) -> str:
    if part is None:
        return "absent"
    return f"of shape (rows,{''.join(f' {size}' for size in part.shape[1:])})"


def _regroup(pieces: Iterable[tuple[Batch, Batch]]) -> Iterator[Batch]:
    """Copy rows into full blocks and a last, padded one, so that one program serves them all."""
    block, filled = None, 0
    for piece, empty in pieces:
        while len(piece.X):
            block = block or empty.zeros(len(empty.X))
            count = min(len(piece.X), len(empty.X) - filled)
            block.put(slice(filled, filled + count), piece.take(slice(count)))
            piece, filled = piece.take(slice(count, None)), filled + count
            if filled == len(empty.X):
                yield block
                block, filled = None, 0
    if block is not None:
        yield block


@jax.jit
def _add_digest(total: Array, block: Batch) -> Array:
    """Add a hash of each row. No change of order alters the sum."""
    hashes = jnp.zeros(len(block.X), jnp.uint64)
    for seed, part in enumerate(block):
        if part is not None:
            bits = part.reshape(len(part), -1).view(f"u{part.itemsize}").astype(jnp.uint64)
            random = np.random.default_rng(seed).integers(2**64, size=bits.shape[1], dtype="u8")
            # A product carries bits only upwards, so two changes of sign would cancel.
            hashes += ((bits ^ (bits >> 32)) * (random | np.uint64(1))[None]).sum(1)
    # Without this mixing, values could move from one row to another unnoticed.
    hashes = (hashes ^ (hashes >> 31)) * np.uint64(0x9E3779B97F4A7C15)
    return total + (hashes ^ (hashes >> 29)).sum()
