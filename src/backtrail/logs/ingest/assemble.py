"""The last pass: typed rows that hold whole keys become `Episodes`."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from backtrail.episodes import Allowed, Column, Episodes
from backtrail.episodes.hashing import mix
from backtrail.episodes.windows import NEXT_STEP, STEP_TYPE
from backtrail.logs.ingest.actions import (
    Origins,
    action_values,
    checked_actions,
    spelled_actions,
)
from backtrail.logs.ingest.allowed import allowed_after, allowed_at
from backtrail.logs.ingest.cutting import Cut, cut_episodes, mark_rows
from backtrail.logs.ingest.facts import Facts
from backtrail.logs.ingest.ordering import in_file_order, order_rows
from backtrail.logs.ingest.plan import ROW_BITS
from backtrail.logs.ingest.propensities import propensities
from backtrail.logs.ingest.reward_table import credit
from backtrail.logs.ingest.roles import COST
from backtrail.logs.ingest.survey import time_numbers
from backtrail.logs.ingest.typed import (
    ACTION,
    EXTRA,
    FEATURE,
    NEXT,
    OUTCOME,
    UNUSED,
    content_hashes,
)
from backtrail.spec import DiscreteActions, Feature, ReadOptions, spell
from backtrail.tables.arrays import (
    feature_values,
    gather,
    hash_values,
    side_by_side,
    text_array,
    to_numpy,
    whole,
)

_RESULTS = ("reward", "observed")
_NAMING = ("key", "agent", "time", "reward")


def assemble(table: pa.Table, facts: Facts, tally: Counter[str]) -> Episodes:
    """The rows may be in any order. What was left out or changed is counted in `tally`."""
    plan = facts.plan
    table = in_file_order(table, tally)
    order = order_rows(table, plan, facts.by_time, tally)
    marks = mark_rows(table, order, plan.is_bandit, plan.keyed)
    credited = {}
    if facts.reward_table:
        decisions = order.rows[~marks.only]
        sums = credit(facts.reward_table, table, decisions, facts.window, plan, tally)
        for name, values in sums.items():
            credited[name] = np.zeros(table.num_rows)
            credited[name][decisions] = values
    cut = cut_episodes(table, order, marks, facts, tally)

    def in_order(feature: Feature) -> tuple[str, Column]:
        values = feature_values(table[FEATURE + feature.name], feature)
        return feature.name, gather(values, cut.rows)

    with side_by_side(table.num_rows) as pool:
        gathered = pool.map(in_order, facts.spec.features)
        episodes = _without_features(table, cut, credited, facts, tally)
        features = dict(gathered)
    episodes = episodes.replace(features=features, **_after(table, cut, features, facts, tally))
    return _each_once(episodes, tally) if plan.profile.repeats_episodes else episodes


def _without_features(
    table: pa.Table,
    cut: Cut,
    credited: Mapping[str, Column],
    facts: Facts,
    tally: Counter[str],
) -> Episodes:
    rows, names, spec = cut.rows, table.column_names, facts.spec

    def column(name: str, at: Column = rows) -> Any:
        return gather(to_numpy(table[name]), at) if name in names else None

    def origins(marked: Column) -> Any:
        return column("origin", rows[marked])

    every_action = action_values(table, spec.actions)
    action = gather(every_action, rows)
    action = checked_actions(action, origins, spec.actions, facts.plan, tally)
    paid = _timesteps_after(cut) if "step_type" in names else rows
    results = {x: column(x, paid) for x in names if x in _RESULTS or x.startswith(OUTCOME)}
    results |= {name: values[rows] for name, values in credited.items()}
    cost = column("cost") if facts.action_costs is None else facts.action_costs[action]
    allowed = _allowed(table, rows, action, origins, facts)
    propensity = None
    if facts.has_propensity:
        logged = column("propensity")
        propensity = propensities(logged, action, allowed, origins, facts)
    extras = {x.removeprefix(EXTRA): _extra(table, x, facts) for x in names if x.startswith(EXTRA)}
    carried = {name: values[rows] for name, values in extras.items()}
    if "step_type" in names:
        later = {name: values for name, values in extras.items() if name.startswith("policy_info")}
        # A closing row's action need not be among the labels, so it is kept as it is spelled.
        later["action"] = (
            spelled_actions(table) if spec.actions.kind == "discrete" else every_action
        )
        later[STEP_TYPE] = to_numpy(table["step_type"])
        carried[STEP_TYPE] = column("step_type")
        carried |= {NEXT_STEP + name: values[paid] for name, values in later.items()}
    return Episodes(
        spec=spec,
        action_table=facts.action_table,
        offsets=cut.offsets,
        ends=cut.ends,
        features={},
        action=action,
        **_results(results, cost, len(rows), facts.plan.options),
        weight=column("weight"),
        time=column("time"),
        propensity=propensity,
        allowed=allowed,
        discount=column("discount", paid),
        elapsed=_elapsed(table, cut, facts.gamma_per) if facts.gamma_per else None,
        extras=carried,
        source=gather(_sources(table, facts), rows) if facts.source_names else None,
        source_names=facts.source_names,
        unused={x.removeprefix(UNUSED): column(x) for x in names if x.startswith(UNUSED)},
        **_names(table, rows[cut.offsets[:-1]], facts),
    )


def _timesteps_after(cut: Cut) -> Column:
    """The rows that hold what each decision brought, also where a time limit cuts between the two."""
    following = cut.following()
    return np.where(following >= 0, following, np.roll(cut.rows, -1))


def _results(
    logged: Mapping[str, Column], cost: Column | None, rows: int, options: ReadOptions
) -> dict[str, Any]:
    """The reward as `Episodes` holds it, and the other outcomes."""
    reward, observed = logged.get("reward", np.zeros(rows)), logged.get("observed")
    if options.rewards and options.missing_reward == "unknown":
        observed = ~np.isnan(reward)
    outcomes = {x.removeprefix(OUTCOME): logged[x] for x in logged if x.startswith(OUTCOME)}
    if options.minimise:
        reward = 0.0 - reward  # Which, unlike -reward, leaves no negative zeros.
    if cost is not None:
        reward, outcomes[COST] = reward - cost, cost
    return {
        "reward": reward if observed is None else np.where(observed, reward, 0.0),
        "minimise": options.minimise,
        "observed": observed,
        "outcomes": outcomes,
    }


def _sources(table: pa.Table, facts: Facts) -> Column:
    if "source" in table.column_names:
        return to_numpy(pc.index_in(table["source"], pa.array(facts.source_names)))
    place_of = {name: place for place, name in enumerate(facts.source_names)}
    inputs = facts.plan.profile.source_of_input()
    places = np.zeros(max(inputs) + 1, np.int32)
    places[list(inputs)] = [place_of[name] for name in inputs.values()]
    return np.asarray(places[to_numpy(table["origin"]) >> ROW_BITS])


def _extra(table: pa.Table, name: str, facts: Facts) -> Column:
    values = to_numpy(table[name])
    shape = facts.plan.profile.shapes.get(name.removeprefix(EXTRA), ())
    fits = values.ndim == 2 and shape and math.prod(shape) == values.shape[1]
    return values.reshape(len(values), *shape) if fits else values


def _names(table: pa.Table, firsts: Column, facts: Facts) -> dict[str, Any]:
    """Each episode's key, agent and hashes, from its first row."""
    names: dict[str, Any] = {}
    if facts.plan.keyed:
        # Filtered in the table's order, since `take` would first copy each column whole.
        is_first = np.zeros(table.num_rows, bool)
        is_first[firsts] = True
        wanted = [x for x in table.column_names if x.startswith((FEATURE, ACTION)) or x in _NAMING]
        heads, ranks = table.select(wanted).filter(is_first), (np.cumsum(is_first) - 1)[firsts]
        key_hash = hash_values(heads["key"])[ranks]
        identity = mix(content_hashes(heads, facts.plan)[ranks], key_hash)
        names["key"] = to_numpy(heads["key"])[ranks]
    else:
        key_hash = to_numpy(table["place"])[firsts]
        identity = mix(key_hash, 1)
    if "agent" in table.column_names:
        names["agent"] = text_array(table["agent"].take(firsts))
    for name, hashes in (("key_hash", key_hash), ("identity", identity)):
        names[name] = hashes
        if name in table.column_names:
            stored = table[name].take(firsts)
            names[name] = np.where(to_numpy(stored.is_valid()), to_numpy(stored, 0), hashes)
    return names


def _labels(facts: Facts) -> tuple[Any, ...]:
    return facts.spec.actions.labels if isinstance(facts.spec.actions, DiscreteActions) else ()


def _allowed(
    table: pa.Table, rows: Column, action: Column, origins: Origins, facts: Facts
) -> Allowed | None:
    mask = allowed_at(table, rows, _labels(facts), facts.plan)
    if mask is not None and (bad := ~mask[np.arange(len(rows)), action]).any():
        found = origins(bad)
        taken = spell(_labels(facts)[action[bad][found.argmin()]])
        fix = "A mask must follow the order of --actions." if facts.plan.is_mask("allowed") else ""
        problem = f"the action taken, {taken!r}, is not among the allowed ones"
        facts.plan.refuse(found, facts.plan.options.allowed or "", problem, fix)
    return mask


def _elapsed(table: pa.Table, cut: Cut, period: float) -> Column:
    """A last step of unknown length counts as one period."""
    times, following = time_numbers(table), cut.following()
    return np.where(following >= 0, np.maximum(times[following] - times[cut.rows], 0) / period, 1.0)


def _after(
    table: pa.Table, cut: Cut, features: Mapping[str, Column], facts: Facts, tally: Counter[str]
) -> dict[str, Any]:
    """Observations that follow a row and are not the next row's: final ones, and those at gaps."""
    rows, last = cut.rows, cut.offsets[1:] - 1
    keeps_final = not facts.plan.options.ignore_final_observation
    closed = np.zeros(len(rows), bool)
    closed[last[cut.closing >= 0]] = keeps_final
    logged = np.zeros(len(rows), bool)
    if "has_next" in table.column_names:
        logged = to_numpy(table["has_next"])[rows] & ~closed
        inner = np.setdiff1d(np.flatnonzero(logged), last, assume_unique=True)
        differs = np.zeros(len(inner), bool)
        for feature in facts.spec.features:
            stated = feature_values(table[NEXT + feature.name], feature)[rows[inner]]
            differs |= _differ(stated, features[feature.name][inner + 1])
        tally["gaps"] += int(differs.sum())
        logged[inner] = differs
        logged[last] &= keeps_final
    after_rows = np.flatnonzero(closed | logged)
    if not len(after_rows):
        return {}
    is_row = closed[after_rows]
    sources = np.where(is_row, cut.following()[after_rows], rows[after_rows])

    def values(name: str, next_name: str) -> pa.Array:
        if is_row.all() or not is_row.any():
            return whole(table[name if is_row[0] else next_name].take(sources))
        return whole(pc.if_else(is_row, table[name].take(sources), table[next_name].take(sources)))

    after = {
        f.name: feature_values(values(FEATURE + f.name, NEXT + f.name), f)
        for f in facts.spec.features
    }
    masks = allowed_after(table, rows[after_rows], sources, is_row, _labels(facts), facts.plan)
    return {"after_rows": after_rows, "after": after, "after_allowed": masks}


def _differ(first: Column, second: Column) -> Column:
    if first.dtype.kind == "f":
        # One of the two may have passed through 32 bits, or through text.
        unequal = (first != second) & ~np.isclose(first, second, rtol=1e-6, atol=0, equal_nan=True)
    else:
        unequal = first != second
    return np.asarray(unequal.any(axis=tuple(range(1, unequal.ndim))))


def _each_once(episodes: Episodes, tally: Counter[str]) -> Episodes:
    content = mix(mix(episodes.identity, episodes.lengths), episodes.returns().view(np.uint64))
    _, firsts = np.unique(content, return_index=True)
    tally["repeated_episodes"] += len(episodes) - len(firsts)
    return episodes if len(firsts) == len(episodes) else episodes.take(np.sort(firsts))
