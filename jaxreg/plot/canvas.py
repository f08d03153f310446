"""Axes, colours and labels, as all the plots use them."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.font_manager import fontManager

from jaxreg.errors import InputError

GUIDE: dict[str, Any] = {"color": "0.55", "linewidth": 0.8, "linestyle": "--", "zorder": 1}
"""The style of a line that marks no effect, chance or perfect agreement."""
BESIDE: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
"""Where a legend goes if it would hide something anywhere inside the axes."""

_MOST_HELD = 12

# matplotlib's own font has no Chinese. These ship with Linux, macOS and Windows.
_CHINESE_FONTS = (
    *("Noto Sans CJK SC", "Noto Sans CJK JP", "WenQuanYi Micro Hei", "WenQuanYi Zen Hei"),
    *("PingFang SC", "Hiragino Sans GB", "Microsoft YaHei", "SimHei", "Arial Unicode MS"),
)


def axes(ax: Axes | None, size: tuple[float, float] = (5.6, 3.8)) -> Axes:
    return plt.subplots(figsize=size, layout="constrained")[1] if ax is None else ax


def verbatim() -> dict[str, Any]:
    """Text properties for the user's own words: no mathematics, and glyphs for Chinese."""
    installed = {font.name for font in fontManager.ttflist}
    fonts = [*mpl.rcParams["font.family"], *(name for name in _CHINESE_FONTS if name in installed)]
    return {"parse_math": False, "usetex": False, "fontfamily": fonts}


def name_axes(ax: Axes, x: str, y: str) -> None:
    ax.set_xlabel(x, **verbatim())
    ax.set_ylabel(y, **verbatim())


def name_held(ax: Axes, model: Any, shown: Sequence[str], at: Mapping[str, Any] | None) -> None:
    """Say above the axes where a formula's other variables were held."""
    columns = model.typical(dict.fromkeys(shown, (0,)), at=at)
    name_values(ax, {name: values[0] for name, values in columns.items() if name not in shown})


def name_values(ax: Axes, held: Mapping[str, Any]) -> None:
    # Spaces that do not break keep each name on the line of its value.
    words = [f"{name}\xa0=\xa0{rounded(value)}" for name, value in held.items()]
    if len(words) > _MOST_HELD:
        words[_MOST_HELD - 1 :] = [f"and {len(words) - _MOST_HELD + 1} more"]
    if words:
        width = max(24, int(12 * ax.bbox.width / ax.figure.dpi))
        text = textwrap.fill(f"held at {', '.join(words)}", width).replace("\xa0", " ")
        ax.set_title(text, loc="left", fontsize="small", fontweight="normal", **verbatim())


def rounded(value: Any) -> str:
    if not isinstance(value, float | np.floating):
        return str(value)
    return f"{value:.0f}" if 1e4 <= abs(float(value)) < 1e15 else f"{value:.4g}"


def dodge(count: int) -> np.ndarray:
    """Shifts that set several outcomes side by side around one tick."""
    return (np.arange(count) - (count - 1) / 2) * min(0.22, 0.7 / count)


def name_ticks(axis: Axis, labels: Sequence[object]) -> None:
    axis.set_ticks(range(len(labels)), [str(label) for label in labels], **verbatim())


def legend(
    ax: Axes, handles: Sequence[Artist], labels: Sequence[object], title: str = "", **options: Any
) -> None:
    # The words go in afterwards, since matplotlib hides labels that start with an underscore.
    box = ax.legend(handles, ["label"] * len(labels), title=title or None, **options)
    for text, label in zip(box.get_texts(), labels, strict=True):
        text.set(text=str(label), **verbatim())
    box.get_title().set(**verbatim())


def column(table: Any, name: str) -> np.ndarray:
    """A column of a pandas or polars frame."""
    return np.asarray(table[name].to_numpy())


def by_outcome(table: Any) -> dict[Any, np.ndarray]:
    """The rows of each outcome, or all rows under None if the table has no such column."""
    if "outcome" not in table.columns:
        return {None: np.arange(len(table))}
    outcomes = table["outcome"].to_list()
    return {
        label: np.flatnonzero([o == label for o in outcomes]) for label in dict.fromkeys(outcomes)
    }


def colour(classes: Sequence[object], label: object) -> str:
    """A class has the same colour in every plot."""
    return f"C{classes.index(label)}" if label is not None else "C0"


def require_model(model: object) -> None:
    if not hasattr(model, "specification"):
        raise InputError(
            f"This plot needs a model from jaxreg.formula, not {type(model).__name__}."
        )
