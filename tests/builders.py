"""Small episodes for tests, built without a reader."""

import numpy as np

from backtrail.episodes import End, Episodes
from backtrail.episodes.hashing import mix
from backtrail.spec import ContinuousActions, DiscreteActions, Feature, LogSpec


def make_episodes(lengths, *, x=None, action=None, reward=None, ends=None, final=None, **more):
    """`final` maps an episode's position to its final x. Float actions are continuous."""
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)
    rows, count = int(offsets[-1]), len(lengths)
    x = np.arange(rows, dtype=float) if x is None else np.asarray(x, float)
    action = np.zeros(rows, np.int32) if action is None else np.asarray(action)
    if action.dtype.kind == "f":
        action = action.reshape(rows, -1)
        actions = ContinuousActions(low=action.min(0).tolist(), high=action.max(0).tolist())
    else:
        action = action.astype(np.int32)
        actions = DiscreteActions(labels=tuple(range(max(int(action.max()) + 1, 2))))
    feature = Feature(name="x", kind="vector" if x.ndim > 1 else "number", shape=x.shape[1:])
    final = dict(sorted((final or {}).items()))
    return Episodes(
        spec=LogSpec(features=(feature,), actions=actions),
        offsets=offsets,
        features={"x": x},
        action=action,
        reward=np.zeros(rows) if reward is None else np.asarray(reward, float),
        ends=np.array([End.TERMINATED] * count if ends is None else ends, np.int8),
        key_hash=mix(np.arange(count)),
        identity=mix(np.arange(count), 1),
        after_rows=offsets[1:][list(final)] - 1,
        after={"x": np.array(list(final.values()), float)} if final else {},
        **more,
    )
