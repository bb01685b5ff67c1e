"""Transitions where some rewards may be unknown."""

from dataclasses import replace

import numpy as np

from backtrail.episodes import Column, Episodes, transitions
from backtrail.episodes.targets import Transitions


def has_known_target(episodes: Episodes) -> Column:
    observed = episodes.observed
    return episodes.has_target if observed is None else episodes.has_target & observed


def known_transitions(
    episodes: Episodes, gamma: float, n_step: int | None, stops: Column | None = None
) -> Transitions:
    """A row whose reward is unknown has no target, and earlier rows' windows stop before it."""
    if episodes.observed is not None:
        before_unknown = np.flatnonzero(~episodes.observed[1:])
        stops = before_unknown if stops is None else np.union1d(stops, before_unknown)
    windows = transitions(episodes, gamma, n_step, stops)
    return replace(windows, has_target=has_known_target(episodes))
