"""Linear and logistic regression as pure JAX functions."""

from jaxreg import distributions, families, metrics
from jaxreg.errors import (
    CollinearityWarning,
    ConvergenceError,
    FormatError,
    InputError,
    SeparationError,
    Status,
)
from jaxreg.inference.contrasts import WaldTest, contrast_se, prediction_se, wald_test
from jaxreg.inference.infer import infer
from jaxreg.inference.influence import Influence, influence
from jaxreg.inference.laplace import laplace
from jaxreg.inference.profile import profile_likelihood
from jaxreg.inference.result import Inference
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
from jaxreg.models.call import Options
from jaxreg.models.fitters import (
    fit_conditional,
    fit_glm,
    fit_linear,
    fit_logistic,
    fit_multiclass,
    fit_ordinal,
)
from jaxreg.models.prediction import predict, predict_proba
from jaxreg.models.result import Fit
from jaxreg.resampling.bootstrap import ReplicateWarning, bootstrap
from jaxreg.resampling.intervals import BootstrapInterval, bootstrap_interval
from jaxreg.resampling.permutation import PermutationTest, permutation_test
from jaxreg.resampling.screen import Screen, screen
from jaxreg.saving.files import load, save
from jaxreg.solvers.optimizers import descend
from jaxreg.streaming.fitting import fit_batches
from jaxreg.streaming.inference import infer_batches
from jaxreg.tuning.paths import Path, fit_path
from jaxreg.tuning.validation import CrossValidation, cross_validate

__all__ = [
    "BootstrapInterval",
    "CollinearityWarning",
    "ConvergenceError",
    "CrossValidation",
    "Fit",
    "FormatError",
    "Inference",
    "Influence",
    "InputError",
    "Options",
    "Params",
    "Path",
    "PermutationTest",
    "ReplicateWarning",
    "Screen",
    "SeparationError",
    "Status",
    "WaldTest",
    "bootstrap",
    "bootstrap_interval",
    "contrast_se",
    "cross_validate",
    "descend",
    "distributions",
    "families",
    "fit_batches",
    "fit_conditional",
    "fit_glm",
    "fit_line",
    "fit_linear",
    "fit_logistic",
    "fit_multiclass",
    "fit_ordinal",
    "fit_path",
    "infer",
    "infer_batches",
    "influence",
    "laplace",
    "likelihood",
    "linear_predictor",
    "load",
    "log_likelihood",
    "log_sigmoid",
    "log_softmax",
    "logistic_loss",
    "logit",
    "metrics",
    "negative_log_likelihood",
    "odds",
    "ols_loss",
    "permutation_test",
    "predict",
    "predict_proba",
    "prediction_se",
    "profile_likelihood",
    "save",
    "screen",
    "sigmoid",
    "softmax",
    "softmax_loss",
    "softmax_negative_log_likelihood",
    "squared_loss",
    "wald_test",
]
