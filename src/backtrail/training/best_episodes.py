"""Which episodes were played best, as opposed to those that began well or were lucky."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from backtrail.episodes import Column, Episodes

_NEIGHBOURS = 10
_MOST_COMPARED = 2000
_OPENING_STEPS = 20
_LEAST_EXPLAINED, _LEAST_LEAD = 0.3, 0.6
_SPREADINGS = 4
"""Further rounds of averaging, which spread over all of one logger's episodes."""


class EpisodeRanks(NamedTuple):
    merit: Column
    """For each episode; more is better."""
    mixed: bool
    """Whether the opening actions tell loggers of different skill apart."""


def rank_episodes(episodes: Episodes) -> EpisodeRanks:
    """By return, less what the start state explains.

    Where the opening actions explain much of the rest, they identify the logger, and an episode is
    ranked by the mean of those that open alike. An erratic logger's lucky runs then rank low, and
    the best episodes share one style, which a clone cannot blur.
    """
    returns = episodes.returns()
    if len(episodes) < 3 * _NEIGHBOURS:
        return EpisodeRanks(returns, mixed=False)
    expected = _neighbours_mean(_start_states(episodes))(returns)
    if _explains(expected, returns):
        returns = returns - expected

    steps = int(np.clip(np.median(episodes.lengths) // 10, 1, _OPENING_STEPS))
    opened = episodes.lengths >= steps
    of_neighbours = _neighbours_mean(_openings(episodes.take(opened), steps))
    skill = of_neighbours(returns[opened])
    # Openings may also just foretell a few early failures, which leaves the best like the rest.
    best_lead = np.quantile(skill, 0.95) - skill.mean() > _LEAST_LEAD * returns.std()
    if not (best_lead and _explains(skill, returns[opened])):
        return EpisodeRanks(returns, mixed=False)
    for _ in range(_SPREADINGS):
        skill = of_neighbours(skill)
    returns[opened] = skill
    return EpisodeRanks(returns, mixed=True)


def best_rows(episodes: Episodes, share: float) -> Column:
    """A mask of the best episodes' rows: `share` of each agent's, and any that tie with the last."""
    agents = np.zeros(len(episodes)) if episodes.agent is None else episodes.agent
    best = np.zeros(len(episodes), bool)
    for agent in np.unique(agents):
        own = episodes.take(agents == agent)
        merit = rank_episodes(own).merit
        least = np.quantile(merit, 1 - share, weights=own.lengths, method="inverted_cdf")
        best[agents == agent] = merit >= least
    return np.repeat(best, episodes.lengths)


def _start_states(episodes: Episodes) -> Column:
    """Standardised over all rows, with categories one-hot."""
    parts = [np.zeros((len(episodes), 1))]
    for feature in episodes.spec.features:
        column = episodes.features[feature.name].reshape(episodes.rows, -1)
        first = column[episodes.first_rows]
        if feature.kind == "category":
            parts.append(first == np.arange(min(len(feature.categories), 100)))
        elif feature.kind != "image":
            spread = np.nan_to_num(column).std(axis=0)
            parts.append(np.nan_to_num(first) / np.where(spread > 0, spread, 1))
    return np.concatenate(parts, axis=1)


def _openings(episodes: Episodes, steps: int) -> Column:
    actions = episodes.action[episodes.first_rows[:, None] + np.arange(steps)]
    if episodes.spec.actions.kind == "discrete":
        actions = actions[..., None] == np.arange(min(episodes.spec.actions.size, 100))
    return np.asarray(np.nan_to_num(actions), float).reshape(len(episodes), -1)


def _neighbours_mean(places: Column) -> Callable[[Column], Column]:
    """From a value for each place to the mean value of the other places nearest to it."""
    from scipy.spatial import KDTree

    # Shuffled, or among equal places the neighbours would be those next to it in the file.
    compared = np.random.default_rng(0).permutation(len(places))[:_MOST_COMPARED]
    nearest = compared[KDTree(places[compared]).query(places, _NEIGHBOURS + 1)[1]]
    is_other = nearest != np.arange(len(places))[:, None]
    return lambda values: values[nearest].mean(axis=1, where=is_other)


def _explains(predicted: Column, values: Column) -> bool:
    return bool(np.mean((values - predicted) ** 2) < (1 - _LEAST_EXPLAINED) * values.var())
