import numpy as np
import pandas as pd
import pytest


@pytest.fixture
def survey():
    """Simulated."""
    rng, n = np.random.default_rng(5), 300
    frame = pd.DataFrame(
        {
            "age": rng.integers(18, 66, n),
            "income": rng.lognormal(1, 0.5, n).round(2),
            "gender": rng.choice(["female", "male"], n),
            "region": rng.choice(["east", "north", "west"], n),
            "household": rng.integers(1, 4, n),
            "count": rng.integers(1, 4, n),
            "precision": rng.uniform(0.5, 2, n),
            "street": rng.integers(0, 30, n),
        }
    )
    z = 0.03 * (frame.age - 40) + 0.4 * (frame.income - 3) + 0.5 * (frame.region == "west")
    frame["minutes"] = 30 + 5 * z + rng.normal(0, 2, n) * frame.income
    frame["drives"] = (z + rng.logistic(size=n) > 0).astype(int)
    utility = np.column_stack([0 * z, -z / 2, z]) + rng.gumbel(size=(n, 3))
    frame["mode"] = np.array(["bicycle", "bus", "car"])[utility.argmax(axis=1)]
    return frame
