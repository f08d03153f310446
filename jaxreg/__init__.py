"""Linear and logistic regression as pure JAX functions."""

from jaxreg import distributions, metrics
from jaxreg.errors import (
    CollinearityWarning,
    ConvergenceError,
    InputError,
    SeparationError,
    Status,
)
from jaxreg.maths.line import fit_line
from jaxreg.maths.links import log_sigmoid, log_softmax, logit, odds, sigmoid, softmax
from jaxreg.maths.losses import (
    Params,
    likelihood,
    linear_predictor,
    log_likelihood,
    logistic_loss,
    negative_log_likelihood,
    ols_loss,
    softmax_loss,
    softmax_negative_log_likelihood,
    squared_loss,
)
from jaxreg.models.fitters import Options, fit_linear, fit_logistic, fit_multiclass
from jaxreg.models.prediction import predict, predict_proba
from jaxreg.models.result import Fit
from jaxreg.solvers.optimizers import descend

__all__ = [
    "CollinearityWarning",
    "ConvergenceError",
    "Fit",
    "InputError",
    "Options",
    "Params",
    "SeparationError",
    "Status",
    "descend",
    "distributions",
    "fit_line",
    "fit_linear",
    "fit_logistic",
    "fit_multiclass",
    "likelihood",
    "linear_predictor",
    "log_likelihood",
    "log_sigmoid",
    "log_softmax",
    "logistic_loss",
    "logit",
    "metrics",
    "negative_log_likelihood",
    "odds",
    "ols_loss",
    "predict",
    "predict_proba",
    "sigmoid",
    "softmax",
    "softmax_loss",
    "softmax_negative_log_likelihood",
    "squared_loss",
]
