import numpy as np

from jaxreg import formula, metrics


def overfitted(ax):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(5200, 30))
    columns = {f"x{j}": x for j, x in enumerate(X.T)} | {"y": X[:, 0] + rng.logistic(size=5200) > 0}
    train, test = ({k: v[rows] for k, v in columns.items()} for rows in np.s_[:200, 200:])
    model = formula.logistic("y ~ .", train)
    ax.plot([0, 1], [0, 1], color="grey", linewidth=1)
    for label, frame in ("training rows", train), ("held-out rows", test):
        y, chances, *_ = model.outcomes(frame)
        curve = metrics.calibration_curve(y, chances[:, 1], bins=5, strategy="quantile")
        ax.plot(curve.predicted, curve.observed, "o-", label=label)
    ax.set(xlabel="predicted probability", ylabel="observed share")
    ax.legend()
