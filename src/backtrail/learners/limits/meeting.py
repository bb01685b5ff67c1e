"""From a learning problem and its limits to the priced policy, or to the nearest limits that can be met."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from backtrail.episodes import Column
from backtrail.evaluation.limits import Limit
from backtrail.evaluation.study import Study, one_thread, steps_of
from backtrail.learners.catalogue import fit_catalogue
from backtrail.learners.limits.plans import Market, Predicted, as_subpolicy, combined
from backtrail.learners.limits.pricing import Pricing
from backtrail.learners.limits.spending import Meter, Spending
from backtrail.learners.limits.trees import RuleMarket, rules_within
from backtrail.learners.problem import Problem
from backtrail.learners.rows import MOST_PERSONALISED
from backtrail.learners.rules.fitting import corrected
from backtrail.learners.rules.growing import Grower
from backtrail.learners.scorers import Values
from backtrail.learners.stack import Stack
from backtrail.policy import Subpolicy
from backtrail.regression import fit_ridge
from backtrail.spec import OptionError, ReadOptions, TrainOptions

_REPLANS = 2
_TIE_BREAK = 0.01
"""Of what is at stake."""


def limits_of(options: TrainOptions) -> list[Limit]:
    """From `--limit`, if the other options let prices keep them."""
    if options.limit and options.sample:
        raise OptionError("--limit prices a greedy choice. Use --explore in place of --sample.")
    if options.limit and options.policy_of:
        raise OptionError("--limit needs one policy for all agents. Leave out --policy-of.")
    return [Limit.parse(text) for text in options.limit]


def meet_limits(
    problem: Problem,
    fitted: Stack | Values,
    limits: Sequence[Limit],
    *,
    explore: float = 0.0,
    depth: int | None = None,
    reading: ReadOptions | None = None,
    strict: bool = True,
) -> Subpolicy:
    """The best policy that stays inside the limits by their expected errors. `fitted` is for the reward.

    With `depth` it is rules. If no policy can meet the limits, that is an error when `strict`; a
    stage, which has fewer users to tell by, takes the policy that comes nearest.
    """
    rows = problem.rows
    if depth is not None and rows.has_many_options:
        raise OptionError(
            f"rules can keep to a --limit only among at most {MOST_PERSONALISED} actions, and with no "
            "action table. Use auto, linear or trees."
        )
    with one_thread():
        steps = steps_of(rows.episodes, None, problem.gamma, None, rows.seed)
        meter = Meter(rows, Study(steps, options=reading), limits, explore)
        costs = [_predicted_cost(problem, meter, limit) for limit in limits]
        values = _without_ties(problem, Predicted.of(rows, fitted))
        pricing = Pricing(Market(rows, values, costs, Predicted.of(rows, problem.untried)), meter)
        spending = pricing.solve()
        if strict:
            _check_feasible(pricing)
        if problem.looks_ahead:
            pricing, spending = _best_replanned(problem, pricing, spending)
        plan = spending.plan
        if depth is not None:
            assert isinstance(fitted, Stack)
            plan = rules_within(_of_rules(problem, fitted, pricing.market, depth), meter)
    return as_subpolicy(plan, rows, explore)


def _best_replanned(
    problem: Problem, pricing: Pricing, spending: Spending
) -> tuple[Pricing, Spending]:
    """Plan again for a future in which the prices are paid. Plans are noisy, so the best is kept."""
    meter, rounds = pricing.meter, [(pricing, spending)]
    for _ in range(_REPLANS):
        # A prohibitive price would drown the reward in the noise of the cost.
        if not (prices := _prices_of(spending)).any() or not pricing.caps.all():
            break
        pricing = Pricing(_replanned(problem, pricing.market, meter, prices), meter)
        rounds.append((pricing, spending := pricing.solve()))
        if np.allclose(_prices_of(spending), prices, rtol=0.15, atol=0):
            break
    inside = [each for each in rounds if (each[1].excess <= 0).all()] or rounds
    return max(inside, key=lambda each: meter.value(each[1].plan))


def _prices_of(spending: Spending) -> Column:
    return np.asarray(sum(share * greedy.prices for share, greedy in spending.plan))


def _logged_cost(problem: Problem, meter: Meter, limit: Limit) -> Column:
    """For each row, what it used up of the limit."""
    episodes = problem.rows.episodes
    if (table := meter.by_label(limit)) is not None:
        # Each decision adds to what a share allows.
        allowance = limit.bound if limit.label is not None and not limit.relative else 0
        return np.asarray(limit.sign * (table[episodes.action] - allowance))
    meter.study.models.outcome(meter.study.outcome_name(limit.name))  # Refuses an unknown name.
    return np.asarray(
        limit.sign * episodes.outcomes.get(limit.name, episodes.sign * problem.reward)
    )


def _predicted_cost(problem: Problem, meter: Meter, limit: Limit) -> Predicted:
    rows = problem.rows
    # A new action's cost can only be told from its features.
    is_described = rows.coding.catalogue is not None and limit.label is None
    if (table := meter.by_label(limit)) is not None and not is_described:
        return Predicted.of(rows, rows.constant(limit.sign * table))
    return combined([(-1, _predicted(problem, -_logged_cost(problem, meter, limit)))])


def _predicted(problem: Problem, outcome: Column) -> Predicted:
    has_table = problem.rows.coding.catalogue is not None
    fitted = fit_catalogue(problem, outcome)[0] if has_table else problem.fit(outcome)
    return Predicted.of(problem.rows, fitted)


def _without_ties(problem: Problem, values: Predicted) -> Predicted:
    """With a trace of a linear model, so that rows of equal value are ranked, and not drawn at random."""
    rows = problem.rows
    if not problem.kinds or not rows.x.shape[1] or rows.has_many_options:
        return values
    x, reward = rows.x[: len(rows)], np.nan_to_num(problem.reward)
    taken = (rows.action[:, None] == np.arange(rows.options)) / np.maximum(rows.counts, 1)
    left = reward - fit_ridge(x, reward, rows.weight).predict(x)[:, 0]
    effects = fit_ridge(x, taken * left[:, None], rows.weight, penalty=float(len(rows)))
    trace = Predicted.of(rows, effects.reading(rows.lookups))
    size = trace.at.std(axis=0).max()
    stake = np.ptp(values.at, axis=1).mean()
    return combined([(1, values), (_TIE_BREAK * stake / size if size else 0, trace)])


def _replanned(problem: Problem, market: Market, meter: Meter, prices: Column) -> Market:
    """With values of a future in which these prices are paid. The present step's are added back."""
    charges = zip(prices, meter.limits, strict=True)
    priced = problem.reward - sum(p * _logged_cost(problem, meter, x) for p, x in charges if p)
    values = _without_ties(problem, _predicted(problem, priced))
    return replace(market, values=combined([(1, values), *zip(prices, market.costs, strict=True)]))


def _of_rules(problem: Problem, stack: Stack, market: Market, depth: int) -> RuleMarket:
    rows, stake = problem.rows, np.ptp(market.values.at, axis=1).max()
    values = (market.values.at - 2 * stake * market.untried.at)[: len(rows)]
    parts = rows, market.values, market.costs, market.untried, Grower(rows, depth)
    return RuleMarket(*parts, *corrected(problem, stack, values))


def _check_feasible(pricing: Pricing) -> None:
    """Refuse limits that are beyond every policy by more than the log's noise."""
    excess, error = (
        np.array([getattr(x, name) for x in pricing.tried]) for name in ("excess", "error")
    )
    meter = pricing.meter
    is_noisy = [not meter.is_known(limit) for limit in meter.limits]
    if not pricing.mixture(excess - 2 * error * is_noisy).shortfall.any():
        return
    shortfalls = pricing.mixture(excess).shortfall
    asked = " and ".join(repr(limit.text) for limit in meter.limits)
    nearest = " ".join(
        f"--limit {shlex.quote(_loosened(limit, shortfall))}"
        for limit, shortfall in zip(meter.limits, shortfalls, strict=True)
    )
    raise OptionError(
        f"No policy can meet {asked}{' together' * (len(meter.limits) > 1)}"
        + (f" with --explore {meter.explore:g}, which counts too" if meter.explore else "")
        + f". The nearest that can be met is {nearest}."
    )


def _loosened(limit: Limit, by: float) -> str:
    if not by:
        return limit.text
    outward = limit.sign * limit.bound + by
    unit = 10.0 ** (math.floor(math.log10(max(abs(outward), 1e-3 * by))) - 2)
    bound = limit.sign * math.ceil(outward / unit - 1e-3) * unit + 0.0
    level = f"logged{bound:+.6g}" if limit.relative else f"{bound:.6g}"
    return f"{limit.name}{'<=' if limit.sign > 0 else '>='}{level}"
