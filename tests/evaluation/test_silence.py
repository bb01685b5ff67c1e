"""Logs in which nothing but silence says that a user has left."""

from dataclasses import replace

import numpy as np
import pytest

import backtrail as bt
from backtrail.episodes import End
from backtrail.evaluation.silence import settle
from backtrail.evaluation.steps import Steps
from benchmarks.processes import PROCESSES
from tests.builders import make_episodes

HARMFUL = PROCESSES["actions drive users away in silence"]


def judge(process, seed=0, **options):
    logs = bt.read(process.simulate(seed), **process.reading)
    return bt.evaluate(process.rule, logs, gamma=process.gamma, **options)


def test_overdue_users_have_left_and_recent_rows_are_cut():
    # Sixty come daily until day 6, one stops on day 1, and one on day 5.
    days = [*[range(7)] * 60, range(2), range(6)]
    lengths, time = list(map(len, days)), np.concatenate(days)
    episodes, silence = settle(make_episodes(lengths, time=time, ends=[End.OPEN] * 62))
    assert episodes.ends.tolist() == [End.OPEN] * 60 + [End.TERMINATED, End.OPEN]
    assert silence.gone == 1
    steps = Steps.of(episodes, 0.5, silence=silence)
    assert steps.known.tolist() == (time < 5).tolist()
    assert steps.stub.tolist() == (time == 5).tolist()


@pytest.mark.parametrize("days", [10, 28])
def test_driving_users_away_is_worse_in_young_and_old_logs(days):
    found = judge(replace(HARMFUL, days=days), seed=1)
    value, gain = HARMFUL.truth()
    assert found.verdict == "worse"
    assert found.value.estimate == pytest.approx(value, abs=0.6)
    assert found.difference.estimate == pytest.approx(gain, abs=0.5)
    assert found.difference.high - found.difference.low < 1


def test_a_log_too_short_to_show_who_left_gives_no_verdict():
    young = replace(HARMFUL, days=3)
    found = judge(young)
    assert found.verdict == "unclear"
    assert found.difference.low is None and found.baseline.low is None
    assert "too short to show which users left" in found.reasons[0]
    # The first decision alone needs no knowledge of who came back, and a call pays 0.3 more.
    assert judge(young, horizon=1).verdict == "better"
