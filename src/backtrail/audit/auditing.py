"""Running every test of the audit on one sample of a log."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

from backtrail.audit.action_table import table_knows_rewards
from backtrail.audit.balance import Balance
from backtrail.audit.echoes import imbalanced_features, repeated_action
from backtrail.audit.finding import Finding
from backtrail.audit.hindsight import after_outcome
from backtrail.audit.propensities import unused_propensities, wrong_propensities
from backtrail.audit.rewards import odd_rewards
from backtrail.audit.sample import AuditSample, draw, sample_of
from backtrail.audit.timing import changed_logger, changed_wait, stale_propensities
from backtrail.audit.users import identifiers, repeat_users
from backtrail.audit.weights import unused_weights
from backtrail.episodes import ActionTable, Episodes, EpisodeSource
from backtrail.spec import ReadOptions

_FEWEST_ROWS, _MOST_AGENTS = 20, 4


def audit(logs: EpisodeSource | Episodes, options: ReadOptions | None = None) -> list[Finding]:
    """What is suspect in a log, gravest first. `options` says which column has which role.

    It tests a sample of whole users, of about 100,000 rows or 3 million cells at most.
    """
    options = options or ReadOptions.parse({})
    if (drawn := draw(logs)) is None:
        return []
    episodes, most_rows = drawn
    findings: dict[object, Finding] = {}
    # The matrices are small, and threads would only contend.
    with threadpool_limits(1):
        for part in _by_agent(episodes):
            if len(sample := sample_of(part, most_rows)) >= _FEWEST_ROWS:
                for finding in _findings(sample, part.action_table, options):
                    findings.setdefault((finding.kind, finding.columns), finding)
    return sorted(findings.values(), key=lambda finding: not finding.undermines)


def _by_agent(episodes: Episodes) -> list[Episodes]:
    """Agents may have actions and loggers of their own, so the busiest are tested apart."""
    if episodes.agent is None:
        return [episodes]
    agents, counts = np.unique(episodes.agent, return_counts=True)
    busiest = agents[np.argsort(-counts, kind="stable")[:_MOST_AGENTS]]
    return [episodes.take(episodes.agent == agent) for agent in busiest]


def _findings(
    sample: AuditSample, table: ActionTable | None, options: ReadOptions
) -> Iterator[Finding]:
    """Causes come before their symptoms, and a column that is explained is tested no further."""
    yield from odd_rewards(sample, options)
    if users := repeat_users(sample, options):
        yield users
        sample = _by_users(sample, users.columns[0])
    if weights := unused_weights(sample, options):
        yield weights
        [column] = [x for x in sample.variables if x.name in weights.columns]
        sample = replace(sample.without(weights.columns), weight=column.values)
    if not sample.has_chances and (unused := unused_propensities(sample, options)):
        yield unused
        sample = sample.without(unused.columns)
    yield from identifiers(sample, options)
    if echo := repeated_action(sample, options):
        yield echo
        sample = sample.without(echo.columns)
    for finding in list(after_outcome(sample, options)):
        yield finding
        sample = sample.without(finding.columns)
    if table is not None:
        yield from table_knows_rewards(sample, table, options)
    yield from filter(None, [_about_the_logger(sample, options), changed_wait(sample, options)])


def _by_users(sample: AuditSample, name: str) -> AuditSample:
    [column] = [variable for variable in sample.variables if variable.name == name]
    user = np.where(column.present, column.groups, column.groups.max() + 1 + sample.user)
    return replace(sample.without([name]), user=user)


def _about_the_logger(sample: AuditSample, options: ReadOptions) -> Finding | None:
    if not sample.has_chances:
        return changed_logger(sample, options)
    balance = Balance.of(sample)
    wrong = wrong_propensities(balance, options)
    if wrong and wrong.fix:
        return wrong
    return stale_propensities(balance, options) or wrong or imbalanced_features(balance, options)
