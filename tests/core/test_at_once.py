"""Calls on NumPy's data run at once: they compile nothing, keep their type, and can be stopped."""

import signal
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest
from data import MODELS, N, fitter, simulate
from scipy import sparse
from ways import compilations, compiled

import jaxreg
from jaxreg import Params, Status

KEY = jax.random.key(0)


def failing(X, y):
    return jaxreg.fit_logistic(np.column_stack([X, X[:, 0], y]), y, check=False)


def predictions(model):
    def call(X, y):
        fit = fitter(model)(X, y)
        return fit, jaxreg.predict(fit, X), model != "linear" and jaxreg.predict_proba(fit, X)

    return call


def links(X, y):
    p = 1 / (1 + np.exp(X))
    of_logits = jaxreg.sigmoid, jaxreg.log_sigmoid, jaxreg.softmax, jaxreg.log_softmax
    return [link(X) for link in of_logits], jaxreg.logit(p), jaxreg.odds(p)


def losses(X, y):
    line, planes = Params(X[0], X[1, 0]), Params(X[:3].T, X[3, :3])
    of_data = jaxreg.ols_loss, jaxreg.likelihood, jaxreg.negative_log_likelihood
    return (
        [loss(line, X, y) for loss in of_data],
        jaxreg.softmax_negative_log_likelihood(planes, X, y),
        jaxreg.fit_line(X[:, 0], y),
    )


def chosen(model, **options):
    def call(X, y):
        result = jaxreg.cross_validate(KEY, X, y, model, length=3, **{"folds": 3} | options)
        # Results in float32 are JAX's arrays, and it compiles even to index those.
        fetched = jax.device_get(result)
        return result, fetched.fit, fetched.fit_one_se, jaxreg.predict(result.path, X)

    return call


CALLS = {
    **{model: (model, predictions(model)) for model in MODELS},
    "safeguarded": ("logistic", failing),
    "Firth": ("logistic", lambda X, y: jaxreg.fit_logistic(X, y, firth=True)),
    "lasso": ("softmax", lambda X, y: jaxreg.fit_multiclass(X, y, l1=0.01, l2=0.1)),
    "options": ("logistic", lambda X, y: jaxreg.fit_logistic(X, y, weights=y + 1, offset=X[:, 0])),
    "warm": ("logistic", lambda X, y: jaxreg.fit_logistic(X, y, init=jaxreg.fit_logistic(X, y))),
    "tall": ("logistic", lambda X, y: jaxreg.fit_logistic(np.tile(X, (999, 1)), np.tile(y, 999))),
    "wide": ("logistic", lambda X, y: jaxreg.fit_logistic(np.tile(X, 99), y, l2=0.1)),
    "wide softmax": ("softmax", lambda X, y: jaxreg.fit_multiclass(np.tile(X, 99), y, l2=0.1)),
    "sparse": ("logistic", lambda X, y: predictions("logistic")(sparse.csr_array(X), y)),
    "frame": ("logistic", lambda X, y: predictions("logistic")(pd.DataFrame(X), pd.Series(y))),
    "links": ("linear", links),
    "losses": ("logistic", losses),
    "lasso path": ("logistic", lambda X, y: jaxreg.fit_path(X, y, "logistic", length=3)),
    "ridge path": ("softmax", lambda X, y: jaxreg.fit_path(X, y, "softmax", l1=0, length=3)),
    "folds": ("logistic", chosen("logistic", standardise=True)),
    "folds of classes": ("softmax", chosen("one_vs_rest", score="error")),
    "leave one out": ("linear", chosen("linear", l1=0, folds="loo")),
}


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("name", CALLS)
def test_a_new_shape_compiles_nothing(name, dtype):
    model, call = CALLS[name]
    # The first call may compile what serves every shape, such as a block of random bits.
    call(*(a.astype(dtype) for a in simulate(model)))
    with compilations() as names:
        call(*(a.astype(dtype) for a in simulate(model, n=N + 17, p=5)))
    assert names == []


@pytest.mark.parametrize("cov", ["classical", "HC3"])
def test_numpy_data_take_no_notice_of_a_gpu(cov, monkeypatch):
    """Asking would start JAX's backend, which takes longer than a small fit."""
    X, y = simulate("linear")
    monkeypatch.setattr(jax, "default_backend", lambda: pytest.fail("the backend was asked for"))
    assert np.isfinite(jaxreg.infer(jaxreg.fit_linear(X, y), X, y, cov=cov).se.coef).all()
    assert jaxreg.screen(X, None, y, cov=cov).status.tolist() == [Status.OK] * X.shape[1]


def test_a_jax_array_does_compile():
    X, y = simulate("linear", n=N + 19, p=5)
    with compilations() as names:
        jaxreg.predict(jaxreg.fit_linear(X, y), compiled(X))
    assert len(names) == 1


# With x64 on, nothing narrows a result on its way out.
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("name", CALLS)
def test_float32_never_widens(name):
    """Neither in a result, nor in any array of the rows' size that a solver's function returns."""
    (model, call), widened = CALLS[name], set()

    def watch(frame, event, value):
        if event == "return" and frame.f_globals["__name__"].startswith(numerical):
            for x in value if isinstance(value, tuple) else [value]:
                if (
                    isinstance(x, np.ndarray)
                    and x.dtype == np.float64
                    and {N, 999 * N} & {*x.shape}
                ):
                    widened.add(frame.f_code.co_qualname)

    numerical = "jaxreg.solvers", "jaxreg.design", "jaxreg.maths", "jaxreg.tuning"
    data = [a.astype(np.float32) for a in simulate(model)]
    sys.setprofile(watch)
    try:
        result = call(*data)
    finally:
        sys.setprofile(None)
    types = {np.asarray(leaf).dtype for leaf in jax.tree.leaves(result)}
    assert {dtype.name for dtype in types if dtype.kind == "f"} == {"float32"}
    assert widened == set()


def test_two_thousand_shapes_in_one_process():
    X, y = simulate("logistic", n=600, p=4)
    with compilations() as names:
        for n in range(100, 600):
            for p in range(1, 5):
                assert jaxreg.fit_logistic(X[:n, :p], y[:n]).status == Status.OK
    assert names == []


# The fit says that it has begun by its first pass over the rows, and would go on for minutes.
ENDLESS = """
import numpy as np, jaxreg
from jaxreg.solvers.objective import Objective

def first_pass(*arguments, evaluate=Objective.evaluate):
    Objective.evaluate = evaluate
    print("fitting", flush=True)
    return evaluate(*arguments)

Objective.evaluate = first_pass
rng = np.random.default_rng(0)
X, y = rng.normal(size=(20_000, 500)), rng.integers(0, 30, 20_000)
jaxreg.fit_multiclass(X, y, l2=1e-9, tol=1e-300, max_steps=10**6, check=False)
print("finished")
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGINT")
def test_ctrl_c_stops_a_fit():
    # A shell starts its background jobs with the signal ignored, which a child would inherit.
    script = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)" + ENDLESS
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as process:
        try:
            assert process.stdout.readline() == "fitting\n"
            process.send_signal(signal.SIGINT)
            output, errors = process.communicate(timeout=120)
        finally:
            process.kill()
    assert output == ""
    assert errors.splitlines()[-1] == "KeyboardInterrupt"
    assert "solvers" in errors
