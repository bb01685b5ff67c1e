"""Do 95% intervals hold the truth 95 times in 100, and are they no wider than that takes?"""

import numpy as np
import pytest
from scipy.stats import binom

import backtrail as bt
from backtrail.evaluation.steps import Steps
from backtrail.evaluation.study import Study, one_thread
from tests.evaluation.logs import bandit, sequences, without

LOGS = 100


def skewed(seed):
    return bandit(400, lambda x, a, rng: rng.exponential(1 + x + 0.5 * a), seed, (0.3, 0.7)), 0.35


def rare_failures(seed):
    return bandit(2000, lambda x, a, rng: rng.random(len(x)) > 0.01, seed, (0.2, 0.8)), 0.0


def estimated(seed):
    return without(
        bandit(250, lambda x, a, rng: x + a + rng.normal(size=len(x)), seed), "propensity"
    ), 0.5


def three_steps(seed):
    noise = np.random.default_rng([seed, 1]).normal(size=450)
    return sequences(150, 3, lambda step, a: 0.2 * a + noise, seed), 0.3


@pytest.mark.parametrize("process", [skewed, rare_failures, estimated, three_steps])
def test_intervals_hold_the_true_gain(process):
    gains = []
    with one_thread():
        for seed in range(LOGS):
            log, truth = process(seed)
            study = Study(Steps.of(bt.read(log).block(0), gamma=1))
            gains.append(study.compare("always:a").difference.interval())
    low, high, estimate = (
        np.array([getattr(g, end) for g in gains]) for end in ("low", "high", "estimate")
    )
    most_misses = binom.ppf(0.99, LOGS, 0.025)
    assert (low > truth).sum() <= most_misses and (high < truth).sum() <= most_misses
    assert 0.85 < np.mean(high - low) / (2 * 1.96 * estimate.std()) < 1.4
