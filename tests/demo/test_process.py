from datetime import datetime, timedelta

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from backtrail.demo import ENVIRONMENT, OFFERS, Process

SHOP = Process()


def always(offer):
    return np.tile(np.array(OFFERS) == offer, (len(SHOP.states), 1)).astype(float)


def test_a_first_discount_is_worth_what_arithmetic_says():
    mean_price = 0.45 * 20 + 0.3 * 25 + 0.25 * 30
    mean_interest = 0.2 * 0.1 + 0.4 * 0.25 + 0.3 * 0.4 + 0.1 * 0.55
    expected = (mean_interest + 0.28) * 0.8 * mean_price
    assert SHOP.value(always("discount"), gamma=0) == pytest.approx(expected)


@pytest.mark.parametrize("policy", [SHOP.logging, SHOP.best()], ids=["logging", "best"])
def test_simulated_customers_spend_the_exact_value(policy):
    log = SHOP.simulate(40_000, seed=1, policy=policy)
    spend = log["spend"].to_numpy() * 0.9 ** (log["visit"].to_numpy() - 1)
    returns = np.bincount(log["user"].to_numpy(), spend)[1:]
    assert returns.mean() == pytest.approx(SHOP.value(policy, 0.9), abs=4 * returns.std() / 200)
    assert log["terminated"].to_numpy().sum() == 40_000


def test_what_pays_most_today_costs_more_later():
    assert SHOP.value(SHOP.short_sighted, gamma=0) > SHOP.value(SHOP.best(), gamma=0)
    assert SHOP.value(SHOP.short_sighted) < SHOP.value(SHOP.logging) < SHOP.value(SHOP.best())


def test_logged_propensities_are_the_true_ones():
    log = SHOP.simulate(20_000)
    for offer in OFFERS:
        weights = (log["offer"].to_numpy() == offer) / log["propensity"].to_numpy()
        assert weights.mean() == pytest.approx(1, abs=0.03)


def test_without_effect_every_policy_is_worth_the_same():
    values = [Process(effect=False).value(always(offer)) for offer in OFFERS]
    assert values == pytest.approx([SHOP.value(always("reminder"))] * 3)


def test_a_log_can_be_kept_within_one_day():
    day = datetime(2027, 1, 5)
    log = SHOP.simulate(200, start=day, spread=timedelta(hours=12), gap=timedelta(hours=1))
    assert {moment.date() for moment in log["sent_at"].to_pylist()} == {day.date()}


def test_the_environment_pays_the_exact_value():
    environment = gymnasium.make(ENVIRONMENT).unwrapped
    check_env(environment)
    environment.reset(seed=0)
    total = 0.0
    for _ in range(600):
        environment.reset()
        terminated = False
        while not terminated:
            _, spend, terminated, _, _ = environment.step("tips")
            total += spend
    assert total / 600 == pytest.approx(SHOP.value(always("tips"), gamma=1), abs=5)


def test_taking_the_logging_policys_favourite_is_no_gain():
    assert SHOP.share_of_gain(np.eye(3)[SHOP.logging.argmax(axis=1)]) < 0
