"""What callers give a collector, for one agent or many, as checked arrays with a row per agent."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from backtrail.collect.buffers import Template
from backtrail.collect.outputs import STATE
from backtrail.episodes import Column
from backtrail.spec import DiscreteActions, LogError, LogSpec

_OWN_COLUMNS = frozenset({"action", "reward", "terminated", "truncated"})
_LISTS = (list, range)
_FEATURE_DTYPES = {"category": np.int32, "image": np.uint8}


def as_ids(*ids: Any) -> tuple[list[Column], bool]:
    """Ids spread to one length, and whether they name a single agent."""
    counts = {len(given) for given in ids if _is_many(given)}
    if len(counts) > 1:
        raise LogError(
            f"The environment, episode and agent ids differ in number: {sorted(counts)}."
        )
    count = max(counts, default=1)
    columns = [_id_column(given, count) for given in ids]
    if columns[0].dtype != np.int64:
        raise LogError("Environments are numbered with whole numbers.")
    return columns, not counts


def _id_column(ids: Any, count: int) -> Column:
    """Whole numbers stay numbers, which are quicker to hand out than objects."""
    if isinstance(ids, np.ndarray) and ids.ndim == 1 and ids.dtype.kind == "i":
        return ids.astype(np.int64, copy=False)
    plain = ids.tolist() if isinstance(ids, np.ndarray | np.generic) else ids
    each = plain if _is_many(plain) else [plain]
    whole = all(isinstance(one, int | np.signedinteger) and abs(int(one)) < 2**63 for one in each)
    column = np.fromiter(each, np.int64 if whole else object, len(each))
    return column if len(column) == count else column.repeat(count)


def _is_many(ids: Any) -> bool:
    return isinstance(ids, _LISTS) or (isinstance(ids, np.ndarray) and ids.ndim > 0)


def as_columns(observation: Any, count: int | None) -> dict[str, Column]:
    """`count` is None for one agent's values, which have no axis of agents."""
    named = observation if isinstance(observation, Mapping) else {"obs": observation}
    if not named or not _OWN_COLUMNS.isdisjoint(named):
        raise LogError(f"An observation needs columns, named other than {sorted(_OWN_COLUMNS)}.")
    return {
        name: _rows("observation" if name == "obs" else name, values, count)
        for name, values in named.items()
    }


def as_outputs(
    action: Any,
    state: Mapping[str, Any],
    extras: Mapping[str, Any],
    count: int | None,
    observed: Collection[str],
) -> dict[str, Column]:
    for name in extras:
        if name in observed or name in _OWN_COLUMNS:
            raise LogError(f"An extra column cannot be called {name!r}: that name is taken.")
    named = {"action": action, **extras, **{STATE + name: value for name, value in state.items()}}
    return {name: _rows(name, values, count) for name, values in named.items()}


def per_agent(name: str, values: Any, count: int, dtype: Any) -> Column:
    """One number or flag per agent; a single one stands for all."""
    column = np.asarray(_present(name, values), dtype)
    if column.shape == (count,):
        return column
    if column.ndim:
        raise LogError(f"{name!r} needs one value for each of {count} agents, not {column.shape}.")
    return np.full(count, column)


def _rows(name: str, values: Any, count: int | None) -> Column:
    column = np.asarray(_present(name, values))
    if count is None:
        return column[None]
    if column.shape[:1] != (count,):
        raise LogError(f"{name!r} needs one row for each of {count} agents, not {column.shape}.")
    return column


def _present(name: str, values: Any) -> Any:
    if values is None:
        raise LogError(
            f"The step lacks {name!r}. Every step has an action, a reward, the next observation, "
            "terminated and truncated."
        )
    return values


def templates_of(spec: LogSpec | Mapping[str, Any] | None) -> dict[str, Template]:
    """The shape and dtype of each column that is known before it is written."""
    templates: dict[str, Template] = {}
    if isinstance(spec, LogSpec):
        for feature in spec.features:
            templates[feature.name] = feature.shape, _FEATURE_DTYPES.get(feature.kind, np.float32)
        discrete = isinstance(spec.actions, DiscreteActions)
        templates["action"] = ((), np.int32) if discrete else ((spec.actions.size,), np.float32)
        return templates
    for name, given in (spec or {}).items():
        templates[name] = given if isinstance(given, tuple) else (given.shape, given.dtype)
    return templates
