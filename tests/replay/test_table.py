import jax
import numpy as np
import pytest

from backtrail.coding import coding_of
from backtrail.episodes import End, View
from backtrail.replay.batch import gather_batch
from backtrail.replay.table import BatchLayout, build_table, cut_sequences
from tests.builders import make_episodes

NOW = (("numbers", View("numbers")),)


def whole_batch(episodes, layout, **options):
    """Every item once, in the log's own units."""
    coding = coding_of([episodes], episodes.spec, 0.5)
    coding = coding.replace(centre=(0,), scale=(1,), reward_scale=1, value_offset=0)
    table = build_table(episodes, coding, layout, 0.5, **options)
    items = np.arange(table.valid)
    return jax.jit(gather_batch, static_argnums=1)(table, layout, items, np.ones(len(items)))


def identity(inputs, key=None):
    return inputs["numbers"], {}


def test_next_state_never_comes_from_another_episode():
    episodes = make_episodes([2, 2], x=[1, 2, 10, 11], ends=[End.OPEN, End.TERMINATED])
    batch = whole_batch(episodes, BatchLayout(NOW))
    assert batch.has_target.tolist() == [True, False, True, True]
    assert batch.encode_next(identity).ravel().tolist() == [2, 0, 11, 0]
    assert batch.discount.tolist() == [0.5, 0, 0.5, 0]


def test_frames_and_previous_actions_move_on_to_the_final_observation():
    episodes = make_episodes([2], x=[1, 2], action=[1, 0], ends=[End.TRUNCATED], final={0: 3})
    batch = whole_batch(
        episodes, BatchLayout((("numbers", View("numbers", (-1, 0))), ("last", View("action", -1))))
    )
    assert batch.inputs["numbers"][..., 0].tolist() == [[0, 1], [1, 2]]
    assert batch.next_inputs["numbers"][..., 0].tolist() == [[1, 2], [2, 3]]
    assert (batch.inputs["last"].tolist(), batch.next_inputs["last"].tolist()) == ([0, 2], [2, 1])


def test_mask_bootstrap_takes_the_mask_of_the_next_row():
    allowed = np.array([[True, False], [False, True]])
    batch = whole_batch(make_episodes([2], action=[0, 1], allowed=allowed), BatchLayout(NOW))
    assert batch.next_allowed[0].tolist() == [False, True]


def test_memory_cue_padding_does_not_count_in_the_loss():
    batch = whole_batch(make_episodes([1, 3], x=[4, 1, 1, 2]), BatchLayout(NOW, sequence=3))
    assert batch.mean(batch.encode(identity)[:, 0]) == 2


def test_a_long_episode_is_cut_with_burn_in_and_each_row_trains_once():
    episodes = make_episodes([9, 2], x=range(1, 12), ends=[End.TRUNCATED] * 2, final={0: 15, 1: 16})
    assert cut_sequences(episodes, 4, 1).tolist() == [[0, 0, 4], [3, 4, 7], [6, 7, 9], [9, 9, 11]]
    batch = whole_batch(episodes, BatchLayout(NOW, sequence=4, burn_in=1), n_step=2)
    assert batch.encode(identity)[batch.real, 0].tolist() == list(range(1, 12))
    assert batch.encode_next(identity)[batch.real, 0].tolist() == [
        3,
        4,
        5,
        5,
        7,
        8,
        8,
        15,
        15,
        16,
        16,
    ]


def test_capacity_keeps_the_newest_rows():
    episodes = make_episodes([2, 2], x=[1, 2, 3, 4], time=np.array([0, 9, 1, 5]))
    assert whole_batch(episodes, BatchLayout(NOW), capacity=2).encode(
        identity
    ).ravel().tolist() == [
        2,
        4,
    ]


def test_a_bootstrap_is_held_to_what_the_rewards_can_add_up_to():
    batch = whole_batch(make_episodes([2], reward=[1, 1]), BatchLayout(NOW))
    assert batch.target(lambda: np.array([1000.0, 1000])).tolist() == pytest.approx(
        [1 + 0.5 * 2, 1]
    )
