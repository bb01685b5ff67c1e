import functools
import subprocess
import sys
import threading
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from backtrail.episodes import End, View, returns_to_go
from backtrail.replay.batches import batches
from backtrail.spec import BacktrailWarning, Feature, LogError, OptionError
from tests.builders import make_episodes
from tests.replay.sources import Blocks


def by_x(episodes, **options):
    """Each row that is ever drawn, once, in the order of x."""
    batch = next(batches(episodes, size=4 * episodes.rows, gamma=0.5, **options))
    _, places = np.unique(batch["obs"][:, 0], return_index=True)
    return {name: column[places] for name, column in batch.items()}


def targets(episodes, value, **options):
    batch = by_x(episodes, **options)
    return (batch["reward"] + batch["discount"] * value).tolist()


def xs(stream):
    return [x for batch in stream for x in batch["obs"][:, 0].tolist()]


def with_features(episodes, **columns):
    features = tuple(feature for feature, _ in columns.values())
    return episodes.replace(
        spec=episodes.spec.model_copy(update={"features": features}),
        features={name: np.asarray(values) for name, (_, values) in columns.items()},
    )


def test_time_limit():
    def log(end, final):
        return make_episodes([3], reward=[1, 1, 1], ends=[end], final=final)

    assert targets(log(End.TRUNCATED, {0: 3}), 10) == [6, 6, 6]
    assert targets(log(End.TERMINATED, {0: 3}), 10) == [6, 6, 1]
    assert targets(log(End.TRUNCATED, None), 10) == [6, 6]
    batch = by_x(log(End.TRUNCATED, {0: 3}))
    assert batch["next_obs"].tolist() == [[1], [2], [3]]
    assert batch["truncated"].tolist() == [False, False, True]
    assert not batch["terminated"].any()


@pytest.mark.parametrize(
    ("end", "final", "expected", "steps"),
    [
        (End.TERMINATED, None, [13, 6, 8, 8], [3, 3, 2, 1]),
        (End.TRUNCATED, {0: 9}, [13, 16, 28, 48], [3, 3, 2, 1]),
        (End.OPEN, None, [13, 24, 44], [3, 2, 1]),
    ],
)
def test_n_step(end, final, expected, steps):
    log = make_episodes([4, 1], reward=[1, 2, 4, 8, 100], ends=[end, End.TERMINATED], final=final)
    assert targets(log, 80, n_step=3) == [*expected, 100]
    assert by_x(log, n_step=3)["n_step"].tolist() == [*steps, 1]


def test_next_state():
    log = make_episodes([2, 2], x=[1, 2, 50, 51], ends=[End.OPEN, End.TERMINATED])
    batch = by_x(log)
    assert batch["obs"].tolist() == [[1], [50], [51]]
    assert batch["next_obs"].tolist() == [[2], [51], [0]]
    assert batch["terminated"].tolist() == [False, False, True]


def test_one_row_episodes():
    assert targets(make_episodes([1, 1, 1], reward=[1, 0, 5]), 10) == [1, 0, 5]
    log = make_episodes([1] * 4, reward=[1, 0, 5, 7], ends=[0, 0, 0, End.OPEN])
    assert targets(log, 10) == [1, 0, 5]
    assert by_x(log, rows="all")["has_target"].tolist() == [True, True, True, False]


@given(
    st.lists(st.integers(1, 6), min_size=1, max_size=20),
    st.integers(1, 70),
    st.integers(1, 3),
    st.sampled_from(["nothing", "raw", "transformed"]),
    st.booleans(),
)
def test_epochs_give_each_row_that_often_in_full_batches(lengths, size, epochs, hold, drop_last):
    source, total = Blocks(make_episodes(lengths), 4), sum(lengths)
    stream = list(
        batches(source, size, epochs=epochs, block_rows=8, hold=hold, drop_last=drop_last)
    )
    assert {len(column) for batch in stream for column in batch.values()} <= {size}
    seen = xs(stream)
    if drop_last:
        assert len(stream) == total * epochs // size
        assert max(Counter(seen).values(), default=0) <= epochs
    else:
        assert len(stream) == -(-total * epochs // size)
        assert Counter(seen[: total * epochs]) == dict.fromkeys(range(total), epochs)


@given(st.lists(st.integers(2, 9), min_size=3, max_size=20), st.integers(1, 5), st.booleans())
def test_shards_are_disjoint_and_equally_long(lengths, parts, filtered):
    log = make_episodes(lengths, ends=[End.TRUNCATED] * len(lengths), final={0: -1})
    options = {"epochs": 1, "block_rows": 10, "rows": "all" if filtered else "transitions"}
    if filtered:
        options["transforms"] = [lambda episodes: episodes.features["x"] != 1]
    shards = [xs(batches(Blocks(log, parts), 4, shard=(i, 3), seed=i, **options)) for i in range(3)]
    assert len({len(shard) for shard in shards}) == 1
    wanted = np.flatnonzero(np.arange(log.rows) != 1 if filtered else log.has_target)
    assert sorted(x for shard in shards for x in set(shard)) == wanted.tolist()


def test_the_seed_fixes_the_order_and_prefetching_does_not_change_it():
    source = Blocks(make_episodes([3] * 40), 8)

    def order(**options):
        return xs(batches(source, 16, epochs=2, block_rows=40, **options))

    assert order(seed=1, prefetch=0) == order(seed=1, prefetch=3) != order(seed=2)


def test_features_are_joined_in_order_with_categories_one_hot():
    log = with_features(
        make_episodes([3]),
        x=(Feature(name="x", kind="number"), [0.0, 1, 2]),
        plan=(Feature(name="plan", kind="category", categories=("free", "paid")), [1, -1, 0]),
        v=(Feature(name="v", kind="vector", shape=(2,)), [[5, 6], [7, np.nan], [8, 9]]),
    )
    with pytest.warns(BacktrailWarning, match="Missing values of v are 0"):
        batch = by_x(log)
    assert batch["obs"].dtype == np.float32
    assert batch["obs"].tolist() == [[0, 0, 1, 5, 6], [1, 0, 0, 7, 0], [2, 1, 0, 8, 9]]
    assert batch["next_obs"][2].tolist() == [0] * 5
    assert np.isnan(by_x(log, missing=np.nan)["obs"][1, 4])
    named = next(batches(log, 7, observations="named"))["obs"]
    assert {k: v.shape for k, v in named.items()} == {"x": (7, 1), "plan": (7, 2), "v": (7, 2)}


def test_a_lone_image_keeps_its_shape_and_a_continuous_action_its_units():
    pixels = np.full((1, 2, 3, 1), 51, np.uint8)
    camera = Feature(name="camera", kind="image", shape=(2, 3, 1))
    log = with_features(make_episodes([1], action=[450.0]), camera=(camera, pixels))
    batch = next(batches(log, 2))
    np.testing.assert_array_equal(batch["obs"], np.full((2, 2, 3, 1), 51, np.float32), strict=True)
    assert batch["action"].tolist() == [[450], [450]]
    assert next(batches(log, 2, observations="scaled"))["obs"] == pytest.approx(0.2)


def test_scaled_observations_use_one_coding_for_all_shards():
    log = make_episodes([1, 1], x=[1000, 1010])
    seen = [xs(batches(log, 1, epochs=1, shard=(i, 2), observations="scaled")) for i in range(2)]
    assert seen == [[-1], [1]]


def test_masks_propensities_and_extras_come_along():
    log = make_episodes(
        [2],
        allowed=np.array([[True, False], [False, True]]),
        propensity=np.array([0.25, 0.5]),
        extras={"region": np.array(["n", "s"]), "weight": np.array([70, 80])},
    )
    batch = by_x(log)
    assert batch["allowed"].tolist() == [[True, False], [False, True]]
    assert batch["next_allowed"].tolist() == [[False, True], [True, True]]
    assert batch["propensity"].tolist() == [0.25, 0.5]
    assert (batch["region"].tolist(), batch["logged_weight"].tolist()) == (["n", "s"], [70, 80])


def test_views_stop_at_the_edges_of_episodes():
    log = make_episodes([2, 2], x=[1, 2, 3, 4], reward=[5, 6, 7, 8], final={0: 9})
    views = {"frames": View("obs", (-1, 0)), "paid": View("reward", -1), "then": View("x", 1)}
    batch = by_x(log, views=views)
    assert batch["frames"][..., 0].tolist() == [[0, 1], [1, 2], [0, 3], [3, 4]]
    assert batch["paid"].tolist() == [0, 5, 0, 7]
    assert batch["then"].tolist() == [2, 9, 4, 0]
    with pytest.raises(OptionError, match="Did you mean 'reward'"):
        by_x(log, views={"paid": View("rewards", -1)})


def test_transforms_shape_rewards_add_columns_and_filter():
    class Doubled:
        def __call__(self, episodes):
            return {"reward": 2 * episodes.reward}

    log = make_episodes([3, 2], reward=[1, 2, 3, 0, 0])
    steps = [
        Doubled,
        lambda episodes: {"to_go": returns_to_go(episodes, 0.5)},
        lambda episodes: episodes.returns() > 0,
        lambda episodes: episodes.step != 1,
    ]
    batch = by_x(log, transforms=steps)
    assert batch["reward"].tolist() == [2, 6]
    assert batch["to_go"].tolist() == [5.5, 6]
    assert batch["next_obs"].tolist() == [[1], [0]]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (None, "returned None"),
        ({"bonus": [1]}, "each of the 3 rows"),
        ({"reward": [1, np.nan, 1]}, "must be finite"),
        ({"x": [1, 2, 3]}, "another name"),
        ([0, 1, 1], "boolean mask"),
    ],
)
def test_a_transforms_bad_result_is_explained(result, message):
    with pytest.raises(OptionError, match=message):
        next(batches(make_episodes([3]), transforms=[lambda episodes: result]))


def test_errors_on_the_prefetch_thread_reach_the_caller():
    def broken(episodes):
        raise ZeroDivisionError(threading.current_thread().name)

    before = set(threading.enumerate())
    with pytest.raises(ZeroDivisionError, match="prefetch") as raised:
        next(batches(Blocks(make_episodes([3] * 4), 2), transforms=[broken]))
    assert raised.value.__notes__ == ["Raised by the transform 'broken'."]
    assert set(threading.enumerate()) <= before


def test_dropping_a_stream_ends_its_thread():
    before = set(threading.enumerate())
    stream = batches(Blocks(make_episodes([3] * 4), 2), 2)
    next(stream)
    assert set(threading.enumerate()) > before
    del stream
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize(
    ("hold", "reads", "transformed"),
    [("nothing", 12, 120), ("raw", 4, 120), ("transformed", 4, 40)],
)
def test_what_is_held_is_not_made_again(hold, reads, transformed):
    source, sizes = Blocks(make_episodes([2] * 20), 4), []

    def note(episodes):
        sizes.append(episodes.rows)
        return {}

    list(batches(source, 8, epochs=3, block_rows=20, prefetch=0, hold=hold, transforms=[note]))
    assert (source.reads, sum(sizes), max(sizes)) == (reads, transformed, 20)


def stamp(episodes, policy):
    return {"version": np.full(episodes.rows, policy)}


def versions_seen(**options):
    seen = []
    log = make_episodes([1] * 100)
    stream = batches(log, 5, transforms=[stamp], policy=lambda: len(seen), **options)
    for _ in range(7):
        seen.append(set(next(stream)["version"].tolist()))
    return seen


def test_a_transform_gets_the_current_policy_at_the_set_interval():
    assert versions_seen(refresh_every=3) == [{0}] * 3 + [{3}] * 3 + [{6}]


def test_holding_transformed_data_freezes_the_policy_with_a_warning():
    with pytest.warns(BacktrailWarning, match="frozen"):
        assert versions_seen(refresh_every=3, hold="transformed") == [{0}] * 7


def test_a_transform_that_asks_for_the_policy_needs_one():
    with pytest.raises(OptionError, match="Pass policy="):
        next(batches(make_episodes([1]), transforms=[stamp]))
    bound = functools.partial(stamp, policy=7)
    assert next(batches(make_episodes([1]), 1, transforms=[bound]))["version"] == [7]


def test_several_policies_get_their_own_agents_features_and_actions():
    nan = np.nan
    log = make_episodes(
        [2, 3, 1],
        x=[[1, nan], [2, nan], [10, 11], [20, 21], [30, 31], [3, nan]],
        action=[0, 1, 2, 3, 3, 0],
        agent=np.array(["p", "q", "r"]),
    )
    stream = batches(Blocks(log, 2), 3, epochs=1, policy_of={"q": "big"})
    [batch] = stream
    assert (set(batch), batch.steps) == ({"big", "default"}, 6)
    assert sorted(batch["default"]["obs"].tolist()) == [[1], [2], [3]]
    assert sorted(batch["big"]["next_obs"].tolist()) == [[0, 0], [20, 21], [30, 31]]
    assert stream.specs["big"].actions.labels == (2, 3)
    assert sorted(batch["big"]["action"].tolist()) == [0, 1, 1]
    with pytest.raises(OptionError, match="no agent 'z'"):
        batches(log, policy_of={"z": "big"})


def test_no_usable_rows_is_an_error_and_not_a_hang():
    with pytest.raises(LogError, match="rows='all'"):
        next(batches(make_episodes([1], ends=[End.OPEN])))
    with pytest.raises(LogError, match="No rows"):
        next(batches(Blocks(make_episodes([2, 2]), 2), transforms=[lambda e: e.returns() > 0]))


@pytest.mark.parametrize("bad", [{"size": 0}, {"gamma": 2}, {"n_step": 0}, {"hold": "all"}])
def test_bad_options_are_refused_at_the_call(bad):
    with pytest.raises(OptionError, match=next(iter(bad))):
        batches(make_episodes([1]), **bad)


def test_batches_need_no_jax():
    code = "import sys, backtrail; backtrail.batches; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_sequences_are_padded_and_come_with_their_lengths():
    episodes = make_episodes([5, 2], x=np.arange(1, 8), reward=np.ones(7))
    [batch] = batches(episodes, size=3, sequence_length=3, epochs=1)
    order = np.argsort(batch["obs"][:, 0, 0])
    assert batch["obs"][order, :, 0].tolist() == [[1, 2, 3], [4, 5, 0], [6, 7, 0]]
    assert batch["lengths"][order].tolist() == [3, 2, 2]
    assert batch["first_step"][order].tolist() == [0, 3, 0]
    assert batch["terminated"][order].tolist() == [[0, 0, 0], [0, 1, 0], [0, 1, 0]]
    assert (batch["mask"] == batch["reward"]).all()
    drawn = next(batches(episodes, size=4, sequence_length=3, sampler="uniform"))
    assert (drawn["reward"] * drawn["weight"]).sum(axis=1).tolist() == drawn["lengths"].tolist()


def test_an_unknown_reward_is_in_no_target_and_weights_come_along():
    observed, weight = np.array([True, True, False, True]), np.array([1.0, 1, 1, 5])
    episodes = make_episodes([4], reward=[1, 2, 0, 8], observed=observed, weight=weight)
    assert targets(episodes, 100, n_step=3) == [1 + 1 + 25, 2 + 50, 8]
    assert by_x(episodes)["weight"].tolist() == [0.5, 0.5, 2.5]
