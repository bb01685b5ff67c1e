"""What holds for a log as a whole, so that its parts can be assembled apart."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from backtrail.episodes import ActionTable, Column
from backtrail.logs.ingest.actions import action_space, by_label
from backtrail.logs.ingest.inputs import Request
from backtrail.logs.ingest.names import fold, match, some
from backtrail.logs.ingest.ordering import goes_by_time
from backtrail.logs.ingest.plan import Plan
from backtrail.logs.ingest.reward_table import RewardTable, read_reward_table
from backtrail.logs.ingest.roles import UNIFORM, flag
from backtrail.logs.ingest.survey import Survey
from backtrail.logs.ingest.time_units import (
    doubts_on_dates,
    doubts_on_numbers,
    in_ticks,
    seconds_per_tick,
)
from backtrail.spec import Actions, DiscreteActions, Feature, LogError, LogSpec, OptionError, spell
from backtrail.storage import natural_order

_NOTES = {
    "repeated_rows": "{:,} rows repeat another exactly, in key, time and all else, and count once.",
    "repeated_steps": "{:,} steps were recorded more than once, and count once.",
    "repeated_episodes": "{:,} episodes were recorded more than once, and count once.",
    "tied_rows": "{:,} rows have the same key and time as a different row, and keep file order.",
    "gaps": (
        "There are {:,} gaps, where a row's next observation is not the observation of the row "
        "after it: steps are missing from the log. Targets use the logged next observation."
    ),
    "lone": "{:,} rows hold an observation with no decision before it, and are left out.",
    "paid_last": (
        "{:,} rows that are marked is_last have a reward, which is not counted: in RLDS such a row "
        "holds only the final observation. If they are decisions, give --truncated is_last."
    ),
    "pending": "{:,} decisions are left out, since their reward window is still open.",
    "uncredited": "{:,} outcomes belong to no decision, or fall outside its window, and are not counted.",
    "clipped": "{:,} actions lay beyond their bounds, and were clipped to them.",
}


@dataclass(frozen=True, kw_only=True)
class Facts:
    """Durations and `now` are in the time column's own units."""

    plan: Plan
    spec: LogSpec
    action_table: ActionTable | None
    ends: Literal["terminated", "truncated", "open"]
    """What a last row without a flag is, unless `idle` says that it has terminated."""
    by_time: bool
    has_propensity: bool
    has_next: bool
    now: float
    idle: float | None
    window: float | None
    gamma_per: float | None
    reward_table: RewardTable | None
    on_offer: int | None
    """Among how many actions the log drew uniformly, where that was not all of the table's."""
    action_costs: Column | None
    """For each label."""
    source_names: tuple[str, ...]
    warnings: tuple[str, ...]

    def notes(self, tally: Counter[str]) -> list[str]:
        """All warnings, given what assembling every part has counted."""
        counts = Counter(tally)
        if self.reward_table:
            counts["uncredited"] = self.reward_table.table.num_rows - tally["credited"]
        counted = [note.format(counts[name]) for name, note in _NOTES.items() if counts[name]]
        return [*self.warnings, *counted]


def settle(request: Request, plan: Plan, survey: Survey) -> Facts:
    if not (survey.decisions or plan.column("step_type")):
        raise LogError(f"{plan.profile.where}: no row holds a decision.")
    options, warnings = plan.options, list(plan.warnings)
    spec = LogSpec(
        features=surveyed_features(plan, survey), actions=action_space(plan, survey, warnings)
    )
    warnings += near_twins(spec)
    action_table = _described(plan, spec, survey, warnings)
    on_offer = _on_offer(plan, survey, len(action_table), warnings) if action_table else None
    rewards = read_reward_table(request, plan)
    warnings += rewards.warnings if rewards else ()
    propensity = plan.column("propensity") or plan.column("log_propensity")
    with_propensity = survey.decisions - survey.without_propensity if propensity else 0
    if with_propensity and "propensity" in plan.stated:
        warnings.append(
            f"{with_propensity:,} of {survey.decisions:,} rows have a logged {propensity!r}, which "
            "stands in place of the probabilities that you state. If that column holds something "
            "else, name it in --ignore."
        )
    elif 0 < with_propensity < survey.decisions:
        warnings.append(
            f"{survey.without_propensity:,} of {survey.decisions:,} rows have no {propensity!r}. "
            "It is estimated for those, and the other rows keep theirs."
        )
    if time := plan.column("time"):
        where = f"{plan.profile.where}: column {time!r}"
        measures = bool(options.idle or options.reward_window or options.gamma_per)
        warnings += (
            doubts_on_dates(where, survey.latest)
            if plan.has_clock
            else doubts_on_numbers(where, survey.earliest, survey.latest, measures, plan.settings)
        )
    tick = seconds_per_tick(survey.latest, plan.has_clock, plan.settings)
    idle, window, gamma_per = (
        in_ticks(value, flag(name), tick, plan.has_clock)
        if (value := getattr(options, name))
        else None
        for name in ("idle", "reward_window", "gamma_per")
    )
    now = max(survey.latest, rewards.latest) if rewards else survey.latest
    if plan.now is not None and tick is not None:
        now = plan.now if plan.has_clock else plan.now * 1e-6 / tick
    if plan.is_bandit and survey.has_next and options.ends == "auto":
        warnings.append(
            "The rows have next observations, but no key, end flag or discount, so each is read as "
            "an episode that ends there. If what follows counts, give --ends truncated or --terminated."
        )
    can_continue = bool(plan.column("terminated") or survey.has_next or idle) and not plan.is_bandit
    return Facts(
        plan=plan,
        spec=spec,
        action_table=action_table,
        ends=options.ends if options.ends != "auto" else "open" if can_continue else "terminated",
        by_time=goes_by_time(plan, survey),
        has_propensity=bool(with_propensity) or "propensity" in plan.stated,
        has_next=(survey.has_next or window is not None) and not options.ignore_final_observation,
        now=now,
        idle=idle,
        window=window,
        gamma_per=gamma_per,
        reward_table=rewards,
        on_offer=on_offer,
        action_costs=_action_costs(request, plan, spec.actions),
        source_names=_source_names(plan, survey),
        warnings=tuple(warnings),
    )


def _described(
    plan: Plan, spec: LogSpec, survey: Survey, warnings: list[str]
) -> ActionTable | None:
    if not plan.catalogue.table or not isinstance(spec.actions, DiscreteActions):
        return None
    table, labels = plan.catalogue.table, spec.actions.labels
    taken = survey.entries[0].values or ()
    lacking = [labels[place] for place in np.flatnonzero(table.places(labels) < 0)]
    where = f"{plan.profile.where}: column {plan.options.action[0]!r}"
    never_taken = np.setdiff1d(np.arange(len(table)), table.places([*taken])) if lacking else ()
    look_alikes = {_bare(table.labels[place]): table.labels[place] for place in never_taken}
    if misspelled := [label for label in lacking if _bare(label) in look_alikes]:
        raise LogError(
            f"{where} has {misspelled[0]!r}, and the action table has "
            f"{look_alikes[_bare(misspelled[0])]!r}. Write them alike in both: case and spaces "
            "count, and so do leading zeros, which a spreadsheet drops."
        )
    if lacking and not plan.profile.action_tables and (table.places([*taken]) < 0).all():
        raise LogError(
            f"{where} has none of the action table's actions. The logs have "
            f"{some(map(repr, lacking), 3)}, and the table has {some(map(repr, table.labels), 3)}. "
            "Write them alike in both."
        )
    if lacking:
        warnings.append(
            f"{where} has actions that the action table lacks: {some(map(repr, lacking))}. "
            "Their rows are kept, but nothing describes them and a policy never chooses them. Add "
            "them to the table if they are still on offer."
        )
    if shared := [x.name for x in spec.features if match(x.name, table.columns)]:
        warnings.append(
            f"The logs and the action table both have {some(map(repr, shared))}. If in the logs that "
            "describes the action taken, it was not known before the choice: name it in --ignore, "
            "which leaves the table's column as it is."
        )
    warnings += near_twins(LogSpec(features=table.features, actions=DiscreteActions(labels=())))
    return table.describing(labels)


def _bare(label: object) -> str:
    return spell(label).strip().casefold().lstrip("0")


def _on_offer(plan: Plan, survey: Survey, actions: int, warnings: list[str]) -> int | None:
    """A table may have gained actions since the log was drawn. Then too many were never taken."""
    if plan.stated.get("propensity") != UNIFORM or survey.allowed or survey.mask_widths:
        return None
    taken, sizes = len(survey.entries[0].values or ()), np.arange(1, actions + 1)
    expected = sizes * (1 - (1 - 1 / sizes) ** survey.decisions)
    by_chance = actions - expected[-1]
    if actions - taken <= by_chance + 4 * np.sqrt(by_chance):
        return None
    count = int(np.abs(expected - taken).argmin()) + 1
    warnings.append(
        f"The log has {taken:,} of the {actions:,} actions, so the others were hardly on offer, and "
        f"--propensity uniform is taken to mean 1 in {count:,}. If that is wrong, name a column of "
        "propensities, or of the actions on offer with --allowed."
    )
    return count


def near_twins(spec: LogSpec) -> Iterator[str]:
    """Warnings on labels and categories that differ in no more than case, spacing or a full stop."""
    texts = {f"The feature {feature.name!r}": feature.categories for feature in spec.features}
    texts["The action"] = tuple(
        x for x in getattr(spec.actions, "labels", ()) if isinstance(x, str)
    )
    for subject, spellings in texts.items():
        plain: dict[str, str] = {}
        for text in spellings if len(spellings) <= 1000 else ():
            twin = plain.setdefault(fold(text[:200]).rstrip(".") + text[200:], text)
            if twin != text and len(text) > 1:
                yield f"{subject} has both {twin[:60]!r} and {text[:60]!r}, which count as different."
                break


def _action_costs(request: Request, plan: Plan, actions: Actions) -> Column | None:
    if not plan.options.action_cost:
        return None
    if not isinstance(actions, DiscreteActions):
        raise OptionError(
            f"--action-cost needs discrete actions, and these are {actions.kind}. Name a column "
            "with --cost instead."
        )
    option = "--action-cost" if request.options.action_cost else None
    return by_label(plan.options.action_cost, actions, plan, option)


def _source_names(plan: Plan, survey: Survey) -> tuple[str, ...]:
    names = survey.sources or set(plan.profile.source_of_input().values())
    return tuple(sorted(names, key=natural_order)) if len(names) > 1 else ()


def surveyed_features(plan: Plan, survey: Survey) -> tuple[Feature, ...]:
    features = []
    for feature in (wanted.feature for wanted in plan.features):
        met = survey.categories.get(feature.name, set()).difference(feature.categories)
        features.append(
            feature.model_copy(update={"categories": (*feature.categories, *sorted(met))})
        )
    return tuple(features)
