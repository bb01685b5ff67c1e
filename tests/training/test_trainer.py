"""The collector's batches, the replay buffer and the step API, joined."""

import numpy as np
import pytest

import backtrail as bt
from backtrail.training import Trainer
from tests.training.compiling import quick_compilation  # noqa: F401
from tests.training.logs import bandit, delayed_reward, scores

SMALL = {"hidden": [32, 32], "set": {"held_out": 0}}


def test_a_loop_of_ones_own_learns_a_delayed_reward_and_can_be_continued(tmp_path):
    logs = bt.read(delayed_reward())
    trainer = Trainer(logs, algorithm="dqn", gamma=0.5, **SMALL)
    stream = bt.batches(logs, gamma=0.5, sampler="prioritised")
    for _ in range(400):
        report = trainer.update(batch := next(stream))
        stream.report(batch, report.errors)
    trainer.policy().save(tmp_path / "p")
    policy = bt.train(logs, start=tmp_path / "p", updates=0)
    coding = policy.subpolicy_for().coding
    values = scores(policy, state=["s", "t"]) * coding.reward_scale + coding.value_offset
    assert coding.actions.labels == ("now", "wait")
    assert values == pytest.approx(np.array([[1, 4], [8, 0]]), abs=0.3)
    assert policy.training["global_step"] == 400


def test_a_trainer_says_what_it_cannot_take():
    logs = bt.read(bandit(np.arange(50.0), lambda x: "hi"))
    with pytest.raises(bt.BacktrailError, match="Name an algorithm"):
        Trainer(logs)
    with pytest.raises(bt.BacktrailError, match="without memory"):
        Trainer(logs, algorithm="bc", frames=2)
    trainer, batch = Trainer(logs, algorithm="dqn"), next(bt.batches(logs, 4))
    for wrong, message in [
        ({"obs": batch["obs"]}, "A batch is a dict with"),
        (batch | {"obs": np.zeros((4, 3))}, "3 values, not 1"),
        (batch | {"action": np.full(4, 2)}, "positions among the labels"),
    ]:
        with pytest.raises(bt.BacktrailError, match=message):
            trainer.update(wrong)


@pytest.mark.parametrize("time_major", [False, True])
def test_a_collectors_batch_becomes_logs_with_its_postprocessed_columns(time_major):
    collector = bt.Collector(chunk_length=2, time_major=time_major)
    ending, running = collector.start(np.array([[0.5], [10.5]]), episode=[0, 1])
    for step in (1, 2, 3):
        seen = np.array([[step + 0.5], [step + 10.5]])
        flags = {"terminated": [step == 3, False], "truncated": False}
        collector.step([ending, running], action=[0, 1], reward=1.0, observation=seen, **flags)
    for trajectory in collector.trajectories():
        trajectory.add_returns(gamma=0.5, last_value=4)
    batch = collector.batch()

    episodes = batch.logs().load()
    assert episodes.lengths.tolist() == [3, 3]
    assert episodes.terminated.tolist() == [0, 0, 1, 0, 0, 0]
    assert episodes.extras["returns"].tolist() == [1.75, 1.5, 1, 2.25, 2.5, 3]
    buffer = bt.ReplayBuffer(10)
    buffer.add(batch)
    for rows in (buffer.sample(50), next(bt.batches(batch, 50))):
        assert len(np.unique(rows["obs"])) == 6
        assert (rows["next_obs"] == rows["obs"] + 1).all()
        assert (rows["action"] == (rows["obs"][:, 0] > 10)).all()
        assert "returns" in rows
    assert bt.train(batch, algorithm="bc", updates=0).training["rows"] == 6
