"""RLlib's recorded episodes: Parquet with one msgpack map per episode, or per chunk of one."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from backtrail.interop.decoding import episodic, parquet_files, rllib, trees
from backtrail.interop.decoding.damage import Unreadable, parsing
from backtrail.interop.decoding.pickles import unpickle
from backtrail.interop.spaces import kind_of, map_space, space_leaves
from backtrail.spec import ReadOptions
from backtrail.spec.limits import MAX_CELL_BYTES
from backtrail.storage import LogFile
from backtrail.tables.format import Content, Format

_WHAT = "an RLlib episode"
_ROLES = episodic.ROLES | {"episode_per_file": False, "time": "t", "log_propensity": "action_logp"}


def _detect(file: LogFile) -> bool:
    if parquet_files.column_names(file) != {"item"}:
        return False
    with parquet_files.opened(file) as parquet:
        return parquet.schema_arrow.types[0] in (pa.binary(), pa.large_binary())


def _read(file: LogFile, options: ReadOptions) -> Content:
    named = episodic.named_columns(options)

    def episodes() -> Iterator[episodic.StoredEpisode]:
        spaces: dict[str, Any] = {}
        with parquet_files.opened(file) as parquet:
            cells = (
                cell
                for batch in parquet_files.row_batches(parquet, file, ["item"])
                for cell in batch[0]
            )
            for row, cell in enumerate(cells, 1):
                with parsing(f"{file.name}, row {row}", _WHAT):
                    state = _unpack(cell.as_py())
                    spaces = spaces or _declare(state, content, options)
                    episode = _episode(state, spaces, named)
                if "agent_id" in episode.steps:
                    content.roles = {**content.roles, "agent": "agent_id"}
                    content.once_per = ("episode", "agent_id", "t")
                yield episode

    def tables() -> Iterator[pa.Table]:
        with parsing(file.name, "RLlib episodes"):
            yield from episodic.tabulate(episodes(), content.shapes)

    content = Content(batches=tables(), roles=_ROLES, once_per=("episode", "t"))
    return content


def _unpack(cell: bytes) -> dict[str, Any]:
    import msgpack

    if len(cell) > MAX_CELL_BYTES:
        raise Unreadable(f"it is larger than the limit of {MAX_CELL_BYTES:,} bytes.")
    state: dict[str, Any] = msgpack.unpackb(cell, object_hook=_numpy_value, strict_map_key=False)
    if "agent_episodes" in state:
        raise Unreadable("it holds a MultiAgentEpisode. Write each agent's episode as its own row.")
    return state


def _numpy_value(entry: dict[Any, Any]) -> Any:
    """Decode the msgpack-numpy convention: NumPy values are maps with binary keys."""
    if b"nd" not in entry:
        return entry
    if entry.get(b"kind") == b"O":
        return unpickle(entry[b"data"])
    dtype = entry[b"type"]
    if entry.get(b"kind") == b"V":
        records = np.frombuffer(entry[b"data"], [tuple(field) for field in dtype])
        records = records.reshape(entry[b"shape"])
        return {name: records[name] for name in records.dtype.names or ()}
    values = np.frombuffer(entry[b"data"], str(dtype))
    return values.reshape(entry[b"shape"]) if entry[b"nd"] else values.reshape(())[()]


def _declare(state: dict[str, Any], content: Content, options: ReadOptions) -> dict[str, Any]:
    """Build the episode's spaces, and note in `content` what follows from them."""
    from backtrail.interop.decoding import spaces

    found = {}
    for name, key in (("observations", "_observation_space"), ("actions", "_action_space")):
        stored = state.get(key) or state[name].get("space")
        found[name] = None if stored is None else spaces.build_space(stored)
    if found["observations"] is not None:
        categories = spaces.category_names(found["observations"])
        content.roles = {**content.roles, "categories": categories}
    space = found["actions"]
    if space is None:
        return found
    if all(leaf.is_discrete for leaf in space_leaves(space)):
        content.action_space = space if spaces.can_declare(space) else None
    elif kind_of(space) == "Box":
        # The stored bounds are the environment's, and the stored actions need not be on that scale.
        content.roles = {**content.roles, "action_kind": "continuous"}
        rllib.suggest_bounds(content, options, spaces.spell_bounds(space))
    return found


def _episode(
    state: dict[str, Any], spaces: dict[str, Any], named: set[str]
) -> episodic.StoredEpisode:
    rows = int(state["t"]) - int(state["t_started"])
    outputs = state.get("extra_model_outputs") or {}
    steps = {
        "action": _steps(state["actions"], spaces["actions"], rows, "actions"),
        "reward": _steps(state["rewards"], None, rows, "rewards"),
        "t": np.arange(int(state["t_started"]), int(state["t"])),
    }
    for name in sorted(outputs.keys() & (named | {"action_logp"})):
        steps[name] = _steps(outputs[name], None, rows, name)
    if "infos" in named:
        infos = _steps(state["infos"], None, rows + 1, "infos")
        if trees.leaves(infos):
            steps["infos"] = trees.map_leaves(lambda leaf: leaf[:-1], infos)
    if state.get("agent_id") is not None:
        steps["agent_id"] = np.full(rows, str(state["agent_id"]))
    return episodic.StoredEpisode(
        key=str(state.get("multi_agent_episode_id") or state["id_"]),
        observations=_steps(
            state["observations"], spaces["observations"], rows + 1, "observations"
        ),
        steps=steps,
        terminated=_flag(state["is_terminated"]),
        truncated=_flag(state["is_truncated"]),
    )


def _steps(buffer: dict[str, Any], space: Any, rows: int, name: str) -> trees.Tree:
    """A buffer's values, less those at its start that repeat the chunk before."""
    data, lookback = buffer["data"], int(buffer["lookback"])
    if buffer["finalized"]:
        tree = trees.map_leaves(lambda leaf: leaf[lookback:], _with_tuples(data))
    elif kind_of(space) in ("Dict", "Tuple"):
        tree = map_space(lambda leaf: trees.stack(list(map(leaf.pick, data[lookback:]))), space)
    else:
        tree = trees.stack(data[lookback:])
    if trees.leaves(tree) and (found := trees.count_rows(tree)) != rows:
        raise Unreadable(f"it has {found:,} {name}, but its step numbers call for {rows:,}.")
    return tree


def _with_tuples(columns: Any) -> trees.Tree:
    """Undo msgpack's turning tuples into lists."""
    if isinstance(columns, dict):
        return {key: _with_tuples(part) for key, part in columns.items()}
    return tuple(map(_with_tuples, columns)) if isinstance(columns, list) else columns


def _flag(value: Any) -> bool:
    if not isinstance(value, int | np.bool_ | np.integer):
        raise Unreadable("an end flag is neither true nor false, so the episode is damaged.")
    return bool(value)


FORMAT = Format(name="rllib-episodes", detect=_detect, read=_read)
