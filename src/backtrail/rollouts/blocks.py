"""Collected trajectories as `Episodes`, in one table even where agents' spaces differ."""

from collections.abc import Sequence

import numpy as np

from backtrail.collect.outputs import Finished
from backtrail.episodes import Column, Episodes, concatenate, extend_actions, with_actions
from backtrail.episodes.hashing import hash_text, mix
from backtrail.rollouts.copies import SINGLE_AGENT
from backtrail.rollouts.environments import Spaces
from backtrail.spec import (
    Actions,
    CompositeActions,
    ContinuousActions,
    DiscreteActions,
    Feature,
    LogSpec,
    OptionError,
)

ALLOWED = "allowed"


def block_of(finished: Finished, spaces: Spaces, masked: bool) -> Episodes:
    """The episodes of agents with equal spaces."""
    rows, features, columns = int(finished.offsets[-1]), [], {}
    for feature in spaces.observations.features:
        column = np.concatenate([finished[feature.name], finished.final[feature.name]])
        if feature.kind == "category":
            met, codes = np.unique(column.astype(str), return_inverse=True)
            known = tuple(dict.fromkeys([*feature.categories, *met.tolist()]))
            feature = feature.model_copy(update={"categories": known})
            column = _places(met.tolist(), known)[codes]
        features.append(feature)
        columns[feature.name] = column
    actions, action = spaces.actions.logged(finished["action"])
    allowed = after_allowed = None
    if masked and ALLOWED in finished.final:
        allowed, after_allowed = (
            mask | ~mask.any(axis=1, keepdims=True)
            for mask in (finished[ALLOWED], finished.final[ALLOWED])
        )
    propensity = finished["propensity"]
    key, key_hash = finished.episode.astype(np.int64), hash_text(finished.episode.tolist())
    agent = np.array([str(name) for name in finished.agent], object)
    return Episodes(
        spec=LogSpec(features=tuple(features), actions=actions),
        offsets=finished.offsets,
        features={name: column[:rows] for name, column in columns.items()},
        action=action,
        reward=finished["reward"],
        propensity=None if np.isnan(propensity).any() else propensity,
        allowed=allowed,
        ends=finished.ends,
        key=key,
        key_hash=key_hash,
        identity=mix(mix(key_hash, hash_text(agent)), _content_hash(finished)),
        agent=None if agent[0] == SINGLE_AGENT else agent,
        after_rows=finished.offsets[1:] - 1,
        after={name: column[rows:] for name, column in columns.items()},
        after_allowed=after_allowed,
    )


def _content_hash(finished: Finished) -> Column:
    """Tells apart episodes that start from one seed but are played differently."""
    steps = np.column_stack([finished["action"], finished["reward"]]).view(np.uint64)
    first_rows = finished.offsets[:-1]
    position = np.arange(len(steps)) - np.repeat(first_rows, np.diff(finished.offsets))
    return np.add.reduceat(mix(mix(steps).sum(axis=1), position), first_rows)


def join_blocks(blocks: Sequence[Episodes], spaces: Sequence[Spaces] = ()) -> Episodes:
    """One block in episode order, with a spec that fits all of them and every agent's `spaces`."""
    specs = [*map(declared_spec, spaces if len(spaces) > 1 else ()), *(b.spec for b in blocks)]
    spec = joint_spec(specs)
    uneven = len({s.actions.size for s in specs}) > 1
    masked = isinstance(spec.actions, DiscreteActions) and (
        uneven or any(block.allowed is not None for block in blocks)
    )
    parts = [_widened(block, spec, masked) for block in blocks]
    if any(part.propensity is None for part in parts):
        parts = [part.replace(propensity=None) for part in parts]
    joined = concatenate(parts)
    return joined if joined.key is None else joined.take(np.argsort(joined.key, kind="stable"))


def declared_spec(spaces: Spaces) -> LogSpec:
    """What can be said of an agent's log before it has any rows."""
    layout = spaces.actions
    actions, _ = layout.logged(np.clip(0, layout.low, layout.high)[None])
    return LogSpec(features=tuple(spaces.observations.features), actions=actions)


def joint_spec(specs: Sequence[LogSpec]) -> LogSpec:
    features: dict[str, Feature] = {}
    actions = specs[0].actions
    for spec in specs:
        actions = _joint_actions(actions, spec.actions)
        for feature in spec.features:
            features[feature.name] = _joint_feature(features.get(feature.name, feature), feature)
    return LogSpec(features=tuple(features.values()), actions=actions)


def _joint_feature(known: Feature, met: Feature) -> Feature:
    if known.kind == met.kind and known.shape == met.shape:
        categories = tuple(dict.fromkeys(known.categories + met.categories))
        return known.model_copy(update={"categories": categories})
    # One agent's category lies in the column of another's vector as a plain number.
    if any(not text.lstrip("-").isdigit() for text in known.categories + met.categories):
        raise OptionError(f"{known.name} is text for one agent only, so one log cannot hold both.")
    return Feature(name=known.name, kind="vector", shape=(max(known.size, met.size),))


def _joint_actions(known: Actions, met: Actions) -> Actions:
    if isinstance(known, DiscreteActions) and isinstance(met, DiscreteActions):
        return extend_actions(known, met)
    if isinstance(known, ContinuousActions) and isinstance(met, ContinuousActions):
        wider = max(known, met, key=lambda actions: actions.size)
        low, high = (
            [_padded(np.array([getattr(one, side)]), wider.size)[0] for one in (known, met)]
            for side in ("low", "high")
        )
        bounds = {"low": tuple(np.fmin(*low).tolist()), "high": tuple(np.fmax(*high).tolist())}
        return wider.model_copy(update=bounds)
    if (
        isinstance(known, CompositeActions)
        and isinstance(met, CompositeActions)
        and [space.kind for space in known.spaces] == [space.kind for space in met.spaces]
    ):
        return known.model_copy(
            update={"spaces": tuple(map(_joint_actions, known.spaces, met.spaces))}
        )
    raise OptionError(
        "Some agents' actions are discrete and others' not, so one log cannot hold both."
    )


def _widened(block: Episodes, spec: LogSpec, masked: bool) -> Episodes:
    """The block under `spec`, with missing values for what its agents lack."""
    if masked and block.allowed is None:
        everything = np.ones((block.rows, block.spec.actions.size), bool)
        block = block.replace(allowed=everything, after_allowed=everything[block.after_rows])
    if isinstance(spec.actions, ContinuousActions):
        block = block.replace(action=_padded(block.action, spec.actions.size))
    else:
        block = with_actions(block, spec.actions)
    own, seen = {feature.name: feature for feature in block.spec.features}, block.observations()
    count = block.rows + len(block.after_rows)
    columns = {f.name: _recoded(seen.get(f.name), own.get(f.name), f, count) for f in spec.features}
    return block.replace(
        spec=spec,
        features={name: column[: block.rows] for name, column in columns.items()},
        after={name: column[block.rows :] for name, column in columns.items()},
    )


def _recoded(column: Column | None, old: Feature | None, new: Feature, count: int) -> Column:
    if column is None or old is None:
        blank = {"category": np.int32(-1), "image": np.uint8(0)}.get(new.kind, np.float32("nan"))
        return np.full((count, *new.shape), blank)
    if old == new:
        return column
    if new.kind == "category":
        return np.asarray(np.append(_places(old.categories, new.categories), np.int32(-1))[column])
    if old.kind == "category":
        column = np.array(old.categories, np.float32)[column]
    return _padded(column.reshape(count, -1), new.size)


def _padded(column: Column, size: int) -> Column:
    wide = np.full((len(column), size), np.nan, np.result_type(column, np.float32))
    wide[:, : column.shape[1]] = column
    return wide


def _places(texts: Sequence[str], known: Sequence[str]) -> Column:
    place_of = {text: place for place, text in enumerate(known)}
    return np.array([place_of[text] for text in texts], np.int32)
