"""Learners of one's own."""

import numpy as np
import pytest

import backtrail as bt
from backtrail.coding import fit_coding
from backtrail.learners import register_learner, registry
from backtrail.policy import Regression
from backtrail.spec import OptionError
from tests.learners.tables import actions, offers

LOG = offers(lambda c: 1.0 * (c["action"] == "b"), rows=300)


def totals(logs, options):
    episodes, coding = logs.load(), fit_coding(logs, options.gamma)
    return bt.Policy.of(
        coding, Regression.constant(np.bincount(episodes.action, episodes.reward), coding)
    )


def test_a_registered_learner_trains_and_its_policy_knows_its_logs(monkeypatch):
    monkeypatch.setattr(registry, "_LEARNERS", {})
    register_learner("totals", totals)
    policy = bt.train(LOG, algorithm="totals", explore=0.2, gamma=0.5)
    assert policy.act({"x": 0.0}, probabilities=True)["p_b"] == pytest.approx(0.9)
    assert (policy.training["algorithm"], policy.gamma) == ("totals", 0.5)
    assert bt.evaluate(policy, LOG).diagnostics["left_out"]["trained_on"] == 300


def test_a_function_is_given_what_it_asks_for_and_the_rest_is_told():
    earlier, given = bt.train(LOG, algorithm=totals), []

    def continuing(logs, options, start=None):
        given.append(start.version)
        return totals(logs, options)

    assert actions(bt.train(LOG, algorithm=continuing, start=earlier), x=[0.0]) == ["b"]
    assert given == [earlier.version]
    with pytest.warns(bt.BacktrailWarning, match="totals cannot continue"):
        bt.train(LOG, algorithm=totals, start=earlier)


def test_a_learner_must_return_a_policy():
    with pytest.raises(OptionError, match="returned NoneType"):
        bt.train(LOG, algorithm=lambda logs, options: None)
