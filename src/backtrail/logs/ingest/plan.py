"""Every decision about how to read a log, made once from its profile."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

from backtrail.episodes import Column
from backtrail.logs.ingest.action_plan import ActionPlan, plan_actions
from backtrail.logs.ingest.catalogue import Catalogue, plan_catalogue, scan_action_table
from backtrail.logs.ingest.episode_rows import STEP
from backtrail.logs.ingest.feature_plan import FeaturePlan, plan_features
from backtrail.logs.ingest.inputs import PLAIN_FORMATS, Request
from backtrail.logs.ingest.names import fold, some
from backtrail.logs.ingest.profile import Profile
from backtrail.logs.ingest.roles import (
    COST,
    NONE,
    ROLES,
    flag,
    names_in,
    resolve_roles,
    stated_options,
    step_flags,
)
from backtrail.spec import Label, LogError, OptionError, ReadOptions
from backtrail.tables.format import IDENTITY, OBSERVATION_ONLY
from backtrail.tables.options import TableOptions

ROW_BITS = 40
"""A row's origin is one integer: the number of its input, and then its position there."""
_MOST_AUDITED = 32


@dataclass(frozen=True, kw_only=True)
class Plan:
    options: ReadOptions
    stated: dict[str, Any]
    """The options that are true of this log alone: stated chances, and `propensity_of`."""
    step_flags: list[str]
    """RLDS's `is_first` and `is_last`, where the last step holds only the final observation."""
    settings: TableOptions
    profile: Profile
    features: tuple[FeaturePlan, ...]
    actions: ActionPlan
    catalogue: Catalogue
    expected_labels: tuple[Label, ...]
    """A policy's, in the order in which its masks list them."""
    now: int | None
    warnings: tuple[str, ...]

    def columns(self, role: str) -> list[str]:
        """The columns that have a role. There are none if it was switched off."""
        return self._columns[role]

    def column(self, role: str) -> str | None:
        return next(iter(self._columns[role]), None)

    @cached_property
    def _columns(self) -> dict[str, list[str]]:
        leaves = self.profile.names.leaves
        found = {role: leaves(*names_in(getattr(self.options, role))) for role in ROLES}
        return found | ({"reward": []} if self.options.rewards else {})

    @property
    def joined_outcomes(self) -> list[str]:
        """The outcomes that are to be found in the table of rewards."""
        named = [name for name in self.options.outcomes if name != NONE]
        return [name for name in named if not self.profile.names.leaves(name)]

    @cached_property
    def audited(self) -> list[str]:
        """Unused columns of a table, in which the audit may find a user, a date or a weight."""
        columns = self.profile.columns
        names = [x for x in self.unused if columns[x].kind in ("number", "time", "text")]
        return names[:_MOST_AUDITED] if set(self.profile.formats) <= set(PLAIN_FORMATS) else []

    @cached_property
    def unused(self) -> list[str]:
        """Columns that are not read, but still tell two rows apart."""
        read = {name for role in ROLES if role != "ignore" for name in self.columns(role)}
        read -= set(self.columns("features")) - {plan.column for plan in self.features}
        others = self.profile.columns.keys() - read - self.profile.partitions
        return sorted(x for x in others if not x.startswith(("__", "Unnamed: ")))

    @property
    def keyed(self) -> bool:
        return bool(self.columns("episode"))

    @property
    def is_ragged(self) -> bool:
        """Agents may differ in the sizes of their features and actions."""
        return bool(self.column("agent"))

    @property
    def per_file(self) -> bool:
        """Whether episodes of different files are different, whatever their keys."""
        return bool(self.profile.roles.get("episode_per_file"))

    @property
    def is_bandit(self) -> bool:
        roles = ("episode", "terminated", "truncated", "step_type")
        marks = {OBSERVATION_ONLY, IDENTITY, STEP} & self.profile.columns.keys()
        return not (marks or any(map(self.columns, roles)) or self.ends_by_discount)

    @property
    def ends_by_discount(self) -> bool:
        """Rows of whole transitions need no end flag, since a discount of 0 says the same."""
        has_flag = self.column("terminated") or self.column("step_type")
        return bool(self.column("discount") and self.column("next_features") and not has_flag)

    @property
    def has_clock(self) -> bool:
        """Whether the time column holds dates, rather than numbers."""
        if (name := self.column("time")) is None:
            return False
        found = self.profile.columns[name]
        is_numeric = found.seen["number"] > found.seen["date"] + found.seen["prose"]
        is_numeric |= not found.types & {"text", "time"}
        return "time" in found.types or self.settings.date_format is not None or not is_numeric

    def is_mask(self, role: str) -> bool:
        """Whether allowed actions are one flag for each label, rather than a list of labels."""
        if len(names := self.columns(role)) != 1:
            return False
        found = self.profile.columns[names[0]]
        if found.kind != "list" or "text" in found.types or found.seen["not_bits"]:
            return False
        if found.types == {"boolean"}:
            return True
        numbered = not any(part.type in ("string", "bool") for part in self.actions.parts)
        one_width = len(found.widths) == 1 and max(found.widths) > 1
        return bool(
            found.seen["repeats"] or (one_width and (not numbered or "mask" in fold(names[0])))
        )

    def refuse(self, origins: Column, column: str, problem: str, fix: str = "") -> NoReturn:
        """Name the first of the faulty rows."""
        source, row = divmod(int(origins.min()), 2**ROW_BITS)
        more = f" ({len(origins) - 1:,} more rows like it)" if len(origins) > 1 else ""
        raise LogError(
            f"{self.profile.locate(source, row, column)}: {problem}{more}. {fix}".strip()
        )


def make_plan(request: Request, profile: Profile) -> Plan:
    only_features = request.only_features
    if not profile.rows:
        raise LogError(f"There are no rows in {', '.join(profile.empty[:5]) or 'the logs'}.")
    warnings = list(dict.fromkeys(profile.warnings))
    if len(warnings) > 20:
        warnings[20:] = [f"There are {len(warnings) - 20:,} more warnings about single files."]
    if profile.empty:
        warnings.append(f"Skipped as empty: {some(profile.empty, 5)}.")
    request, for_table, given = scan_action_table(request, profile)
    options = resolve_roles(request, profile, warnings, only_features)
    key = request.action_name or next(iter(options.action), "action")
    catalogue = plan_catalogue(for_table, key, profile, given, warnings)
    features = plan_features(request, options, profile, warnings)
    settings = TableOptions.of(options, strict=False)
    if only_features:
        # A few rows cannot show that all cells share a mark, so only the known ones count.
        settings = settings.replace(units=settings.units or ())
    else:
        options = _with_habits(options, features, profile)
        settings = settings.replace(units=None)
        warnings += _mixed_marks(options, profile)
    has_action = profile.names.leaves(*options.action)
    plan = Plan(
        options=options,
        stated=stated_options(request.options, profile),
        step_flags=[] if request.options.truncated else step_flags(profile.names),
        settings=settings,
        profile=profile,
        features=features,
        actions=plan_actions(request, options, profile, catalogue)
        if has_action
        else ActionPlan((), ()),
        catalogue=catalogue,
        expected_labels=getattr(request.spec.actions, "labels", ()) if request.spec else (),
        now=request.now,
        warnings=tuple(warnings),
    )
    if not only_features:
        _check_needs(plan)
    return plan


def _with_habits(
    options: ReadOptions, features: Sequence[FeaturePlan], profile: Profile
) -> ReadOptions:
    """Add what a policy must know of this log's spelling, to read single rows as it was read."""
    numbers = [x.column for x in features if x.feature.kind == "number"] + [options.reward or ""]
    habits: dict[str, Any] = {}
    if units := {profile.columns[x].unit for x in numbers if x in profile.columns} - {""}:
        habits["units"] = sorted(units)
    if any("," in marks for marks in profile.decimals.values()):
        habits["decimal_commas_seen"] = True
    return options.replace(read_option=options.read_option | habits) if habits else options


def _mixed_marks(options: ReadOptions, profile: Profile) -> list[str]:
    names = profile.names.leaves(*options.features, *options.outcomes, options.reward or "")
    return [
        f"The column {name!r} mixes {' and '.join(sorted(marks))}, which are read as one currency."
        for name in names
        if len(marks := profile.columns[name].marks - {"%"}) > 1
    ]


def _check_needs(plan: Plan) -> None:
    options = plan.options
    for option in ("idle", "gamma_per", "reward_window"):
        if getattr(options, option) and not plan.column("time"):
            raise OptionError(f"{flag(option)} needs a time column. Name it with --time.")
    for option in ("reward_window", "reward_time"):
        if getattr(options, option) and not options.rewards:
            raise OptionError(f"{flag(option)} is about a second table. Name it with --rewards.")
    for role in (
        "time",
        "reward",
        "terminated",
        "truncated",
        "propensity",
        "agent",
        "cost",
        "weight",
    ):
        if len(names := plan.columns(role)) > 1:
            raise LogError(f"{flag(role)} takes one column, not several: {', '.join(names)}.")
    if "propensity" in plan.stated and "propensity_of" in plan.stated:
        raise OptionError(
            "--propensity-of is about a column, so it cannot go with probabilities that you state."
        )
    has_column = plan.column("propensity") or plan.column("log_propensity")
    if "propensity_of" in plan.stated and not (has_column or plan.profile.by_policy):
        raise OptionError("--propensity-of needs a column of chances. Name it with --propensity.")
    has_cost = options.action_cost or plan.column("cost")
    if has_cost and COST in options.outcomes and plan.column("cost") != COST:
        raise OptionError(
            f"The actions' cost is the outcome {COST!r}, so no other may have that name."
        )
