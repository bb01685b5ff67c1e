"""From rows to episodes: order, ends, next observations and repeats."""

import random
from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import backtrail as bt
from backtrail.episodes import returns_to_go, step_discounts
from backtrail.episodes.hashing import hash_text
from backtrail.spec import LogError, OptionError
from tests.logs.tables.helpers import by_identity, ends, steps, table, targets, warned, write


def days(*numbers):
    return [datetime(2026, 3, 1) + timedelta(days=number) for number in numbers]


@pytest.mark.parametrize(
    "times",
    [
        [-(2**62), -300, -1, 0, 255, 256, 2**40, 2**62],
        [-1e30, -2.5, -1e-9, 0.0, 1e-9, 0.5, 3.0, 1e30],
    ],
)
def test_rows_are_put_in_order_whatever_the_signs_and_sizes_of_keys_and_times(times):
    pairs = [(key, time) for key in (-70_000, -1, 3, 2**50) for time in times]
    order = np.random.default_rng(0).permutation(len(pairs))
    keys, times = zip(*(pairs[place] for place in order), strict=True)
    logs = bt.read(table(episode=list(keys), time=list(times), x=order))
    assert logs.load().features["x"].tolist() == list(range(len(pairs)))


WHOLE = st.sampled_from([0, 1, 2**20, 2**61]) | st.integers(-(2**63), 2**63 - 1)


@given(st.lists(st.tuples(WHOLE, WHOLE), min_size=1, max_size=40))
def test_rows_are_sorted_as_python_sorts_them_and_ties_keep_their_order(pairs):
    keys, times = map(list, zip(*pairs, strict=True))
    places = list(range(len(pairs)))
    logs = bt.read(table(episode=keys, time=times, x=places))
    assert logs.load().features["x"].tolist() == sorted(places, key=pairs.__getitem__)


def test_shuffled_rows(tmp_path):
    path = write(
        tmp_path,
        """
        episode,time,x,action,reward,terminated
        A,11,0,a,4,true
        B,1,0,a,3,false
        A,9,0,b,1,false
        B,2,0,b,5,true
        A,10,0,a,2,false
        """,
    )
    episodes = bt.read(path).load()
    assert episodes.key.tolist() == ["A", "B"]
    assert episodes.returns().mean() == 7.5
    assert episodes.time.tolist() == [9, 10, 11, 1, 2]
    assert returns_to_go(episodes, 0.5)[0] == 3


def test_flags_only():
    flags = {"terminated": [0, 1, 0, 0, 0, 0, 0], "truncated": [0, 0, 0, 0, 1, 0, 0]}
    logs = bt.read(table(x=range(7), **flags))
    assert logs.load().lengths.tolist() == [2, 3, 2]
    assert ends(logs) == ["terminated", "truncated", "open"]
    assert len(targets(logs)) == 5

    unset = bt.read(table(x=range(7), terminated=[0] * 7, truncated=[0] * 7))
    assert (ends(unset), len(targets(unset))) == (["open"], 6)


def test_next_state():
    logs = bt.read(table(episode=list("AABB"), x=[1, 2, 50, 51], terminated=[0, 0, 0, 1]))
    assert steps(logs) == [(1, 2), (50, 51), (51, None)]


def test_one_row_episodes():
    logs = bt.read(table(x=[0, 1, 2], reward=[1, 0, 5]))
    assert (logs.episodes, targets(logs), logs.summary()["mean_return"]) == (3, [1, 0, 5], 2)
    more = bt.read(table(episode=list("abcd"), reward=[1, 0, 5, 9], terminated=[1, 1, 1, 0]))
    assert (more.episodes, targets(more)) == (4, [1, 0, 5])


@pytest.mark.parametrize("column", ["next_x", "next_obs"])
def test_time_limit(column):
    cut = table(x=[0, 1, 2], terminated=[0, 0, 0], truncated=[0, 0, 1])
    following = {column: [1, 2, 3]}
    assert targets(bt.read(cut | following)) == [6, 6, 6]
    assert targets(bt.read(cut | following | {"terminated": [0, 0, 1]})) == [6, 6, 1]
    assert targets(bt.read(cut)) == [6, 6]


def test_multi_agent():
    logs = bt.read(
        table(
            episode=[1] * 5,
            time=[0, 0, 1, 1, 2],
            agent=list("pqpqq"),
            x=[1, 10, 2, 20, 30],
            reward=[1, 5, 2, 0, 7],
            terminated=[0, 0, 1, 0, 1],
        )
    )
    episodes = logs.load()
    assert steps(logs) == [(1, 2), (2, None), (10, 20), (20, 30), (30, None)]
    assert (logs.agents, episodes.returns().tolist()) == (("p", "q"), [3, 12])
    assert episodes.key_hash[0] == episodes.key_hash[1]  # So a split keeps the two together.
    assert episodes.identity[0] != episodes.identity[1]


def test_two_imports(tmp_path):
    header = "episode,time,x,action,reward,terminated\n"
    first = write(tmp_path, header + "u,1,0,a,1,\nu,2,0,b,2,\n", "1.csv")
    second = write(tmp_path, header + "u,3,0,a,4,true\n", "2.csv")
    again = write(tmp_path, second.read_text(), "again.csv")
    assert (ends(bt.read(first)), targets(bt.read(first))) == (["open"], [6])
    for day in (first, second):
        bt.read(day).write(day.with_suffix(""))
    stores = [second.with_suffix(""), first.with_suffix("")]
    for source in ([first, second], [second, first], [first, second, again], stores):
        logs = bt.read(source)
        assert (logs.episodes, targets(logs)) == (1, [6, 7, 4])


def test_a_flag_ends_an_episode_and_later_rows_of_its_key_start_another():
    logs = bt.read(table(episode=["u"] * 4, terminated=[0, 1, 0, 0], truncated=[0, 1, 1, 0]))
    assert ends(logs) == ["terminated", "truncated", "open"]


@pytest.mark.parametrize(
    ("columns", "options", "expected"),
    [
        ({}, {}, "terminated"),
        ({"truncated": [0, 0]}, {}, "terminated"),
        ({"terminated": [0, 0]}, {}, "open"),
        ({"next_x": [2, 3]}, {}, "open"),
        ({}, {"ends": "truncated"}, "truncated"),
        ({"terminated": [0, 0]}, {"ends": "terminated"}, "terminated"),
    ],
)
def test_what_an_unflagged_last_row_is(columns, options, expected):
    logs = bt.read(table(episode=["u", "u"], x=[1, 2], **columns), **options)
    assert (ends(logs), logs.summary()["unflagged_ends"]) == ([expected], expected)


def test_idle_terminates_the_silent_and_leaves_the_recent_open():
    rows = table(episode=list("aaabc"), time=days(0, 1, 20, 3, 30))
    logs = bt.read(rows, idle="14d")
    assert logs.load().lengths.tolist() == [2, 1, 1, 1]
    assert ends(logs) == ["terminated", "open", "terminated", "open"]
    assert ends(bt.read(rows, idle="14d", now=days(34)[0]))[1::2] == ["terminated", "open"]


def test_idle_needs_to_know_the_unit_of_a_numeric_time():
    rows = table(episode=list("ab"), time=[0, 30])
    with pytest.raises(OptionError, match="time_unit"):
        bt.read(rows, idle="14d")
    since_1970 = rows | {"time": [1_770_000_000_000, 1_770_000_000_000 + 15 * 86_400_000]}
    for logs in (
        bt.read(rows, idle=14),
        bt.read(rows, idle="14d", read_option={"time_unit": "d"}),
        bt.read(since_1970, idle="14d"),
    ):
        assert ends(logs) == ["terminated", "open"]


def test_time_limit_option_reads_a_flag_at_that_step_as_truncated():
    rows = table(episode=list("aaabb"), terminated=[0, 0, 1, 0, 1])
    assert ends(bt.read(rows, time_limit=3)) == ["truncated", "terminated"]
    unmarked = bt.read(table(terminated=[0, 1, 0, 0, 0, 0]), time_limit=3)
    assert unmarked.load().lengths.tolist() == [2, 3, 1]
    assert ends(unmarked) == ["terminated", "truncated", "open"]


def test_a_time_limit_among_timesteps_leaves_each_decision_its_own_reward():
    rows = table(step_type=[0, 1, 1, 1, 2], reward=[0, 10, 20, 30, 40], discount=[1, 1, 1, 1, 0])
    episodes = bt.read(rows, time_limit=2).load()
    assert episodes.lengths.tolist() == [2, 2]
    assert (episodes.reward.tolist(), episodes.discount.tolist()) == (
        [10, 20, 30, 40],
        [1, 1, 1, 0],
    )


def test_a_gap_keeps_the_logged_next_observation():
    logs = bt.read(table(episode=["u"] * 3, x=[1, 5, 6], next_x=[2, 6, 7]))
    assert steps(logs) == [(1, 2), (5, 6), (6, 7)]
    assert logs.load().after_rows.tolist() == [0, 2]
    assert warned(logs, "1 gaps")


def test_an_ignored_final_observation_is_zero_and_never_bootstrapped_from():
    rows = table(x=[1, 2], next_x=[2, 3], truncated=[0, 1])
    logs = bt.read(rows, ignore_final_observation=True)
    assert (logs.load().view("x", 1).tolist(), targets(logs)) == ([2, 0], [6])


def test_gamma_per_discounts_by_elapsed_time():
    logs = bt.read(table(episode=["u"] * 3, time=days(0, 2, 2.5)), gamma_per="1d")
    assert step_discounts(logs.load(), 0.25).tolist() == [0.0625, 0.5, 0]


def test_exact_repeats_count_once_and_ties_keep_file_order():
    rows = table(episode=["u"] * 4, time=[2, 1, 2, 2], x=[9, 1, 3, 9], action=[0] * 4)
    logs = bt.read(rows)
    assert logs.load().features["x"].tolist() == [1, 9, 3]
    assert warned(logs, "1 rows repeat") and warned(logs, "1 rows have the same key and time")
    assert bt.read(rows | {"note": list("abcd")}, ignore="note").rows == 4
    assert bt.read(rows, time="none").rows == bt.read(rows, episode="none").rows == 4


def test_composite_keys_do_not_run_together():
    logs = bt.read(table(shop=["a|b", "a", "a"], user=["c", "b|c", "b|c"]), episode="shop,user")
    assert sorted(logs.load().lengths) == [1, 2]


def test_without_a_key_a_clock_orders_rows_but_a_step_count_does_not():
    flagged = table(x=[0, 1, 2, 3], terminated=[0, 1, 0, 1])
    assert steps(bt.read(flagged | {"time": [0, 1, 0, 1]}))[::2] == [(0, 1), (2, 3)]
    assert steps(bt.read(flagged | {"time": days(2, 3, 0, 1)}))[::2] == [(2, 3), (0, 1)]


def test_hashes_depend_on_neither_format_nor_order_nor_type_of_key(tmp_path):
    frame = pd.DataFrame(table(episode=[7, 7, 12], time=[0, 1, 0], x=[0.1, 2, 3], plan=list("aba")))
    frame.to_csv(tmp_path / "log.csv", index=False)
    other = frame.astype({"episode": str, "x": "float32"}).iloc[::-1, ::-1]
    first, second, third = (bt.read(x).load() for x in (frame, tmp_path / "log.csv", other))
    assert first.key_hash.tolist() == hash_text([7, 12]).tolist()
    assert set(first.key_hash) == set(second.key_hash) == set(third.key_hash)
    assert set(first.identity) == set(second.identity) == set(third.identity)
    restarted = bt.read(frame.assign(x=[0.2, 2, 3])).load()
    assert (restarted.identity == first.identity).tolist() == [False, True]


def test_equal_rows_without_a_key_fall_on_both_sides_of_a_split():
    logs = bt.read({"x": np.zeros(2000), "action": np.zeros(2000, int), "reward": np.ones(2000)})
    first, rest = logs.split(0.8, seed=1)
    assert first.rows + rest.rows == 2000
    assert first.rows == pytest.approx(1600, abs=60)


def test_a_split_goes_by_key_alone():
    def side(keys):
        return set(bt.read(table(episode=keys)).split(0.5, seed=3)[0].load().key.tolist())

    assert side(range(40)) == side(range(80)) & set(range(40)) != set()


@pytest.mark.parametrize("role", ["episode", "time", "agent"])
def test_a_row_without_its_place_is_named(role):
    rows = table(episode=[1, 1, 1], time=[1, 2, 3], agent=list("ppp"))
    rows[role][1] = None
    with pytest.raises(LogError, match=f"column '{role}', row 2"):
        bt.read(rows)


ROWS = st.lists(
    st.tuples(st.integers(0, 4), st.sampled_from("pq"), st.sampled_from("....TX")),
    min_size=1,
    max_size=30,
)


@given(ROWS, st.sampled_from([None, 2000]))
def test_shuffled_rows_make_the_episodes_that_a_plain_loop_does(rows, memory):
    expected, running = [], {}
    for time, (key, agent, flag) in enumerate(rows):
        running.setdefault((key, agent), []).append(time)
        if flag != ".":
            expected.append(
                (running.pop((key, agent)), "terminated" if flag == "T" else "truncated")
            )
    expected += [(times, "open") for times in running.values()]

    records = [
        {
            "episode": key,
            "agent": agent,
            "time": t,
            "action": 0,
            "reward": t,
            "terminated": f == "T",
            "truncated": f == "X",
        }
        for t, (key, agent, f) in enumerate(rows)
    ]
    logs = bt.read(random.Random(0).sample(records, len(records)), memory=memory)
    episodes = logs.load()
    found = [part.tolist() for part in np.split(episodes.reward, episodes.offsets[1:-1])]
    assert sorted(zip(found, ends(logs), strict=True)) == sorted(expected)
    assert by_identity(logs) == by_identity(bt.read(records))
