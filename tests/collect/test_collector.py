import numpy as np
import pytest
from gymnasium import spaces

from backtrail.collect import Collector, Router
from backtrail.episodes import End, View
from backtrail.spec import LogError, OptionError

STEP = {"action": 1, "reward": 1.0, "observation": 2.0, "terminated": False, "truncated": False}


def play(collector, rewards, end="terminated", episode=0, values=None):
    handle = collector.start(0.0, episode=episode)
    for step, reward in enumerate(rewards):
        last = {end: step == len(rewards) - 1} if end else {}
        extras = {"value": values[step]} if values else {}
        collector.step(
            handle, **STEP | {"reward": reward, "observation": step + 1.0} | last | extras
        )
    return handle


@pytest.mark.parametrize("lacking", STEP)
def test_a_step_that_lacks_a_part_is_refused_and_leaves_no_trace(lacking):
    collector = Collector()
    handle = collector.start(1.0, episode=0)
    with pytest.raises(LogError, match=f"lacks '{lacking}'"):
        collector.step(handle, **{name: v for name, v in STEP.items() if name != lacking})
    collector.step(handle, **STEP)
    batch = collector.batch()
    assert batch.lengths.tolist() == [1]
    assert batch["reward"].sum() == 1


def test_a_column_keeps_the_dtype_and_shape_that_it_came_with():
    collector = Collector(chunk_length=3)
    handle = collector.start(0.0, episode=0)
    collector.step(handle, **STEP)
    collector.step(handle, **STEP, logits=np.ones(2, np.float16), note="a")
    with pytest.raises(LogError, match=r"'logits' has shape \(2,\)"):
        collector.step(handle, **STEP, logits=np.ones(3))
    with pytest.raises(LogError, match="'action' holds int64"):
        collector.step(handle, **STEP | {"action": 0.5})
    collector.step(handle, **STEP, note="longer")
    batch = collector.batch()
    assert batch["logits"].dtype == np.float16
    assert batch["logits"].tolist() == [[[0, 0], [1, 1], [0, 0]]]
    assert batch["note"][0, 1:].tolist() == ["a", "longer"]


def test_a_view_of_an_unwritten_column_takes_its_shape_from_the_spec():
    views = {"earlier": View("action", (-2, -1))}
    collector = Collector(views, spec={"action": spaces.Box(-1, 1, (3,))})
    collector.start(np.ones((4, 2)), episode=range(4))
    earlier = collector.inputs()["earlier"]
    assert (earlier.shape, earlier.dtype, earlier.any()) == ((4, 2, 3), np.float32, False)

    collector = Collector(views)
    collector.start(1.0, episode=0)
    with pytest.raises(OptionError, match="'action', which has not been written"):
        collector.inputs()


def test_a_reward_between_turns_goes_to_the_last_action():
    router = Router({"x": Collector(), "o": Collector()}, {"ann": "x", "bo": "o"})
    ann = router.start(1.0, episode="game", agent="ann")
    router.act(ann, 4)
    bo = router.start(2.0, episode="game", agent="bo")
    assert list(router.inputs()) == ["o"]
    router.act(bo, 5)
    router.reward([ann, bo], [-1.0, 1.0])
    router.reward(router.handle(episode="game", agent="ann"), -2.0)
    router.observe([ann, bo], [3.0, 4.0], terminated=True, truncated=False)
    found = router.trajectories("game")
    assert found["x"][0]["reward"].tolist() == [-3]
    assert found["x"][0].others["bo"]["reward"].tolist() == [1]


def test_a_reward_for_a_step_that_has_left_is_refused():
    collector = Collector()
    handle = play(collector, [1.0], end=None)
    collector.batch()
    with pytest.raises(LogError, match="already been handed out"):
        collector.reward(handle, 1.0)


def test_the_handle_of_an_ended_agent_does_not_reach_the_next_one_in_its_place():
    collector = Collector(slots=1)
    ended = play(collector, [1.0])
    collector.batch()
    running = collector.start(0.0, episode=1)
    with pytest.raises(LogError, match="may have ended"):
        collector.step(ended, **STEP)
    with pytest.raises(LogError, match="twice"):
        collector.act([running, running], [0, 0])
    with pytest.raises(LogError, match="already started"):
        collector.start(0.0, episode=1)


@pytest.mark.parametrize("chunk_length", [1, 2, 8])
def test_returns_and_advantages_reach_the_batch_for_any_chunk_length(chunk_length):
    collector = Collector({"next_return": View("returns", 1)}, chunk_length=chunk_length)
    play(collector, [1.0, 2.0, 3.0], values=[4.0, 2.0, 2.0])
    play(collector, [10.0], end="truncated", episode=1, values=[1.0])
    ended, cut = collector.trajectories()
    assert collector.trajectories() == []
    with pytest.raises(OptionError, match="last_value"):
        cut.add_returns(0.5)
    for trajectory in (ended, cut):
        trajectory.add_returns(0.5, last_value=8.0)
        trajectory.add_advantages(0.5, 0.5, last_value=8.0)
    batch = collector.batch()
    assert batch["returns"][batch.mask].tolist() == [2.75, 3.5, 3, 14]
    assert batch["next_return"][batch.mask].tolist() == [3.5, 3, 0, 0]
    # The temporal differences are -2, 1, 1 and 13.
    assert batch["advantages"][batch.mask].tolist() == [-1.6875, 1.25, 1, 13]
    assert batch["value_targets"][batch.mask].tolist() == [2.3125, 3.25, 3, 14]
    with pytest.raises(OptionError, match="has left the collector"):
        ended["returns"]


@pytest.mark.parametrize("time_major", [False, True])
def test_a_trajectory_is_the_buffer_itself(time_major):
    collector = Collector({"next_obs": View("obs", 1)}, time_major=time_major)
    play(collector, [1.0, 2.0])
    (trajectory,) = collector.trajectories()
    assert np.shares_memory(trajectory["obs"], trajectory["next_obs"])
    trajectory["reward"][:] *= 10
    batch = collector.batch()
    assert batch["reward"][batch.mask].tolist() == [10, 20]


def test_finished_takes_whole_episodes_and_leaves_running_ones():
    collector = Collector(chunk_length=2)
    play(collector, [1.0, 2.0, 3.0])
    play(collector, [7.0, 7.0, 7.0], end=None, episode=1)
    collector.leave(play(collector, [4.0], end=None, episode=2))
    finished = collector.finished()
    assert finished.offsets.tolist() == [0, 3, 4]
    assert finished["reward"].tolist() == [1, 2, 3, 4]
    assert finished.final["obs"].tolist() == [3, 1]
    assert finished.ends.tolist() == [End.TERMINATED, End.OPEN]
    assert collector.batch()["reward"].sum() == 21


@pytest.mark.parametrize("keep", [False, True])
def test_the_buffers_stop_growing(keep):
    collector = Collector({"frames": View("obs", (-2, -1, 0))}, chunk_length=4, slots=1, keep=keep)
    handles, sizes = collector.start(np.zeros(8), episode=range(8)), []
    for step in range(1, 101):
        collector.step(handles, **STEP | {"action": np.ones(8), "observation": np.full(8, step)})
        if keep and step % 10 == 0:
            collector.batch()
        sizes.append(collector.nbytes)
    assert sizes[20] == sizes[-1]
    assert collector.inputs()["frames"].tolist() == [[98, 99, 100]] * 8
