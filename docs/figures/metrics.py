import numpy as np

import jaxreg
from jaxreg import metrics


def roc_and_calibration(roc, calibration):
    y = [0, 0, 0, 1, 0, 1, 0, 1, 1, 1]
    p = [0.1, 0.1, 0.3, 0.3, 0.3, 0.3, 0.8, 0.8, 0.8, 0.8]
    false, true, threshold = np.unique(metrics.roc_curve(y, p), axis=1)
    roc.plot(false, true, "o-")
    roc.fill_between(false, true, alpha=0.15)
    for *corner, value in zip(false[1:], true[1:], threshold[1:], strict=True):
        roc.annotate(f"{value}", corner, (-14, 5), textcoords="offset points")
    roc.text(0.6, 0.3, f"area {metrics.roc_auc(y, p):.2f}")
    roc.set(xlabel="false positive rate", ylabel="true positive rate", ylim=(0, 1.1))

    rng = np.random.default_rng(0)
    z = rng.normal(0, 1.5, 20_000)
    y = rng.random(z.size) < jaxreg.sigmoid(z)
    for scale, label in [(1, "calibrated"), (3, "overconfident")]:
        curve = metrics.calibration_curve(y, jaxreg.sigmoid(scale * z))
        calibration.plot(curve.predicted, curve.observed, "o-", label=label)
    calibration.plot([0, 1], [0, 1], ":", color="0.5")
    calibration.set(xlabel="predicted probability", ylabel="observed share")
    calibration.legend()
