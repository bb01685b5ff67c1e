"""The chance of each action taken: as logged, turned round, or as the user states it."""

import math
from typing import Any

import numpy as np

from backtrail.episodes import Allowed, Column
from backtrail.logs.ingest.actions import Origins, by_label, label_place
from backtrail.logs.ingest.facts import Facts
from backtrail.logs.ingest.plan import ROW_BITS, Plan
from backtrail.logs.ingest.roles import UNIFORM
from backtrail.spec import Actions, DiscreteActions, OptionError
from backtrail.spec.units import parse_by_label

_ROUNDING = 0.021
"""How far stated chances may be from adding up to 1, as 0.33 three times is."""


def propensities(
    logged: Column | None,
    action: Column,
    allowed: Allowed | None,
    origins: Origins,
    facts: Facts,
) -> Column:
    """NaN where there is none. What the user states never changes what a policy wrote."""
    actions, plan = facts.spec.actions, facts.plan
    chances = np.full(len(action), np.nan) if logged is None else logged
    if plan.stated:
        inputs = origins(slice(None)) >> ROW_BITS
        is_users = ~np.isin(inputs, list(plan.profile.by_policy))
    if "propensity_of" in plan.stated:
        is_other = action != _place_of_label(plan.stated["propensity_of"], actions, plan)
        chances = np.where(is_users & is_other, 1 - chances, chances)
    if logged is not None:
        chances = _checked(chances, logged, origins, actions, plan)
    if "propensity" in plan.stated:
        stated = _stated(plan.stated["propensity"], action, allowed, actions, plan)
        stated = np.full(len(action), 1 / facts.on_offer) if facts.on_offer else stated
        chances = np.where(is_users & np.isnan(chances), stated, chances)
        if (impossible := chances == 0).any():
            problem = "this action was taken, but --propensity gives it no chance"
            plan.refuse(origins(impossible), plan.actions.parts[0].column, problem)
    return chances


def _place_of_label(label: Any, actions: Actions, plan: Plan) -> int:
    if not isinstance(actions, DiscreteActions) or actions.size > 2:
        raise OptionError(
            "--propensity-of needs exactly two actions. With more, log the chance of the one taken."
        )
    return label_place(label, actions, plan, "--propensity-of")


def _stated(
    text: str, action: Column, allowed: Allowed | None, actions: Actions, plan: Plan
) -> Column:
    """Where only some actions were allowed, those share the whole chance."""
    if not isinstance(actions, DiscreteActions):
        return np.full(len(action), _uniform_density(text, actions))
    chances = np.ones(actions.size)
    if text != UNIFORM:
        stated = parse_by_label(text)
        total = sum(stated.values())
        if abs(total - 1) > _ROUNDING or min(stated.values()) < 0:
            raise OptionError(
                f"The chances in --propensity must lie in 0..1 and add up to 1, not to {total:g}."
            )
        chances = by_label(stated, actions, plan, "--propensity")
        if allowed is None:
            return np.asarray(chances[action] / total)
    on_offer = chances.sum() if allowed is None else allowed @ chances
    return np.asarray(chances[action] / np.maximum(on_offer, 1e-300))


def _uniform_density(text: str, actions: Actions) -> float:
    if text != UNIFORM:
        raise OptionError(
            f"Chances by label need discrete actions, and these are {actions.kind}. Give "
            "--action-kind discrete, or --propensity uniform."
        )
    volume = 1.0
    for space in getattr(actions, "spaces", [actions]):
        is_discrete = space.kind == "discrete"
        volume *= space.size if is_discrete else np.subtract(space.high, space.low).prod()
    if not volume:
        raise OptionError("--propensity uniform needs a range of actions. Give --action-bounds.")
    return 1 / volume


def _checked(
    chances: Column, logged: Column, origins: Origins, actions: Actions, plan: Plan
) -> Column:
    is_density = any(space.kind == "continuous" for space in getattr(actions, "spaces", [actions]))
    bad = (chances <= 0) | (np.isinf(chances) if is_density else chances > 1 + 1e-6)
    if bad.any():
        _refuse(origins(bad), logged[bad], is_density, plan)
    if plan.actions.outside == "rescale":
        # A density is per unit of action, and the unit has changed.
        return chances / math.prod((entry.high - entry.low) / 2 for entry in plan.actions.entries)
    return chances if is_density else np.minimum(chances, 1)


def _refuse(origins: Column, values: Column, is_density: bool, plan: Plan) -> None:
    value, name = values[origins.argmin()], plan.column("propensity")
    if name is None:
        problem = f"{np.log(value):g} is above 0, so it is not the log of a probability"
        fix = "For plain probabilities, give --propensity."
        plan.refuse(origins, plan.columns("log_propensity")[0], problem, fix)
    problem = f"{value:g} is not " + ("a density above 0" if is_density else "in (0, 1]")
    if "propensity_of" in plan.stated and 0 <= value <= 1:
        problem = f"{value:g} leaves no chance for the action that was taken"
    fix = (
        "Log the probability of the action taken, or give `--propensity none` to have it estimated."
    )
    if value < 0:
        fix += " For logs of probabilities, give --log-propensity."
    plan.refuse(origins, name, problem, fix)
