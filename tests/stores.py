"""A table of stores with a known answer: three factors, three outliers and six missing values."""

import numpy as np
import pandas as pd

# Each column's factor, mean and signed standard deviation.
COLUMNS = {
    "area": (0, 900, 200),
    "staff": (0, 30, 6),
    "visitors": (0, 5000, 900),
    "sales": (0, 80_000, 15_000),
    "satisfaction": (1, 7, 0.8),
    "repeat rate": (1, 0.4, 0.07),
    "complaints": (1, 20, -4),
    "discount": (2, 0.15, 0.03),
    "margin": (2, 0.3, -0.03),
}
# The ID of each outlier, and the column that is perturbed in it.
OUTLIERS = {"00018": "staff", "00053": "complaints", "00088": "margin"}


def make_stores(seed=0):
    generator = np.random.default_rng(seed)
    factors = generator.normal(size=(120, 3))
    table = pd.DataFrame({"store": [f"{i + 1:05}" for i in range(120)]})
    table["region"] = generator.choice(["north", "south", "west"], 120)
    for name, (factor, mean, deviation) in COLUMNS.items():
        table[name] = mean + deviation * (factors[:, factor] + 0.3 * generator.normal(size=120))
    for store, name in OUTLIERS.items():
        table.loc[int(store) - 1, name] += 3.5 * abs(COLUMNS[name][2])
    for row, name in zip(range(5, 120, 20), COLUMNS, strict=False):
        table.loc[row, name] = np.nan
    return table


def make_factor_table(n_samples, n_features, n_factors=1, seed=0):
    """Return columns v1, v2, ... that load on the factors in contiguous blocks."""
    generator = np.random.default_rng(seed)
    factors = generator.normal(size=(n_samples, n_factors))
    values = factors[:, np.arange(n_features) * n_factors // n_features]
    values += 0.5 * generator.normal(size=values.shape)
    return pd.DataFrame(values, columns=[f"v{j + 1}" for j in range(n_features)])
