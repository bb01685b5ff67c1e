"""Episodes as a flat table of one row per decision, in the log's own names, labels and units."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from backtrail.episodes import Allowed, AllowedSets, Column, Episodes
from backtrail.interop.writing import (
    Tally,
    WritableLogs,
    action_parts,
    blocks,
    dropped,
    names_of,
    tally_block,
)
from backtrail.logs.ingest.roles import NONE
from backtrail.logs.ingest.survey import MAX_WHOLE_NUMBERS
from backtrail.spec import CompositeActions, DiscreteActions, Feature, ReadOptions, spell
from backtrail.tables.arrays import feature_array, from_ndarray, label_array, with_lengths

_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?")
_KEPT = (
    "key", "time", "agent", "propensity", "allowed", "after_allowed", "discount", "weight",
    "observed", "extra", "outcome",
)  # fmt: skip


def to_arrow(episodes: Episodes, options: ReadOptions | None = None) -> pa.Table:
    """One row per decision. Where the log has final observations, `next_` columns hold them."""
    return _table(episodes, options or ReadOptions.parse({}), tally_block(episodes), 0)


def flat_tables(source: WritableLogs, tally: Tally) -> Iterator[pa.Table]:
    """A table per block, all with the same columns."""
    before = 0
    for episodes in blocks(source):
        yield _table(episodes, source.options, tally, before)
        before += len(episodes)


def flat_losses(source: WritableLogs, tally: Tally, format: str) -> list[str]:
    notes = dropped(tally, "a flat table", _KEPT)
    actions = source.spec.actions
    if any(space.declared for space in getattr(actions, "spaces", [actions])):
        notes.append(
            "A flat table does not hold the declared action space. On reading it, give --actions or "
            "--action-bounds again if the logged actions do not cover it."
        )
    features, flags = source.spec.features, []
    if extras := names_of(tally, "extra"):
        flags.append(f"--extras {','.join(extras)}")
    if outcomes := _outcomes(tally, source.options):
        flags.append(f"--outcomes {','.join(outcomes)}")
    if tally["weight"]:
        flags.append(f"--weight {source.options.weight or 'weight'}")
    if tally["observed"]:
        flags.append("--missing-reward unknown")
    if tally["minimise"]:
        flags.append("--minimise")
    if (
        actions.kind != "continuous"
        and (source.options.action_kind or tally["action_table"])
        and not _looks_discrete(actions)
    ):
        flags.append("--action-kind discrete")
    if format in ("csv", "tsv"):
        numeric = [
            f.name for f in features if f.categories and all(map(_NUMBER.fullmatch, f.categories))
        ]
        if numeric:
            flags.append(f"--categories {','.join(numeric)}")
    if flags:
        notes.append(f"A flat table does not record these choices. Read it with {' '.join(flags)}.")
    images = [feature.name for feature in features if feature.kind == "image"]
    if images and format not in ("parquet", "arrow"):
        notes.append(f"{format} has no type for pixels: {', '.join(images)} become plain numbers.")
    return notes


def _is_net(options: ReadOptions) -> bool:
    """Net of a cost, the reward is no longer what the log's own column holds."""
    return bool(options.cost or options.action_cost)


def _outcomes(tally: Tally, options: ReadOptions) -> list[str]:
    return [name for name in names_of(tally, "outcome") if name != "cost" or not _is_net(options)]


def _looks_discrete(actions: DiscreteActions | CompositeActions) -> bool:
    """Whether the logged values alone would be taken for labels."""
    if actions.kind == "composite":
        return False
    if all(isinstance(label, str | bool) for label in actions.labels):
        return True
    return actions.size <= MAX_WHOLE_NUMBERS and all(isinstance(x, int) for x in actions.labels)


def _table(episodes: Episodes, options: ReadOptions, tally: Tally, before: int) -> pa.Table:
    if options.format in ("reagent", "lerobot"):
        # Its names mean something only in its own format. The roles' names need no flags.
        options = ReadOptions.parse({})
    switched_off = (NONE, (NONE,))
    options = ReadOptions.parse({k: v for k, v in options.given().items() if v not in switched_off})
    columns: list[tuple[str, pa.Array]] = []
    taken = {feature.name for feature in episodes.spec.features}

    def add(name: str, column: pa.Array) -> None:
        # A role's column may be a feature as well, or a role's default name may be in use.
        while name in taken:
            name += "_"
        taken.add(name)
        columns.append((name, column))

    def each_row(values: Column) -> pa.Array:
        return from_ndarray(values).take(episodes.episode_of_row)

    if episodes.key is not None:
        add(_single(options.episode, "episode"), each_row(episodes.key))
    elif tally["sequences"]:
        add("episode", each_row(np.arange(len(episodes)) + before))
    if episodes.agent is not None:
        add(options.agent or "agent", each_row(episodes.agent))
    if episodes.time is not None:
        add(options.time or "time", _times(episodes.time))
    features = episodes.spec.features
    columns += [(f.name, _feature(f, episodes.features[f.name])) for f in features]
    for name, column in _actions(episodes, _single(options.action, "action")):
        add(name, column)
    unknown = None if episodes.observed is None else ~episodes.observed
    rewards = pa.array(episodes.as_logged(episodes.reward), mask=unknown)
    add("reward" if _is_net(options) else options.reward or "reward", rewards)
    for name in _outcomes(tally, options):
        add(name, pa.array(episodes.outcomes[name], from_pandas=True))
    add(options.terminated or "terminated", pa.array(episodes.terminated))
    add(options.truncated or "truncated", pa.array(episodes.truncated))
    for role in ("propensity", "discount", "weight"):
        if (values := getattr(episodes, role)) is not None:
            add(getattr(options, role) or role, pa.array(values, from_pandas=True))
    following = pa.array(episodes.following, mask=episodes.following < 0)
    actions, masks = episodes.spec.actions, episodes.observations_allowed()
    if masks is not None and actions.kind == "discrete":
        allowed = _allowed(actions, masks)
        add(options.allowed or "allowed", allowed.slice(0, episodes.rows))
        if tally["after_allowed"]:
            add(options.next_allowed or "next_allowed", allowed.take(following))
    if tally["after"]:
        observations = episodes.observations()
        for feature in features:
            add(
                f"next_{feature.name}",
                _feature(feature, observations[feature.name]).take(following),
            )
    for name, values in episodes.extras.items():
        add(name, _nested(values))
    return pa.table(dict(columns))


def _single(names: Sequence[str], default: str) -> str:
    return names[0] if len(names) == 1 else default


def _times(times: Column) -> pa.Array:
    if times.dtype.kind == "M":
        return from_ndarray(times).cast(pa.timestamp("us", "UTC"))
    return pa.array(times)


def _nested(values: Column) -> pa.Array:
    """Lists of any length, since Parquet cannot hold a missing list of a fixed one."""
    if values.ndim == 1:
        return pa.array(values, from_pandas=True)
    rows, width, *rest = values.shape
    return with_lengths(_nested(values.reshape(rows * width, *rest)), np.full(rows, width))


def _feature(feature: Feature, values: Column) -> pa.Array:
    return _nested(values) if feature.shape else feature_array(feature, values)


def _actions(episodes: Episodes, name: str) -> Iterator[tuple[str, pa.Array]]:
    actions = episodes.spec.actions
    parts = action_parts(actions, episodes.action, name)
    columns = []
    for part, space, values in parts:
        if space.kind == "continuous" and len(space.parts) == space.size:
            numbers = values.reshape(len(values), -1).T
            columns += list(zip(space.parts, map(pa.array, numbers), strict=True))
        elif space.kind == "continuous":
            columns.append((part, _nested(values)))
        elif space.parts and isinstance(space.labels[0], tuple):
            by_part = zip(space.parts, zip(*space.labels, strict=True), strict=True)
            columns += [(title, label_array(labels).take(values)) for title, labels in by_part]
        else:
            columns.append((part, label_array(space.labels).take(values)))
    if actions.kind == "composite" and not actions.parts:
        entries = [column.to_numpy(zero_copy_only=False) for _, column in columns]
        columns = [(name, _nested(np.column_stack(entries)))]
    yield from columns


def _allowed(actions: DiscreteActions, masks: Allowed) -> pa.Array:
    labels = actions.labels
    named = label_array(
        [spell(label) for label in labels] if isinstance(labels[0], tuple) else labels
    )
    places, lengths = AllowedSets.of_mask(masks).entries()
    return with_lengths(named.take(places), lengths)
