"""Small files in other libraries' layouts, made without those libraries."""

import base64
import json
import pickle

import h5py
import lz4.frame
import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from backtrail.episodes import End

ENDS = {End.TERMINATED: "terminated", End.TRUNCATED: "truncated", End.OPEN: "open"}


def ends(episodes):
    return [ENDS[end] for end in episodes.ends]


def pack(value):
    return base64.b64encode(lz4.frame.compress(pickle.dumps(value, 5))).decode()


def write_lines(path, *lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def sample_batch(ids, rewards, done, packed=False, **more):
    """Each observation is its reward, and the next one is one more."""
    obs = np.array(rewards, np.float32)[:, None]
    store = pack if packed else np.ndarray.tolist
    columns = {"eps_id": ids, "obs": store(obs), "new_obs": store(obs + 1), "rewards": rewards}
    actions = [reward % 2 for reward in rewards]
    return {"type": "SampleBatch", **columns, "actions": actions, "dones": done, **more}


def write_columns(path, batch, packed=False):
    columns = {name: values for name, values in batch.items() if name != "type"}
    for name in ("obs", "new_obs") if packed else ():
        columns[name] = [pack(np.array(row, np.float32)) for row in columns[name]]
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, compression="none")
    return path


def _msgpack_numpy(value):
    entry = {
        b"nd": isinstance(value, np.ndarray),
        b"type": value.dtype.str,
        b"data": value.tobytes(),
    }
    return entry | ({b"kind": b"", b"shape": value.shape} if entry[b"nd"] else {})


def episode_state(key, observations, actions, *, start=0, lookback=0, finalized=False, **more):
    """The buffers include their lookback. The reward of step t is t + 1."""
    steps = len(actions) - lookback

    def buffer(data):
        return {"data": data, "lookback": lookback, "finalized": finalized, "space": None}

    rewards = np.arange(start - lookback, start + steps) + 1.0
    return {
        "id_": key,
        "observations": buffer(observations),
        "actions": buffer(actions),
        "rewards": buffer(rewards if finalized else rewards.tolist()),
        "t_started": start,
        "t": start + steps,
        "is_terminated": np.False_,
        "is_truncated": np.False_,
    } | more


def write_episodes(path, *states):
    cells = [msgpack.packb(state, default=_msgpack_numpy) for state in states]
    pq.write_table(pa.table({"item": cells}), path, compression="none")
    return path


def write_hdf5(path, arrays):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as root:
        for name, values in arrays.items():
            root[name] = values
    return path


def box(*shape, low=-np.inf, high=np.inf, dtype="float32"):
    bounds = {"low": np.full(shape, low).tolist(), "high": np.full(shape, high).tolist()}
    return {"type": "Box", "dtype": dtype, "shape": shape, **bounds}


def discrete(count):
    return {"type": "Discrete", "dtype": "int64", "start": 0, "n": count}


def write_minari_metadata(folder, observation_space, action_space, episodes=1):
    (folder / "data").mkdir(parents=True, exist_ok=True)
    metadata = {
        "total_episodes": episodes,
        "observation_space": json.dumps(observation_space),
        "action_space": json.dumps(action_space),
    }
    (folder / "data" / "metadata.json").write_text(json.dumps(metadata))


def write_minari(
    folder, observations, space=None, actions=(0, 1, 0), action_space=None, episodes=1
):
    """One truncated episode with rewards 1, 2, 3. `observations` maps suffixes to arrays."""
    write_minari_metadata(folder, space or box(1), action_space or discrete(2), episodes)
    arrays = {f"observations{suffix}": values for suffix, values in observations.items()} | {
        "actions": actions,
        "rewards": [1.0, 2.0, 3.0],
        "terminations": [False] * 3,
        "truncations": [False, False, True],
    }
    write_hdf5(folder / "data/main_data.hdf5", {f"episode_0/{k}": v for k, v in arrays.items()})
    return folder


def write_minari_table(folder, observations, space=None):
    write_minari_metadata(folder, space or box(1), discrete(2))
    table = pa.table(
        {
            "observations": observations,
            "actions": [0, 1, 0, 0],
            "rewards": [1.0, 2.0, 3.0, 0.0],
            "terminations": [False] * 4,
            "truncations": [False, False, True, False],
        }
    )
    (folder / "data/0").mkdir()
    with pa.ipc.new_file(folder / "data/0/part-0.arrow", table.schema) as writer:
        writer.write_table(table)
    return folder


def timeline_row(key, step, action, possible=("a", "b"), **more):
    return {
        "mdp_id": key,
        "sequence_number": step,
        "state_features": {"10": step + 0.5, "2": 1.0},
        "action": action,
        "reward": 0.0 if action is None else step + 1.0,
        "possible_actions": possible,
        "action_probability": None,
    } | more
