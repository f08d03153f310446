import numpy as np

import jaxreg


def costs(one_case, overall):
    alarm, miss = 1, 9
    p = np.linspace(0.005, 0.6, 120)
    one_case.plot(p, (1 - p) * alarm, label="predict 1")
    one_case.plot(p, p * miss, label="predict 0")
    one_case.set(xlabel="probability p", ylabel="expected cost", ylim=(0, 3))
    one_case.legend()

    rng = np.random.default_rng(0)

    def machines(n):
        vibration = rng.normal(size=(n, 1))
        return vibration, rng.random(n) < jaxreg.sigmoid(2 * vibration[:, 0] - 2.5)

    fit = jaxreg.fit_logistic(*machines(600))
    X, failed = machines(100_000)
    stop = np.array([jaxreg.predict(fit, X, threshold=t) == 1 for t in p])
    overall.plot(p, (alarm * (stop & ~failed) + miss * (~stop & failed)).mean(axis=1), color="C2")
    overall.set(xlabel="threshold", ylabel="mean cost")
    for ax in one_case, overall:
        ax.axvline(alarm / (alarm + miss), color="0.5", linestyle=":")
