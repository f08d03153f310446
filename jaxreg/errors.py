"""What can go wrong in a fit: a status code for traced calls, exceptions for concrete ones."""

import inspect
from enum import IntEnum


class Status(IntEnum):
    """How a fit ended. A result with status ``OK`` is right.

    Examples
    --------
    >>> import jaxreg
    >>> fit = jaxreg.fit_logistic([[0.0], [1.0]], [0, 1], check=False)
    >>> jaxreg.Status(fit.status).name
    'SEPARATED'
    """

    OK = 0
    """The coefficients are within the tolerance of a finite optimum."""
    SEPARATED = 1
    """No finite optimum exists."""
    NOT_CONVERGED = 2
    """The optimum was not established."""
    INVALID_INPUT = 3
    """A value is NaN, infinite or out of range."""
    NOT_CONVEX = 4
    """A :class:`~jaxreg.families.Custom` loss is not convex."""


class InputError(ValueError):
    """An argument has the wrong shape, type or value.

    The message names the argument and the first place at fault. See :doc:`/guides/failures`.

    Examples
    --------
    >>> import jaxreg
    >>> jaxreg.fit_logistic([[0.0], [1.0], [2.0]], [0, 2, 1])
    Traceback (most recent call last):
    jaxreg.errors.InputError: y[1] is 2, but labels must be 0 or 1, ...
    """


class SeparationError(ValueError):
    """The likelihood keeps rising as coefficients grow, so no estimate exists.

    First make sure that none of ``columns`` gives the answer away. Then merge rare categories, or
    pass ``l2`` if you want predictions, or ``firth=True`` if you want a logistic model's estimates.
    See :doc:`/guides/failures`, and :doc:`/derivations/separation` for the reason.

    Attributes
    ----------
    columns
        The columns of ``X`` that separate the classes. Empty when a class is absent.
    classes
        The classes that are absent or set apart, where that is known.

    Examples
    --------
    >>> import jaxreg
    >>> try:
    ...     jaxreg.fit_logistic([[1.0], [2.0], [3.0], [4.0]], [0, 0, 1, 1])
    ... except jaxreg.SeparationError as error:
    ...     print(error.columns)
    (0,)
    """

    def __init__(
        self, message: str, columns: tuple[int, ...] = (), classes: tuple[int, ...] = ()
    ) -> None:
        super().__init__(message)
        self.columns = columns
        self.classes = classes


class ConvergenceError(RuntimeError):
    """The solver could not establish that it had reached the optimum.

    With an ``optimizer`` of your own, try another learning rate, a larger ``max_steps`` or the
    default solver. In float32, try :doc:`float64 </guides/precision>`. If columns are nearly
    collinear or nearly separate the classes, drop some or pass ``l2``. ``check=False`` returns the
    last iterate, which is not an estimate. See :doc:`/guides/failures`.

    Examples
    --------
    >>> import jaxreg
    >>> jaxreg.fit_logistic([[1.0], [2.0], [3.0], [4.0]], [0, 1, 0, 1], max_steps=1)
    Traceback (most recent call last):
    jaxreg.errors.ConvergenceError: The fit did not converge in 1 step. ...
    """


class FormatError(InputError):
    """A file is not a saved model, is damaged, or needs a later release of jaxreg.

    Examples
    --------
    >>> import pathlib, tempfile, jaxreg
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     table = pathlib.Path(folder, "table.csv")
    ...     _ = table.write_text("x,y")
    ...     jaxreg.load(table)
    Traceback (most recent call last):
    jaxreg.errors.FormatError: Cannot load '...table.csv': it was not written by jaxreg.save.
    """


class CollinearityWarning(UserWarning):
    """Some columns repeat earlier ones, and were given a coefficient of 0.

    The fitted values are unaffected. Drop the columns marked in ``fit.aliased``, or put first
    those that you most want to keep. See :doc:`/guides/failures`.

    Examples
    --------
    >>> import warnings, jaxreg
    >>> with warnings.catch_warnings(action="ignore", category=jaxreg.CollinearityWarning):
    ...     fit = jaxreg.fit_linear([[1.0, 2.0], [2.0, 4.0], [3.0, 6.0]], [1.0, 3.0, 4.0])
    >>> fit.aliased.tolist()
    [False, True]
    """


def stack_level() -> int:
    """The `stacklevel` that lays a warning at the line that called jaxreg."""
    frame, level = inspect.currentframe(), 0
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "jaxreg":
        frame, level = frame.f_back, level + 1
    return level
