"""The values in a saved file, which are checked as they are read."""

import math
from collections.abc import Callable, Collection
from typing import Any, NoReturn

import numpy as np

from jaxreg.errors import FormatError

type Document = dict[str, Any]
"""What JSON holds, and arrays. Its keys belong to the format, so users' names are values."""
type Shape = tuple[int | None, ...]
"""None stands for any length."""

_DTYPES = {
    "float": ("float16", "float32", "float64"),
    "int": ("int32", "int64"),
    "bool": ("bool",),
}


class Record:
    """A value of unknown type. Each method reads it as one type, or says where it is wrong."""

    def __init__(self, value: Any, place: str = "") -> None:
        self.value, self.place = value, place

    def refuse(self, complaint: str) -> NoReturn:
        raise FormatError(f"{self.place or 'the document'} {complaint}")

    def has(self, key: str) -> bool:
        return isinstance(self.value, dict) and key in self.value

    def __getitem__(self, key: str) -> "Record":
        if not self.has(key):
            self.refuse(f"has no {key!r}")
        return Record(self.value[key], f"{self.place}.{key}".lstrip("."))

    def get(self, key: str) -> "Record":
        """A key that may be absent, which is as if it were null."""
        return self[key] if self.has(key) else Record(None)

    def items(self, least: int = 0, most: float = math.inf) -> list["Record"]:
        values = self._as((list, tuple), "a list")
        if not least <= len(values) <= most:
            limit = f"at least {least}" if len(values) < least else f"at most {most}"
            self.refuse(f"has {len(values)} items, but must have {limit}")
        return [Record(value, f"{self.place}[{i}]") for i, value in enumerate(values)]

    def optional[T](self, read: Callable[..., T], *arguments: Any) -> T | None:
        return None if self.value is None else read(self, *arguments)

    def text(self) -> str:
        return str(self._as(str, "text"))

    def flag(self) -> bool:
        return bool(self._as(bool, "true or false"))

    def label(self) -> str | bool | int | float:
        label: str | bool | int | float = self._as((str, int, float), "text or a number")
        return label

    def number(self) -> float:
        try:
            return float(self._as((int, float), "a number"))
        except OverflowError:
            self.refuse("is too large")

    def whole(self, least: int = 0, most: float = math.inf) -> int:
        if not least <= self._as(int, "a whole number") <= most:
            self.refuse(f"is {self.value}, which is out of range")
        return int(self.value)

    def one_of(self, choices: Collection[str]) -> Any:
        if self.text() not in choices:
            self.refuse(f"is {self.value!r:.60}, but must be one of {', '.join(choices):.300}")
        return self.value

    def array(self, kind: str, *shapes: Shape) -> Any:
        """An array of ``"float"``, ``"int"`` or ``"bool"``, in one of any shapes given."""
        array: np.ndarray = self._as(np.ndarray, "an array")
        if array.dtype.name not in _DTYPES[kind]:
            self.refuse(f"has type {array.dtype}, but must be {' or '.join(_DTYPES[kind])}")
        if shapes and not any(_matches(array.shape, shape) for shape in shapes):
            needed = " or ".join(map(str, shapes)).replace("None", "any")
            self.refuse(f"has shape {array.shape}, but needs shape {needed}")
        return array

    def _as(self, types: Any, description: str) -> Any:
        if not isinstance(self.value, types):
            self.refuse(f"must be {description}")
        return self.value


def _matches(shape: tuple[int, ...], pattern: Shape) -> bool:
    return len(shape) == len(pattern) and all(
        wanted in (None, length) for length, wanted in zip(shape, pattern, strict=True)
    )
