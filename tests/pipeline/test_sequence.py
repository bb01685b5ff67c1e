import numpy as np
import pytest
from scipy import integrate, stats

from backtrail.pipeline.sequence import Evidence, Tally, log_mixture_ratio, share_of_error

USERS = 1000


def day(period, mean, **more):
    """Users whose terms have a deviation of 1, so that the day's error is 0.032."""
    return Tally(period, USERS, USERS, USERS, mean * USERS, USERS, **more)


def nightly(means):
    evidence = Evidence(1)
    for period, mean in enumerate(means, 1):
        yield (evidence := evidence.revised(period, [day(period, mean)]))


@pytest.mark.parametrize(("z", "time"), [(3, 2), (-1, 0.5), (5, 300)])
def test_the_ratio_is_the_integral_that_defines_it(z, time):
    def integrand(mean):
        return np.exp(mean * z - mean**2 / 2) * stats.halfnorm.pdf(mean, scale=np.sqrt(time))

    expected = integrate.quad(integrand, 0, 30)[0]
    assert np.exp(log_mixture_ratio(np.array(z), np.array(time))) == pytest.approx(expected)


def test_the_shares_of_all_starts_stay_below_one():
    shares = share_of_error(np.arange(1_000_000))
    assert shares.min() > 0 and 0.9 < shares.sum() < 1


def test_without_a_gain_few_seasons_ever_show_one_where_plain_tests_often_do():
    noise = np.random.default_rng(0).normal(size=(60, 70))
    plain = (noise.cumsum(axis=1) / np.sqrt(np.arange(1, 71)) > 1.645).any(axis=1)
    ours = [any(e.shows_more_than(0) for e in nightly(days / USERS**0.5)) for days in noise]
    assert sum(ours) <= 3 and plain.sum() > 12


def test_a_long_good_past_does_not_hide_a_reversal():
    *_, before, after = nightly([0.225] * 100 + [-0.225])
    assert not (-before).shows_more_than(0) and (-after).shows_more_than(0)
    assert after.interval()["low"] > 0.2
    assert [tally.period for tally in (-after).strongest().tallies] == [101]


def test_the_bound_is_where_the_evidence_stops_and_bias_does_not_average_away():
    *_, evidence = nightly([0.1] * 100)
    bound = evidence.lower_bound()
    assert evidence.shows_more_than(bound - 1e-6) and not evidence.shows_more_than(bound + 1e-6)
    biased = Evidence(1, tuple(day(p, 0.1, bias_below=0.1 * USERS) for p in range(1, 101)))
    assert 0.08 < bound < 0.1 and biased.lower_bound() < 0
    assert biased.interval()["high"] == pytest.approx(evidence.interval()["high"])


def test_the_state_is_bounded_and_loses_no_sum():
    *_, evidence = nightly(np.arange(300) / 1000)
    assert len(evidence.dump()) == 60 and Evidence.load(1, evidence.dump()) == evidence
    assert (evidence.whole.users, evidence.mean) == (300 * USERS, pytest.approx(0.1495))


def test_a_day_without_a_rare_outcome_borrows_the_variance_of_the_others():
    quiet = Tally(11, USERS, USERS, USERS, 0.03 * USERS, variance=1e-6)
    assert not Evidence(1, (*(day(p, 0) for p in range(1, 11)), quiet)).shows_more_than(0)
    assert Evidence(1, (Tally(1, 29, 29, 29, 29, 0),)).lower_bound() is None
