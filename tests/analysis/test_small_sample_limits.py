"""Control limits from under 400 rows, when the rows are not normal."""

import numpy as np
import pytest

from longaxis import analyze
from longaxis._core.control_limits import ControlLimits

NOISE = {
    "normal": lambda generator, shape: generator.normal(size=shape),
    "Student t": lambda generator, shape: generator.standard_t(4, shape) / 2**0.5,
    "log-normal": lambda generator, shape: generator.lognormal(size=shape) / 2.16,
}


@pytest.mark.parametrize(
    ("distribution", "max_rate"), [("normal", 0.015), ("Student t", 0.035), ("log-normal", 0.045)]
)
def test_heavy_tails_raise_few_false_alarms(distribution, max_rate):
    rates = []
    for seed in range(10):
        generator = np.random.default_rng(seed)
        factors = (
            NOISE[distribution](generator, (2200, 3)) * [3, 2, 1] @ generator.normal(size=(3, 10))
        )
        old, new = np.split(factors + 0.5 * NOISE[distribution](generator, factors.shape), [200])
        rates.append(analyze(old, 3).model.monitor(new).alarm.mean())
    assert 0.005 < np.mean(rates) < max_rate


def compute_t2_limit(t2):
    return ControlLimits(t2, np.zeros(len(t2)), 1, len(t2), 0.0, "").compute_thresholds(0.001)[0]


def test_an_exponential_tail_gets_its_own_quantile():
    quantiles = -10 * np.log(np.arange(1, 301) / 301)
    assert compute_t2_limit(quantiles) == pytest.approx(-10 * np.log(0.001), rel=0.02)


def test_one_outlier_in_25_does_not_stretch_the_tail():
    t2 = -10 * np.log(np.arange(1, 101) / 101)
    assert compute_t2_limit(np.where(np.arange(100) < 4, 1e6, t2)) == compute_t2_limit(t2)
