"""Which episodes were played best, as opposed to those that began well or were lucky."""

from typing import NamedTuple

import numpy as np

from backtrail.episodes import Column, Episodes

_NEIGHBOURS = 10
_MOST_COMPARED = 2000
_OPENING_STEPS = 20
_LEAST_EXPLAINED, _LEAST_LEAD = 0.3, 0.6


class Ranking(NamedTuple):
    merit: Column
    """For each episode; more is better."""
    mixed: bool
    """Whether the opening actions tell loggers of different skill apart."""


def rank_episodes(episodes: Episodes) -> Ranking:
    """By return, less what the start state explains.

    Where the opening actions explain much of the rest, they identify the logger, and an episode is
    ranked by the mean of those that open alike. An erratic logger's lucky runs then rank low, and
    the best episodes share one style, which a clone cannot blur.
    """
    returns = episodes.returns()
    if (expected := _explained(returns, _start_states(episodes))) is not None:
        returns = returns - expected
    steps = int(np.clip(np.median(episodes.lengths) // 10, 1, _OPENING_STEPS))
    opened = episodes.lengths >= steps
    skill = _explained(returns[opened], _openings(episodes.take(opened), steps))
    # Openings may also just foretell a few early failures, which leaves the best like the rest.
    if skill is None or np.quantile(skill, 0.95) - skill.mean() < _LEAST_LEAD * returns.std():
        return Ranking(returns, mixed=False)
    returns[opened] = skill
    return Ranking(returns, mixed=True)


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
    return np.nan_to_num(actions.reshape(len(episodes), -1).astype(float))


def _explained(values: Column, places: Column) -> Column | None:
    """The mean value of each one's nearest neighbours, if that predicts its own well."""
    from scipy.spatial import KDTree

    if len(values) < 3 * _NEIGHBOURS:
        return None
    # Shuffled, or among equal places the neighbours would be those next to it in the file.
    compared = np.random.default_rng(0).permutation(len(values))[:_MOST_COMPARED]
    nearest = compared[KDTree(places[compared]).query(places, _NEIGHBOURS + 1)[1]]
    is_other = nearest != np.arange(len(values))[:, None]
    predicted = (values[nearest] * is_other).sum(axis=1) / is_other.sum(axis=1)
    unexplained = np.mean((values - predicted) ** 2)
    return predicted if unexplained < (1 - _LEAST_EXPLAINED) * values.var() else None
