"""The window as evidence. A period's cohort is what no policy trained before that period has seen."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from backtrail.episodes import Column, End, Episodes
from backtrail.evaluation.seen import SEEN_BY_ALL, seen_by
from backtrail.evaluation.study import Study
from backtrail.evaluation.terms import Terms
from backtrail.logs import Logs
from backtrail.pipeline.rows import PERIOD
from backtrail.pipeline.sequence import Tally
from backtrail.policy import Policy

COHORT, STAGE = "backtrail_cohort", "backtrail_stage"
"""Extra columns: the period that an episode counts for, and the stage that had not seen it."""

_TAIL, _TAIL_DEVIATIONS = 0.001, 3.09


class Cohorts:
    """Studies of the cohorts in `periods`. `policies` show how to act; `options` are `Study.of`'s."""

    def __init__(
        self, logs: Logs, periods: range, policies: Sequence[Policy], **options: Any
    ) -> None:
        self.periods, self._options = periods, options
        self._policies = [fresh(policy) for policy in policies]
        by_row = options["gamma"] == 0 and options["horizon"] is None
        by_row = by_row and not any(policy.has_memory for policy in policies)
        self._logs = logs.map(partial(_with_cohorts, by_row, draws_afresh(logs.block(0))))
        self._studies: dict[int, Study | None] = {}

    def study(self, first: int) -> Study | None:
        """Of the cohorts from this period on. None if they are empty."""
        if first not in self._studies:
            self._studies[first] = self._study(self._logs, first)
        return self._studies[first]

    def staged_study(self, first: int, staged: Policy) -> Study | None:
        """The same, where the first cohort holds all that this policy's stages can judge."""
        return self._study(self._logs.map(partial(_with_stages, staged, first)), first)

    def _study(self, logs: Logs, first: int) -> Study | None:
        chosen = logs.select(partial(_counts_within, range(first, self.periods.stop)))
        return Study.of(chosen, self._policies, **self._options) if chosen.episodes else None


def fresh(policy: Policy) -> Policy:
    """A policy that is taken to have seen nothing, since its cohorts are chosen so that it has not."""
    nothing = np.zeros(0, np.uint64)
    return policy.replace(trained_on=nothing, fingerprints=nothing, stages=())


def draws_afresh(episodes: Episodes) -> bool:
    """Whether returning users' actions are drawn anew, and not kept from an earlier period.

    If they are, repeating the last action, weighted by the inverse of its chance, averages 1.
    """
    periods, users = episodes.extras[PERIOD], episodes.key_hash[episodes.episode_of_row]
    order = np.lexsort([periods, users])
    before, after = order[:-1], order[1:]
    returns = (users[before] == users[after]) & (periods[before] < periods[after])
    before, after = before[returns], after[returns]
    if not len(after):
        return True
    same = (episodes.action[before] == episodes.action[after]).reshape(len(after), -1).all(axis=1)
    if episodes.spec.actions.kind != "discrete":
        return bool(same.mean() < 0.5)
    if episodes.propensity is None:
        return False
    repeats = same / np.nan_to_num(episodes.propensity[after], nan=1.0)
    return bool(repeats.mean() <= 1.02 + 4 * repeats.std() / len(repeats) ** 0.5)


def _with_cohorts(by_row: bool, is_drawn_afresh: bool, episodes: Episodes) -> Episodes:
    if by_row and is_drawn_afresh:
        episodes = _cut_at_periods(episodes)
    began = episodes.extras[PERIOD][episodes.first_rows]
    if episodes.is_start is not None:
        began = np.where(episodes.is_start, began, 0)
    if not is_drawn_afresh:  # A policy could then know a user's action and luck from before.
        user = np.unique(episodes.key_hash, return_inverse=True)[1]
        first_seen = np.full(len(episodes), began.max())
        np.minimum.at(first_seen, user, began)
        began = first_seen[user]
    return _with_extra(episodes, COHORT, began)


def _cut_at_periods(episodes: Episodes) -> Episodes:
    """Where only each decision's own reward counts, a user's later rows are new evidence."""
    periods = episodes.extras[PERIOD]
    starts = np.flatnonzero((episodes.step == 0) | (periods != np.roll(periods, 1)))
    own = episodes.episode_of_row[starts]
    carried = {
        name: None if (values := getattr(episodes, name)) is None else values[own]
        for name in ("key_hash", "identity", "key", "agent")
    }
    ends = np.full(len(starts), End.TERMINATED, np.int8)
    return episodes.replace(
        offsets=np.append(starts, episodes.rows), ends=ends, is_start=None, **carried
    )


def _with_stages(policy: Policy, period: int, episodes: Episodes) -> Episodes:
    cohort, stage = of_episodes(episodes, COHORT), seen_by(policy, episodes).acting
    has_stage = (cohort <= period) & (stage != SEEN_BY_ALL) & (stage < len(policy.stages))
    episodes = _with_extra(episodes, COHORT, np.maximum(cohort, period))
    return _with_extra(episodes, STAGE, stage).take((has_stage & (cohort > 0)) | (cohort > period))


def _with_extra(episodes: Episodes, name: str, by_episode: Column) -> Episodes:
    return episodes.replace(extras={**episodes.extras, name: by_episode[episodes.episode_of_row]})


def _counts_within(periods: range, episodes: Episodes) -> Column:
    cohort = of_episodes(episodes, COHORT)
    return (periods.start <= cohort) & (cohort < periods.stop)


def of_episodes(episodes: Episodes, name: str) -> Column:
    return np.asarray(episodes.extras[name][episodes.first_rows])


def tallies(terms: Terms) -> list[Tally]:
    """One for each cohort. Their variances add up to at least that of the verdict on them all."""
    spread, cohort = terms.spread(), terms.extras[COHORT]
    found = []
    for period in np.unique(cohort).tolist():
        own = cohort == period
        user = np.unique(terms.user[own], return_inverse=True)[1]
        weights, values = terms.weight[own], terms.values[own]
        deviations = np.bincount(user, weights * (values - spread.value))
        weight, users = float(weights.sum()), len(deviations)
        sums = weight, float(weights @ values), float(deviations @ deviations)
        found.append(Tally(period, users, users, *sums, *(weight * side for side in terms.bias)))
    # The verdict also allows for skew, for few users, and for users who span periods.
    low, high = spread.bounds(_TAIL)
    reach = max(spread.value - low - terms.bias[0], high - spread.value - terms.bias[1])
    wanted = (reach / _TAIL_DEVIATIONS * terms.weight.sum()) ** 2
    plain = sum(tally.variance for tally in found)
    if plain == 0:
        return [
            tally._replace(variance=wanted * tally.weight / terms.weight.sum()) for tally in found
        ]
    return [tally._replace(variance=tally.variance * max(wanted / plain, 1)) for tally in found]


def last_complete(now: Mapping[int, Any], before: Mapping[str, Any]) -> int:
    """The last period whose rewards have all come, by how periods changed since the run before.

    Each is given by the `count`, `mean` and `deviation` of its rewards. Rewards that come soonest
    may favour one action, so a period must not be judged on those alone.
    """
    shared = [period for period in sorted(now) if str(period) in before]
    changed = [period for period in shared if _has_changed(before[str(period)], now[period])]
    if not changed:
        return max(now)
    # If an older one stayed as it was, the oldest to change has had its last reward too.
    return changed[0] if changed[0] > shared[0] else changed[0] - 1


def _has_changed(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    rows, late_rows = new["count"][0], abs(new["count"][0] - old["count"][0])
    by_late_rows = 4 * new["deviation"][0] * late_rows**0.5 / max(rows, 1)
    return bool(abs(new["mean"][0] - old["mean"][0]) > 0.01 * abs(new["mean"][0]) + by_late_rows)
