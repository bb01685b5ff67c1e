"""Logs as RLlib's columns: a folder of Parquet files with one row per step."""

import json
import math
from pathlib import Path

import numpy as np
import pyarrow as pa

from backtrail.episodes import Column, Episodes
from backtrail.interop.rllib_actions import METADATA_KEY, normalised
from backtrail.interop.writing import (
    Tally,
    WritableLogs,
    blocks,
    complete_steps,
    observations_at,
    step_losses,
    tally_block,
    whole_numbers,
)
from backtrail.spec import ContinuousActions, DiscreteActions, Feature, LogSpec, spell
from backtrail.tables.arrays import with_lengths

LAYOUT = r"steps-\d+\.parquet"


def write(source: WritableLogs, folder: Path, name: str) -> list[str]:
    import pyarrow.parquet as pq

    tally, before = Tally(), 0
    for index, episodes in enumerate(blocks(source)):
        tally.update(tally_block(episodes))
        if len(table := _table(episodes, before, tally)):
            pq.write_table(table, folder / f"steps-{index:06d}.parquet")
        before += len(episodes)
    return [*step_losses(tally, "RLlib", ("propensity",)), *_recodings(source.spec, tally)]


def _table(episodes: Episodes, before: int, tally: Tally) -> pa.Table:
    steps = complete_steps(episodes, tally)
    observations = _observations(episodes, tally)
    actions, scale = normalised(episodes.spec.actions, episodes.action)
    # A key may name several episodes, so the episodes are numbered.
    columns = {
        "eps_id": pa.array(episodes.episode_of_row[steps.rows] + before).cast(pa.string()),
        "obs": observations[steps.rows],
        "actions": actions[steps.rows],
        "rewards": episodes.reward[steps.rows],
        "new_obs": observations_at(observations, steps.following),
        "terminateds": steps.terminated,
        "truncateds": steps.truncated,
    }
    if episodes.propensity is not None:
        columns["action_logp"] = pa.array(
            np.log(episodes.propensity[steps.rows]) + scale.log_volume, from_pandas=True
        )
    fields, arrays = zip(*(_column(name, values) for name, values in columns.items()), strict=True)
    schema = pa.schema(fields, {METADATA_KEY: scale.model_dump_json()})
    return pa.Table.from_arrays(list(arrays), schema=schema)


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


def _observations(episodes: Episodes, tally: Tally) -> Column:
    """One array per observation, as RLlib's own models take it."""
    features, columns = episodes.spec.features, episodes.observations()
    if len(features) == 1 and features[0].kind == "image":
        return columns[features[0].name]
    count = episodes.rows + len(episodes.after_rows)
    parts = [_entries(feature, columns[feature.name]) for feature in features]
    exact = np.concatenate([np.zeros((count, 0), np.float32), *parts], axis=1)
    single = exact.astype(np.float32)
    tally["rounded"] += not np.array_equal(single, exact, equal_nan=True)
    tally["missing"] += int(np.isnan(single).any())
    return single.reshape(count, *features[0].shape) if _is_one_array(features) else single


def _is_one_array(features: tuple[Feature, ...]) -> bool:
    return len(features) == 1 and bool(features[0].shape)


def _entries(feature: Feature, values: Column) -> Column:
    if feature.kind == "category":
        return np.asarray(values[:, None] == np.arange(len(feature.categories)))
    return values.reshape(len(values), -1)


def _recodings(spec: LogSpec, tally: Tally) -> list[str]:
    notes = []
    if not _is_one_array(spec.features):
        order = [
            f"{f.name} (one-hot: {', '.join(f.categories)})" if f.kind == "category" else f.name
            for f in spec.features
        ]
        notes.append(f"Dropped the features' names: obs is one vector of {'; '.join(order)}.")
    if tally["rounded"]:
        notes.append("Observations were rounded to 32-bit floats, as RLlib's models take them.")
    if tally["missing"]:
        notes.append("Missing feature values stay NaN, which RLlib's models cannot take.")
    for space in getattr(spec.actions, "spaces", [spec.actions]):
        notes += _label_notes(space) if space.kind == "discrete" else _bound_notes(space)
    return notes


def _label_notes(space: DiscreteActions) -> list[str]:
    ids = whole_numbers(space)
    if ids is None:
        numbers = ", ".join(f"{i} = {spell(label)}" for i, label in enumerate(space.labels))
        return [f"Dropped the action labels, since RLlib numbers actions: {numbers}."]
    by_entry = [np.unique(of_labels) for of_labels in ids.reshape(len(ids), -1).T]
    if all(distinct[-1] == len(distinct) - 1 for distinct in by_entry):
        return []
    numbers = "; ".join(
        ", ".join(f"{i} = {label}" for i, label in enumerate(distinct)) for distinct in by_entry
    )
    return [
        f"RLlib numbers actions from 0, without gaps: {numbers}. If the environment has actions "
        "that were never logged, list them all with --actions."
    ]


def _bound_notes(space: ContinuousActions) -> list[str]:
    bounds = ", ".join(
        f"{low:g}..{high:g}" for low, high in zip(space.low, space.high, strict=True)
    )
    note = f"Actions were scaled from {bounds} to -1..1, which RLlib maps onto its action space."
    if not space.declared:
        note += " Those are the extremes in the log: give the environment's own as --action-bounds."
    return [note]
