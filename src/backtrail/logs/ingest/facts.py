"""What holds for a log as a whole, so that its parts can be assembled apart."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal

from backtrail.logs.ingest.actions import action_space
from backtrail.logs.ingest.inputs import Request
from backtrail.logs.ingest.ordering import goes_by_time
from backtrail.logs.ingest.outcomes import Outcomes, read_outcomes
from backtrail.logs.ingest.plan import Plan
from backtrail.logs.ingest.roles import flag
from backtrail.logs.ingest.survey import Survey
from backtrail.logs.ingest.times import in_ticks, seconds_per_tick
from backtrail.spec import Feature, LogError, LogSpec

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
    "pending": "{:,} decisions are left out, since their reward window is still open.",
    "uncredited": "{:,} outcomes belong to no decision, or fall outside its window, and are not counted.",
    "clipped": "{:,} actions lay beyond their bounds, and were clipped to them.",
}


@dataclass(frozen=True, kw_only=True)
class Facts:
    """Durations and `now` are in the time column's own units."""

    plan: Plan
    spec: LogSpec
    ends: Literal["terminated", "truncated", "open"]
    """What a last row without a flag is, unless `idle` says that it has terminated."""
    by_time: bool
    has_propensity: bool
    has_next: bool
    now: float
    idle: float | None
    window: float | None
    gamma_per: float | None
    outcomes: Outcomes | None
    warnings: tuple[str, ...]

    def notes(self, tally: Counter[str]) -> list[str]:
        """All warnings, given what assembling every part has counted."""
        counts = Counter(tally)
        if self.outcomes:
            counts["uncredited"] = self.outcomes.table.num_rows - tally["credited"]
        counted = [note.format(counts[name]) for name, note in _NOTES.items() if counts[name]]
        return [*self.warnings, *counted]


def settle(request: Request, plan: Plan, survey: Survey) -> Facts:
    if not (survey.decisions or plan.column("step_type")):
        raise LogError(f"{plan.profile.where}: no row holds a decision.")
    options, warnings = plan.options, list(plan.warnings)
    spec = LogSpec(
        features=surveyed_features(plan, survey), actions=action_space(plan, survey, warnings)
    )
    outcomes = read_outcomes(request, plan)
    warnings += outcomes.warnings if outcomes else ()
    propensity = plan.column("propensity") or plan.column("log_propensity")
    if 0 < survey.without_propensity < survey.decisions:
        warnings.append(
            f"{survey.without_propensity:,} of {survey.decisions:,} rows have no {propensity!r}, so "
            "the log is read as having no propensities. Fill them in, or remove those rows."
        )
    tick = seconds_per_tick(survey.latest, plan.has_clock, plan.settings)
    idle, window, gamma_per = (
        in_ticks(value, flag(name), tick, plan.has_clock)
        if (value := getattr(options, name))
        else None
        for name in ("idle", "reward_window", "gamma_per")
    )
    now = max(survey.latest, outcomes.latest) if outcomes else survey.latest
    if plan.now is not None and tick is not None:
        now = plan.now if plan.has_clock else plan.now * 1e-6 / tick
    can_continue = bool(plan.column("terminated") or survey.has_next or idle) and not plan.is_bandit
    return Facts(
        plan=plan,
        spec=spec,
        ends=options.ends if options.ends != "auto" else "open" if can_continue else "terminated",
        by_time=goes_by_time(plan, survey),
        has_propensity=bool(propensity) and not survey.without_propensity,
        has_next=(survey.has_next or window is not None) and not options.ignore_final_observation,
        now=now,
        idle=idle,
        window=window,
        gamma_per=gamma_per,
        outcomes=outcomes,
        warnings=tuple(warnings),
    )


def surveyed_features(plan: Plan, survey: Survey) -> tuple[Feature, ...]:
    features = []
    for feature in (wanted.feature for wanted in plan.features):
        met = survey.categories.get(feature.name, set()).difference(feature.categories)
        features.append(
            feature.model_copy(update={"categories": (*feature.categories, *sorted(met))})
        )
    return tuple(features)
