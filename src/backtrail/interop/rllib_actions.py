"""Actions as RLlib takes them: each continuous entry on -1..1, and each discrete one as 0..n-1.

The files that backtrail writes keep the scale in their metadata, from where it restores the actions.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from backtrail.episodes import Column
from backtrail.interop.decoding.trees import from_column, to_column
from backtrail.interop.writing import action_parts, whole_numbers
from backtrail.spec import Actions, Frozen, LogError, check_version

METADATA_KEY = b"backtrail.actions"
_VERSION = 1


class EntryScale(Frozen):
    """How one number of an action was recoded. Labels that are no whole numbers are not kept."""

    ids: tuple[int, ...] | None = None
    """The whole number that each position stands for."""
    centre: float = 0.0
    radius: float = 1.0


class ActionScale(Frozen):
    version: int = _VERSION
    entries: tuple[EntryScale, ...]

    @property
    def log_volume(self) -> float:
        """What the logarithm of an action's density gains on RLlib's scale."""
        return float(np.log([entry.radius for entry in self.entries]).sum())


def normalised(actions: Actions, values: Column) -> tuple[Column, ActionScale]:
    columns, entries = [], []
    for _, space, part in action_parts(actions, values, "actions"):
        if space.kind == "continuous":
            numbers = part.reshape(len(part), -1).astype(float)
            for column, low, high in zip(numbers.T, space.low, space.high, strict=True):
                entry = EntryScale(centre=(low + high) / 2, radius=(high - low) / 2 or 1.0)
                columns.append(np.clip((column - entry.centre) / entry.radius, -1, 1))
                entries.append(entry)
        elif (ids := whole_numbers(space)) is not None:
            for of_labels in ids.reshape(len(ids), -1).T:
                distinct, positions = np.unique(of_labels, return_inverse=True)
                columns.append(positions[part].astype(np.int32))
                entries.append(EntryScale(ids=distinct.tolist()))
        else:
            columns.append(part.astype(np.int32))
            entries.append(EntryScale())
    is_one_choice = actions.kind == "discrete" and len(columns) == 1
    matrix = columns[0] if is_one_choice else np.column_stack(columns)
    return matrix, ActionScale(entries=tuple(entries))


def restored(table: pa.Table, stored_scale: bytes) -> pa.Table:
    """Rows that backtrail wrote, with their actions and densities in the log's units again."""
    scale = ActionScale.model_validate_json(stored_scale)
    check_version(scale.version, _VERSION, "The scale of these actions", LogError)
    stored = from_column(table["actions"].combine_chunks())
    columns = [
        entry.centre + entry.radius * column
        if entry.ids is None
        else np.array(entry.ids)[column.astype(int)]
        for entry, column in zip(scale.entries, stored.reshape(len(stored), -1).T, strict=True)
    ]
    dtype = np.float32 if stored.dtype.kind == "f" else stored.dtype
    actions = np.column_stack(columns).reshape(stored.shape).astype(dtype)
    changed = {"actions": to_column(actions, "actions", {})}
    if "action_logp" in table.column_names:
        changed["action_logp"] = pc.subtract(table["action_logp"], scale.log_volume)
    return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | changed)
