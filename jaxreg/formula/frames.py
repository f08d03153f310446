"""Reading columns from the caller's data frame, and answering in the same kind of frame."""

import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxreg.errors import InputError
from jaxreg.formula.columns import Categories, Level, Values, as_level, is_missing
from jaxreg.formula.messages import listing, suggestion

type DataFrame = Any
"""A pandas or polars data frame. As input, a dictionary of columns counts as pandas."""
type Series = Any
"""A pandas or polars series."""

_NUMERIC_OBJECTS = ("integer", "floating", "mixed-integer-float", "decimal", "empty")


def _key(name: object) -> str:
    """Spreadsheets leave spaces around headers, and macOS stores accents apart."""
    return unicodedata.normalize("NFC", str(name)).strip("\ufeff").strip()


def is_nameless(name: str) -> bool:
    """Whether this is what pandas, polars, Arrow or R calls a column with a blank header."""
    pattern = r"Unnamed: [\d.]+|_duplicated_\d+|__UNNAMED__\d+|__index_level_\d+__|\.\.\.\d+|"
    return bool(re.fullmatch(pattern, name))


class Frame:
    """A view of the caller's frame that yields NumPy columns by name."""

    def __init__(self, data: DataFrame) -> None:
        if isinstance(data, Mapping):
            is_one_row = all(map(pd.api.types.is_scalar, data.values()))
            try:
                data = pd.DataFrame([data] if is_one_row else dict(data))
            except ValueError as error:
                raise InputError(f"Give each column as a list of one length: {error}") from None
        if not isinstance(data, pd.DataFrame):
            data = nw.from_native(data, eager_only=True, pass_through=True)
        if not isinstance(data, pd.DataFrame | nw.DataFrame):
            raise InputError(
                f"The data must be a pandas or polars DataFrame, not {type(data).__name__}. "
                "Collect a lazy frame first; for arrays, use jaxreg.fit_linear and its siblings."
            )
        self._data = data
        self.index = data.index if isinstance(data, pd.DataFrame) else None
        self.backend = "pandas" if self.index is not None else str(data.implementation)
        self.names = [_key(name) for name in data.columns]
        self._pandas_series: dict[int, pd.Series] = {}

    def __len__(self) -> int:
        return len(self._data)

    def resolve(self, name: str) -> str:
        """The name under which a column is known, given a spelling of it."""
        count = self.names.count(_key(name))
        if count > 1:
            raise InputError(f"The frame has {count} columns named {name!r}. Rename all but one.")
        if not count:
            raise InputError(f"The frame has no column {name!r}. {self._advice(name)}")
        return _key(name)

    def _advice(self, name: str) -> str:
        advice = f"{self._misreading(name)} {suggestion(name, self.names)}".lstrip()
        if any(name in header and not header.isidentifier() for header in self.names):
            advice += " In a formula, put a name with spaces or symbols in `backticks`."
        return advice

    def _misreading(self, name: str) -> str:
        """How a file that had this column may have been misread, if there is a sign of it."""

        def holds(text: str) -> bool:
            fields = re.split(r"[,;|\t\r]" if len(self.names) > 1 else r"[,;|\s]", text)
            return name in (_key(field.strip("\"' ")) for field in fields)

        if getattr(self._data.columns, "nlevels", 1) > 1:
            return "Its header has several rows. Read the file with one, or join their names."
        if headers := listing([header for header in self.names if holds(header)], 1):
            return f"Its header has {headers}: was the file read with the right separator?"
        first = self.texts(range(min(len(self), 20)))
        rows = [row for row, texts in enumerate(first) if any(map(holds, texts))]
        if len(rows) == 1:
            return (
                f"That name is in row {rows[0]} (counting from 0): was the file's header read as "
                "data, perhaps below a title?"
            )
        odd = [is_nameless(n) or bool(re.fullmatch(r"-?[\d.,]+", n)) for n in self.names]
        if 2 * sum(odd) >= len(odd) > 0:
            return "Many of its names are numbers or blank: was it read with the right header?"
        return ""

    def texts(self, rows: Sequence[int]) -> list[list[str]]:
        """The text in each of these rows, and in its label."""
        numeric, chosen = set(self.numeric_names()), np.array(rows, dtype=np.intp)
        columns = [self._series(k, chosen) for k, n in enumerate(self.names) if n not in numeric]
        if self.index is not None and self.index.dtype.kind not in "biuf":
            columns += map(self.index[chosen].get_level_values, range(self.index.nlevels))
        cells = [column.tolist() for column in columns]
        return [[c[i] for c in cells if isinstance(c[i], str)] for i in range(len(rows))]

    def read(self, name: str) -> Values:
        """A copy of a column. Blank text counts as missing."""
        return _from_pandas(self._series(self.names.index(self.resolve(name))), name)

    def numeric_names(self) -> list[str]:
        """The columns whose type is a number or a Boolean."""
        if isinstance(self._data, pd.DataFrame):
            flags = [t.kind in "biuf" or t.name.startswith("decimal") for t in self._data.dtypes]
        else:
            dtypes = self._data.schema.values()
            flags = [dtype.is_numeric() or dtype == nw.Boolean for dtype in dtypes]
        return list(itertools.compress(self.names, flags))

    def matrix(self, names: Sequence[str]) -> NDArray[np.float64]:
        """Many numeric columns at once, with NaN for missing values."""
        numeric, counts = set(self.numeric_names()), Counter(self.names)
        for name in names:
            if counts[_key(name)] != 1:
                self.resolve(name)  # It says what is wrong.
            if _key(name) not in numeric:
                raise InputError(f"Column {name!r} must have a numeric or Boolean type.")
        position = {name: index for index, name in enumerate(self.names)}
        chosen = [position[_key(name)] for name in names]
        if isinstance(self._data, pd.DataFrame):
            return np.asarray(self._data.iloc[:, chosen].to_numpy(dtype=float, na_value=np.nan))
        once, again = np.unique(chosen, return_inverse=True)
        return np.asarray(self._data[:, once.tolist()].to_numpy(), float)[:, again]

    def is_empty(self, rows: NDArray[np.intp], start: int = 0) -> NDArray[np.bool_]:
        """Which of these rows hold nothing in any column from ``start`` on."""
        empty = np.ones(len(rows), dtype=bool)
        for position in range(start, len(self.names)):
            if not empty.any():
                break
            cells = self._series(position, rows[empty])
            blank = [isinstance(cell, str) and not cell.strip() for cell in cells]
            empty[empty] = cells.isna().to_numpy() | blank
        return empty

    def _series(self, position: int, rows: NDArray[np.intp] | None = None) -> pd.Series:
        if isinstance(self._data, pd.DataFrame):
            if position not in self._pandas_series:
                self._pandas_series[position] = self._data.iloc[:, position]
            series = self._pandas_series[position]
            if isinstance(series.dtype, pd.ArrowDtype):
                return _from_arrow(series.array.__arrow_array__(), rows)
            if isinstance(series.dtype, np.dtype) and not series.dtype.isnative:
                series = series.astype(series.dtype.newbyteorder())
            return series if rows is None else series.take(rows)
        column = self._data.get_column(self._data.columns[position])
        if self.backend == "pyarrow":
            return _from_arrow(column.to_native(), rows)
        column = column if rows is None else column[rows]
        if column.dtype.is_integer() and (column.null_count() or "128" in str(column.dtype)):
            floats = column.cast(nw.Float64).to_numpy()
            return (
                pd.Series(column.to_list(), dtype=object) if _is_long(floats) else pd.Series(floats)
            )
        if column.dtype.is_nested():
            return pd.Series(column.to_list(), dtype=object)
        cells = column.to_numpy()
        if isinstance(column.dtype, nw.Enum):
            return pd.Series(pd.Categorical(cells, column.dtype.categories, ordered=True))
        if column.dtype == nw.Categorical:
            return pd.Series(pd.Categorical(cells))
        return pd.Series(cells, dtype=object if cells.dtype == object else None, copy=False)


def _from_arrow(column: Any, rows: NDArray[np.intp] | None) -> pd.Series:
    """Decode an Arrow column, as pandas can compute on only some of Arrow's layouts."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if pa.types.is_dictionary(column.type):
        column = (column if rows is None else column.take(rows)).combine_chunks()
        codes, levels = pd.factorize(
            _from_arrow(column.dictionary, None), sort=not column.type.ordered
        )
        indices = column.indices.cast(pa.int64()).fill_null(-1).to_numpy()
        codes = np.append(codes, np.int8(-1))[indices]
        return pd.Series(pd.Categorical.from_codes(codes, levels, column.type.ordered))
    if pa.types.is_run_end_encoded(column.type):
        column = pc.run_end_decode(column)
    plain = {"string_view": pa.large_string(), "binary_view": pa.large_binary()}
    column = column.cast(plain.get(str(column.type), column.type))
    column = column if rows is None else column.take(rows)
    if pa.types.is_nested(column.type) or isinstance(column.type, pa.BaseExtensionType):
        return pd.Series(column.to_pylist(), dtype=object)
    return pd.Series(pd.arrays.ArrowExtensionArray(column))


def _is_long(integers: NDArray[np.float64]) -> bool:
    """Whether floats would merge some of these integers, which are then identifiers."""
    return bool(np.any(np.abs(integers) >= 2**53))


def _from_pandas(series: pd.Series, name: str) -> Values:
    if isinstance(series.dtype, pd.CategoricalDtype):
        codes = series.array.codes.astype(np.intp)
        found = _categories(codes, series.dtype.categories.tolist(), declared=True)
        return replace(found, ordered=bool(series.dtype.ordered))
    kind = series.dtype.kind
    if kind == "c":
        raise InputError(f"Column {name!r} holds complex numbers. Use their real part or size.")
    if isinstance(series.dtype, np.dtype) and kind in "iuf":
        return np.array(series.to_numpy(), dtype=float if kind == "f" else None)
    if kind in "iu" and not series.hasnans:
        return np.array(series.to_numpy())
    holds = pd.api.types.infer_dtype(series)
    if kind in "iuf" or holds in _NUMERIC_OBJECTS:
        floats = np.array(series.to_numpy(dtype=float, na_value=np.nan))
        if holds != "integer" or not _is_long(floats):
            return floats
    try:
        codes, uniques = series.array.factorize()
    except TypeError, NotImplementedError:
        raise InputError(f"Column {name!r} holds lists or records, not single values.") from None
    return _categories(codes, uniques.tolist(), declared=False)


def _categories(codes: NDArray[np.intp], uniques: Sequence[Any], declared: bool) -> Categories:
    """Make the labels plain and of one type, drop blank ones, and sort them unless declared."""
    labels = [as_level(value) for value in uniques]
    if any(isinstance(label, str) and label.strip() for label in labels):
        labels = [str(label) for label in labels]
    present: list[Any] = [label for label in dict.fromkeys(labels) if str(label).strip()]
    levels: list[Level] = present if declared else sorted(present)
    position = {level: code for code, level in enumerate(levels)}
    renumbered = np.array([*(position.get(label, -1) for label in labels), -1], dtype=np.intp)
    return Categories(renumbered[codes], tuple(levels), declared)


def new_frame(columns: Mapping[Any, Any], backend: str, index: Any = None) -> DataFrame:
    if backend == "pandas":
        return pd.DataFrame(dict(columns), index=index)
    library = cast(Any, backend)

    def with_nulls(values: Any) -> Any:
        # Before it gets its name, as polars would read a label such as "^a$" as a pattern.
        column = nw.new_series("values", values, backend=library)
        if column.dtype.is_float():
            column = column.scatter(column.is_nan().arg_true(), None)
        return column.to_native()

    named = {str(name): with_nulls(values) for name, values in columns.items()}
    return nw.from_dict(named, backend=library).to_native()


def cells(values: Values, backend: str) -> Any:
    """A column as ``new_frame`` takes it, with labels in their own type."""
    if not isinstance(values, Categories):
        return values
    if backend == "pandas" and not is_missing(values).any():
        return pd.Index(values.levels).take(values.codes).array
    return np.array([*values.levels, None], dtype=object)[values.codes].tolist()
