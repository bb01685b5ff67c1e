import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from backtrail.logs import read
from backtrail.spec import LogError
from tests.interop.samples import (
    ends,
    episode_state,
    pack,
    sample_batch,
    write_columns,
    write_episodes,
    write_lines,
)

FIRST = ([1, 1, 2], [1, 2, 3], [False, True, False])
SECOND = ([2, 2], [4, 5], [False, True])


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("threads", [1, 4])
def test_rllib_batches(tmp_path, packed, threads):
    lines = sample_batch(*FIRST, packed), sample_batch(*SECOND, packed)
    before = pa.cpu_count()
    pa.set_cpu_count(threads)
    try:
        episodes = read(write_lines(tmp_path / "log.json", *lines)).load()
    finally:
        pa.set_cpu_count(before)
    assert (episodes.rows, episodes.returns().tolist()) == (5, [3, 12])
    assert ends(episodes) == ["terminated"] * 2


def test_bookkeeping_is_no_feature_and_can_be_carried(tmp_path):
    batch = sample_batch(*SECOND, advantages=[7.0, 8.0], own=[1, 2], action_logp=[-1.0, -2.0])
    for path in (write_lines(tmp_path / "a.json", batch), write_columns(tmp_path / "a.pq", batch)):
        episodes = read(path, extras="advantages").load()
        assert list(episodes.features) == ["obs"]
        assert episodes.extras["advantages"].tolist() == [7, 8]
        assert episodes.propensity == pytest.approx([math.exp(-1), math.exp(-2)])


def test_ids_of_eighteen_digits_stay_apart_and_in_file_order(tmp_path):
    batch = sample_batch([10**17 + 1, 10**17], [1, 2], [False, False])
    assert read(write_lines(tmp_path / "a.json", batch)).load().returns().tolist() == [1, 2]


def test_agents_that_share_a_policy_are_told_apart(tmp_path):
    batch = sample_batch([1] * 4, [1, 10, 2, 11], [False] * 4, agent_index=[0, 1, 0, 1])
    del batch["type"]
    line = {"policy_batches": {"default_policy": batch}, "count": 2, "type": "MultiAgentBatch"}
    episodes = read(write_lines(tmp_path / "a.json", line)).load()
    assert (episodes.agent.tolist(), episodes.returns().tolist()) == (["0", "1"], [3, 21])


def test_a_line_with_uneven_columns_is_named(tmp_path):
    short, long = sample_batch(*FIRST) | {"rewards": [1, 2]}, sample_batch(*SECOND)
    path = write_lines(tmp_path / "a.json", long, short, long | {"rewards": [3, 4, 5]})
    with pytest.raises(LogError, match=r"a.json, line 2: .*obs 3.*rewards 2"):
        read(path)


def test_integer_vectors_are_discrete_and_float_vectors_get_a_hint(tmp_path):
    slates = read(write_lines(tmp_path / "a.json", sample_batch(*SECOND, actions=[[0, 3], [2, 1]])))
    assert slates.spec.actions.labels == ((0, 3), (2, 1))
    path = write_lines(tmp_path / "b.json", sample_batch(*SECOND, actions=[[-1.0], [3.0]]))
    assert any("--normalized-actions" in warning for warning in read(path).warnings)
    assert read(path, normalized_actions=(0, 10)).load().action.tolist() == [[0], [10]]


def test_columns_under_other_names_are_unpacked(tmp_path):
    cells = [pack(np.full((2, 2), value, np.float32)) for value in (1, 2)]
    columns = {"id": [1, 1], "o": cells, "a": [0, 1], "r": [1.0, 2.0], "vf_preds": [0.5, 0.7]}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    write_lines(tmp_path / "a.json", *pa.table(columns).to_pylist())
    for name in ("a.parquet", "a.json"):
        episodes = read(tmp_path / name, episode="id", action="a", reward="r").load()
        np.testing.assert_equal(episodes.features, {"o": [np.ones((2, 2)), np.full((2, 2), 2)]})


def test_a_bad_cell_is_named_by_row(tmp_path):
    batch = sample_batch(*FIRST)
    batch["obs"] = [pack(np.ones(1)), pack(np.ones(1)), pack(np.ones(1))[:40]]
    with pytest.raises(LogError, match=r"a.parquet: column 'obs', row 3: .*damaged"):
        read(write_columns(tmp_path / "a.parquet", batch))


def test_a_write_that_repeats_the_last_counts_once_but_equal_steps_count(tmp_path):
    steps = [("a", 1, False), ("a", 1, False), ("a", 2, True), ("b", 5, True)]
    for write, count in ((1, 3), (2, 4)):
        for row, (key, reward, done) in enumerate(steps[:count]):
            path = tmp_path / f"env/run-000000-0000{write}/x_{row:06d}-0.parquet"
            write_columns(path, sample_batch([key], [reward], [done]), packed=True)
    logs = read(tmp_path)
    assert logs.load().returns().tolist() == [4, 5]
    assert any("once" in warning for warning in logs.warnings)


def test_a_gap_is_reported_and_keeps_the_logged_next_observation(tmp_path):
    logs = read(write_columns(tmp_path / "a.pq", sample_batch(["a"] * 3, [1, 2, 7], [False] * 3)))
    assert logs.load().view("obs", 1).tolist() == [[2], [3], [8]]
    assert any("gap" in warning for warning in logs.warnings)


@pytest.mark.parametrize("finalized", [False, True])
def test_chunks_join_without_their_lookback_or_repeats(tmp_path, finalized):
    obs, actions = np.arange(5, dtype="f4")[:, None], np.array([0, 1, 1, 0], "i4")
    form = np.array if finalized else list
    first = episode_state("e", form(obs[:3]), form(actions[:2]), finalized=finalized)
    second = episode_state(
        "e", form(obs[1:]), form(actions[1:]), start=2, lookback=1, finalized=finalized
    ) | {"is_truncated": np.True_}
    episodes = read(write_episodes(tmp_path / "a.parquet", second, first, first)).load()
    assert episodes.reward.tolist() == [1, 2, 3, 4]
    assert episodes.view("obs", 1).tolist() == [[1], [2], [3], [4]]
    assert (episodes.action.tolist(), ends(episodes)) == ([0, 1, 1, 0], ["truncated"])


def test_stored_spaces_declare_actions_and_categories(tmp_path):
    parts = [{"space": "discrete", "n": 30, "start": 0}, {"space": "discrete", "n": 2, "start": 0}]
    state = episode_state("e", [(14, 0), (20, 1)], [1]) | {
        "_observation_space": {"space": "tuple", "spaces": parts},
        "_action_space": {"space": "discrete", "n": 3, "start": 1},
    }
    spec = read(write_episodes(tmp_path / "a.parquet", state)).spec
    assert spec.actions.labels == (1, 2, 3)
    assert [(f.name, f.categories) for f in spec.features] == [
        ("obs.0", ("14", "20")),
        ("obs.1", ()),
    ]


def test_an_episode_with_too_few_observations_is_named(tmp_path):
    path = write_episodes(tmp_path / "a.parquet", episode_state("e", [1.0, 2.0], [0, 1]))
    with pytest.raises(LogError, match=r"a.parquet, row 1: it has 2 observations.*call for 3"):
        read(path)


def test_policies_with_different_shapes_are_read_one_at_a_time(tmp_path):
    wide = sample_batch(*SECOND, obs=[[1, 2], [3, 4]], new_obs=[[3, 4], [5, 6]])
    batches = {"narrow": sample_batch(*FIRST), "wide": wide}
    for batch in batches.values():
        del batch["type"]
    path = write_lines(tmp_path / "a.json", {"type": "MultiAgentBatch", "policy_batches": batches})
    with pytest.raises(LogError, match="--read-option policy=wide"):
        read(path)
    assert read(path, read_option={"policy": "wide"}).load().features["obs"].tolist() == wide["obs"]
