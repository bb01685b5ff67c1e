import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from backtrail.episodes import End, concatenate, returns_to_go, transitions
from backtrail.episodes.hashing import hash_text, mix, unit_interval
from backtrail.episodes.targets import value_range
from tests.builders import make_episodes


def targets(episodes, value, n_step=1):
    windows = transitions(episodes, 0.5, n_step)
    return (windows.reward + windows.discount * value)[windows.has_target].tolist()


@pytest.mark.parametrize(
    ("end", "final", "expected"),
    [
        (End.TRUNCATED, {0: 3}, [6, 6, 6]),
        (End.TERMINATED, {0: 3}, [6, 6, 1]),
        (End.TRUNCATED, {}, [6, 6]),
    ],
)
def test_time_limit(end, final, expected):
    assert targets(make_episodes([3], reward=[1, 1, 1], ends=[end], final=final), 10) == expected


@pytest.mark.parametrize(
    ("end", "final", "expected"),
    [
        (End.TERMINATED, {}, [13, 6, 8, 8]),
        (End.TRUNCATED, {0: 9}, [13, 16, 28, 48]),
        (End.OPEN, {}, [13, 24, 44]),
    ],
)
def test_n_step(end, final, expected):
    episodes = make_episodes(
        [4, 1], reward=[1, 2, 4, 8, 100], ends=[end, End.TERMINATED], final=final
    )
    assert targets(episodes, 80, n_step=3) == [*expected, 100]


def test_return_leak():
    episodes = make_episodes([3, 2], reward=[1, 2, 3, 10, 20])
    assert returns_to_go(episodes, 0.5).tolist() == [2.75, 3.5, 3, 20, 20]
    assert returns_to_go(episodes, 1).tolist() == [6, 5, 3, 30, 20]
    assert episodes.returns().mean() == 18


def test_logged_discounts_and_elapsed_time_multiply_gamma():
    episodes = make_episodes(
        [3], reward=[0, 0, 64], discount=np.array([0.5, 1, 1]), elapsed=np.array([1, 3, 1])
    )
    assert returns_to_go(episodes, 0.5).tolist() == [2, 8, 64]


def test_a_window_stops_at_a_gap_and_bootstraps_from_the_logged_next_state():
    episodes = make_episodes([3], reward=[1, 2, 4]).replace(
        after_rows=np.array([1]), after={"x": np.array([9.0])}
    )
    windows = transitions(episodes, 0.5, 3)
    assert windows.reward.tolist() == [2, 2, 4]
    assert episodes.observations()["x"][windows.following[:2]].tolist() == [9, 9]


def test_values_are_bounded_by_one_step_repeated():
    assert value_range(np.array([1.0, -3, 5]), np.array([0.9, 0.5, 0])) == pytest.approx((-6, 10))
    assert value_range(np.array([0.0, 2]), np.array([1.0, 0])) == (0, 2)


logs = st.lists(
    st.tuples(
        st.lists(st.integers(-9, 9), min_size=1, max_size=7), st.sampled_from(End), st.booleans()
    ),
    min_size=1,
    max_size=5,
)


def build(log):
    lengths = [len(rewards) for rewards, _, _ in log]
    return make_episodes(
        lengths,
        x=np.arange(1, sum(lengths) + 1),
        reward=[reward for rewards, _, _ in log for reward in rewards],
        ends=[end for _, end, _ in log],
        final={e: 100 + e for e, (_, _, known) in enumerate(log) if known},
    )


def states_of(log):
    """Each episode's observations, with the final one where it is known."""
    first = 1
    for e, (rewards, _, known) in enumerate(log):
        yield [*range(first, first + len(rewards)), *([100 + e] if known else [])]
        first += len(rewards)


@given(logs, st.lists(st.integers(-4, 4), min_size=1, max_size=3))
def test_views_match_a_loop_over_each_episode(log, shifts):
    def naive(columns):
        return [
            [column[t + s] if 0 <= t + s < len(column) else 0 for s in shifts]
            for column, (rewards, _, _) in zip(columns, log, strict=True)
            for t in range(len(rewards))
        ]

    episodes = build(log)
    assert episodes.view("x", shifts).tolist() == naive(states_of(log))
    assert episodes.view("reward", shifts).tolist() == naive(rewards for rewards, _, _ in log)


@given(logs, st.sampled_from([1, 2, 3, 9, None]))
def test_n_step_targets_match_a_loop_over_each_episode(log, n):
    expected = []
    for (rewards, end, _), states in zip(log, states_of(log), strict=True):
        steps = len(rewards) if end == End.TERMINATED else len(states) - 1
        for t in range(steps):
            k = min(n or steps, steps - t)
            ended = end == End.TERMINATED and t + k == steps
            expected.append(
                sum(0.5**j * rewards[t + j] for j in range(k))
                + (0 if ended else 0.5**k * states[t + k])
            )
    episodes = build(log)
    windows = transitions(episodes, 0.5, n)
    found = windows.reward + windows.discount * episodes.observations()["x"][windows.following]
    assert found[windows.has_target].tolist() == pytest.approx(expected)


@given(logs, st.randoms())
def test_taking_and_joining_episodes_keeps_their_next_states(log, random):
    episodes, order = build(log), random.sample(range(len(log)), len(log))
    joined = concatenate([episodes.take(np.array([e])) for e in order])
    states = list(states_of(log))
    assert joined.view("x", 1).tolist() == [
        x for e in order for x in [*states[e], 0][1 : len(log[e][0]) + 1]
    ]


def test_a_split_depends_only_on_key_and_seed():
    episodes = make_episodes([1] * 2000)
    first = set(episodes.split(0.8, seed=1)[0].features["x"])
    fewer = episodes.take(np.arange(1999, 999, -1)).split(0.8, seed=1)[0]
    assert set(fewer.features["x"]) == {x for x in first if x >= 1000}
    assert len(first) == pytest.approx(1600, abs=60)
    assert set(episodes.split(0.8, seed=2)[0].features["x"]) != first


def test_hashes_are_the_published_functions_so_that_stored_splits_hold():
    assert int(mix(0)) == 0xE220A8397B1DCDAF  # SplitMix64's first output for the seed 0.
    assert hash_text(["a"])[0] == mix(np.uint64(0xAF63DC4C8601EC8C))  # FNV-1a of "a".
    assert unit_interval(hash_text([7])) == unit_interval(hash_text(["7"]))
