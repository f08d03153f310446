import numpy as np

import jaxreg


def three_schemes(softmax, baseline, one_vs_rest):
    rng = np.random.default_rng(0)
    X, grid = rng.uniform(0, 10, size=(600, 1)), np.linspace(0, 10, 600)[:, None]
    truth = jaxreg.Params(np.array([[0.0, 1.0, 2.0]]), np.array([0.0, -3.5, -10.0]))
    y = rng.multinomial(1, jaxreg.softmax(jaxreg.linear_predictor(truth, X))).argmax(axis=1)
    for ax, scheme in (softmax, "softmax"), (baseline, "baseline"), (one_vs_rest, "one_vs_rest"):
        fit = jaxreg.fit_multiclass(X, y, scheme=scheme)
        ax.plot(grid, jaxreg.predict_proba(fit, grid), label=["walk", "cycle", "drive"])
        ax.plot(grid, jaxreg.softmax(jaxreg.linear_predictor(truth, grid)), ":", color="0.4")
        ax.set(title=scheme, xlabel="distance (km)", ylabel="probability")
        ax.legend(loc="upper center")
