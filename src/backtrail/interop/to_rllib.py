"""Logs as RLlib's columns: a folder of Parquet files with one row per step."""

import json
import math
from pathlib import Path

import numpy as np
import pyarrow as pa

from backtrail.episodes import Column, Episodes
from backtrail.interop.source import (
    Source,
    Survey,
    action_parts,
    blocks,
    complete_steps,
    dropped,
    observations_at,
    step_losses,
    survey_block,
    whole_numbers,
)
from backtrail.spec import Feature, LogError, LogSpec, spell
from backtrail.tables.arrays import with_lengths

LAYOUT = r"steps-\d+\.parquet"


def write(source: Source, folder: Path, name: str) -> list[str]:
    import pyarrow.parquet as pq

    found, before = Survey(), 0
    for index, episodes in enumerate(blocks(source)):
        found.update(survey_block(episodes))
        if len(table := _table(episodes, before, found)):
            pq.write_table(table, folder / f"steps-{index:06d}.parquet")
        before += len(episodes)
    if not found["steps"]:
        raise LogError("No step has a known next observation, which RLlib needs.")
    return [
        *dropped(found, "RLlib's layout", ("propensity",)),
        *step_losses(found, "RLlib"),
        *_recodings(source.spec, found),
    ]


def _table(episodes: Episodes, before: int, found: Survey) -> pa.Table:
    steps = complete_steps(episodes, found)
    observations = _observations(episodes, found)
    # A key may name several episodes, so the episodes are numbered.
    columns = {
        "eps_id": pa.array(episodes.episode_of_row[steps.rows] + before).cast(pa.string()),
        "obs": observations[steps.rows],
        "actions": _actions(episodes)[steps.rows],
        "rewards": episodes.reward[steps.rows],
        "new_obs": observations_at(observations, steps.following),
        "terminateds": steps.terminated,
        "truncateds": steps.truncated,
    }
    if episodes.propensity is not None:
        columns["action_logp"] = np.log(episodes.propensity[steps.rows])
    fields, arrays = zip(*(_column(name, values) for name, values in columns.items()), strict=True)
    return pa.Table.from_arrays(list(arrays), schema=pa.schema(fields))


def _column(name: str, values: Column | pa.Array) -> tuple[pa.Field, pa.Array]:
    if isinstance(values, pa.Array) or values.ndim == 1:
        array = pa.array(values)
        return pa.field(name, array.type), array
    shape = values.shape[1:]
    array = with_lengths(pa.array(values.reshape(-1)), np.full(len(values), math.prod(shape)))
    tensor = {
        "ARROW:extension:name": "ray.data.arrow_tensor_v2",
        "ARROW:extension:metadata": json.dumps(shape),
    }
    return pa.field(name, array.type, metadata=tensor if len(shape) > 1 else None), array


def _observations(episodes: Episodes, found: Survey) -> Column:
    """One array per observation, as RLlib's own models take it."""
    features, columns = episodes.spec.features, episodes.observations()
    if len(features) == 1 and features[0].kind == "image":
        return columns[features[0].name]
    count = episodes.rows + len(episodes.after_rows)
    parts = [_entries(feature, columns[feature.name]) for feature in features]
    exact = np.concatenate([np.zeros((count, 0), np.float32), *parts], axis=1)
    single = exact.astype(np.float32)
    found["rounded"] += not np.array_equal(single, exact, equal_nan=True)
    found["missing"] += int(np.isnan(single).any())
    return single.reshape(count, *features[0].shape) if _is_one_array(features) else single


def _is_one_array(features: tuple[Feature, ...]) -> bool:
    return len(features) == 1 and bool(features[0].shape)


def _entries(feature: Feature, values: Column) -> Column:
    if feature.kind == "category":
        return np.asarray(values[:, None] == np.arange(len(feature.categories)))
    return values.reshape(len(values), -1)


def _actions(episodes: Episodes) -> Column:
    parts = []
    for _, space, values in action_parts(episodes.spec.actions, episodes.action, "actions"):
        if space.kind == "continuous":
            parts.append(values.reshape(len(values), -1).astype(np.float32))
        else:
            ids = whole_numbers(space)
            parts.append((values if ids is None else ids[values]).astype(np.int32))
    return parts[0] if len(parts) == 1 else np.column_stack(parts)


def _recodings(spec: LogSpec, found: Survey) -> list[str]:
    notes = []
    if not _is_one_array(spec.features):
        order = [
            f"{f.name} (one-hot: {', '.join(f.categories)})" if f.kind == "category" else f.name
            for f in spec.features
        ]
        notes.append(f"Dropped the features' names: obs is one vector of {'; '.join(order)}.")
    if found["rounded"]:
        notes.append("Observations were rounded to 32-bit floats, as RLlib's models take them.")
    if found["missing"]:
        notes.append("Missing feature values stay NaN, which RLlib's models cannot take.")
    for space in getattr(spec.actions, "spaces", [spec.actions]):
        if space.kind == "discrete" and whole_numbers(space) is None:
            numbers = ", ".join(f"{i} = {spell(label)}" for i, label in enumerate(space.labels))
            notes.append(f"Dropped the action labels, since RLlib numbers actions: {numbers}.")
    return notes
