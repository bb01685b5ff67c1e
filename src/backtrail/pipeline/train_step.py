"""The train step: check the window, continue the latest policy on it, and note what changed."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from backtrail.evaluation.limits import Limit
from backtrail.evaluation.study import findings_of
from backtrail.logs import Logs
from backtrail.pipeline import learning, window
from backtrail.pipeline.changes import Change, Profile, find_changes, profiles
from backtrail.pipeline.cohorts import last_complete
from backtrail.pipeline.config import Config
from backtrail.pipeline.layout import CLONE, CONFIG, RUNS, work_folder
from backtrail.pipeline.live import read_promotions, whole_policy
from backtrail.pipeline.rows import PERIOD, Part, rows_folder
from backtrail.pipeline.sources import absent_columns
from backtrail.pipeline.steps import Skip, StepContext, result_of
from backtrail.policy import Policy
from backtrail.spec import (
    LogSpec,
    OptionError,
    PolicyError,
    ReadOptions,
    TrainOptions,
    parse_duration,
)
from backtrail.storage import Location

STATE: dict[str, Any] = {
    "latest": None,  # The latest trained run,
    "first": None,  # and the one at which its weights began.
    "design": {},
    "global_step": 0,
    "profile": None,
    "shares": {},  # For each share that was ever held out, the last period trained on under it.
    "rewards": {},  # By period, to see which are still coming in.
    "line": {},
}


@dataclass(frozen=True)
class TrainStep:
    project: Path
    config: Config
    options: TrainOptions
    objects: Mapping[str, Any]
    windows: window.Windows
    held_out: float
    progress: bool

    def __call__(self, context: StepContext) -> dict[str, Any]:
        state, periods = context.state, self.config.schedule.window_of(context.run)
        ingested = result_of(context, "ingest")
        notes = self._check_periods(periods, ingested["parts"])
        notes += self._check_columns(periods, ingested["parts"], at_first=not state["latest"])
        ancestor = self._ancestor(state, notes)
        logs = self.windows.of(context, ancestor)
        by_period = profiles(logs.blocks(), PERIOD)
        trained_on = window.for_training(logs, self.held_out)
        self._check_size(logs, trained_on, window.spec_of(ancestor))

        # Nothing was frozen before a first window, so stages within it must judge it.
        staged = ancestor is None and self.config.promotion.rule != "always" and not self.held_out
        workspace = work_folder(self.project, context.run) / "training"
        more = {"progress": self.progress, "objects": self.objects, "stages": staged}
        policy = learning.learn(trained_on, self._aimed(trained_on), ancestor, workspace, **more)
        policy = policy.replace(read_options=self._as_delivered(logs, ingested))
        policy.save(context.out / "policy")
        first = state["first"] if ancestor else context.run
        events = self.project / RUNS / "tensorboard" / f"from-run-{first}"
        learning.collect_events(workspace, events)

        changes = self._changes(by_period, state["profile"], logs.options)
        newest, rewards = max(by_period), {p: found["reward"] for p, found in by_period.items()}
        complete = min(last_complete(rewards, state["rewards"]), context.run - self._reward_wait())
        state.update(
            latest=context.run,
            first=first,
            design=learning.design_of(self.config, self.options),
            global_step=state["global_step"] + policy.training["updates"],
            profile=[newest, by_period[newest]],
            rewards=rewards,
            line=self._line(context, first, staged and bool(policy.stages)),
            shares=state["shares"] | {str(self.held_out): periods[-1]},
        )
        files = [part["file"] for part in ingested["parts"] if part["period"] in periods]
        summary = {
            "rows": sum(profile["rows"] for profile in by_period.values()),
            "periods": list(by_period),
            "fingerprint": hashlib.sha256(" ".join(files).encode()).hexdigest()[:16],
            "mean_reward": rewards[newest]["mean"][0],
            "global_step": state["global_step"],
            "algorithm": policy.training.get("chosen", policy.training["algorithm"]),
            "policy_version": policy.version,
        }
        used = {
            f.name for subpolicy in policy.subpolicies.values() for f in subpolicy.spec.features
        }
        watched = {*used, logs.options.reward} - {*self.config.promotion.ignore_changes}
        findings = [finding.message for finding in findings_of(logs)]
        return {
            "summary": summary,
            "warnings": [*notes, *logs.warnings, *findings, *(c.message for c in changes)],
            "unsafe": [c.message for c in changes if c.unsafe and c.column in watched],
            "shares": state["shares"],
            "line": state["line"],
            "complete": complete,
            "metrics": policy.training,
        }

    def _ancestor(self, state: Mapping[str, Any], notes: list[str]) -> Policy | None:
        design = learning.design_of(self.config, self.options)
        if changed := [key for key, value in state["design"].items() if design.get(key) != value]:
            notes.append(f"{', '.join(changed)} changed in the config, so training starts afresh.")
        elif state["latest"]:
            try:
                return learning.load_ancestor(self.project, state["latest"])
            except PolicyError as error:
                notes.append(f"Training starts afresh. {error}")
        return None

    def _aimed(self, logs: Logs) -> TrainOptions:
        options = self.options
        is_relative = any(Limit.parse(text).relative for text in options.limit)
        has_moved = is_relative and read_promotions(self.project).stack
        if has_moved and (clone := whole_policy(self.project, CLONE)):
            return options.replace(limit=learning.limits_from_start(logs, options, clone))
        return options

    def _line(self, context: StepContext, first: int, staged: bool) -> dict[str, Any]:
        """The runs since weights or settings last began anew, each with the last period that it saw."""
        line, periods = context.state["line"], self.config.schedule.window_of(context.run)
        settings = [first, learning.settings_of(self.config, self.held_out)]
        newest = max([periods[-1], *context.state["shares"].values()])
        if line.get("settings") != settings:
            line = {"settings": settings, "began": context.run, "staged": staged, "frozen": []}
        return {**line, "frozen": [*line["frozen"][-len(periods) :], [context.run, newest]]}

    def _reward_wait(self) -> int:
        """The periods for which `reward_window` leaves a decision's reward open."""
        seconds = parse_duration(wait) if (wait := self.config.read.reward_window) else 0
        return round(seconds / self.config.schedule.length.total_seconds())

    def _check_periods(self, periods: range, parts: list[Part]) -> list[str]:
        """Skip a run whose newest period is empty, and name the older ones that are."""
        if not periods:
            raise Skip("With its lag, this run's window lies before the start.")
        filled, schedule = {part["period"] for part in parts}, self.config.schedule
        if periods[-1] not in filled:
            start, end = (schedule.end(periods[-1] + back) for back in (-1, 0))
            raise Skip(
                f"Its newest period, {periods[-1]}, is empty: no rows are dated from "
                f"{start:%Y-%m-%d %H:%M} to {end:%Y-%m-%d %H:%M} UTC."
            )
        missing = ", ".join(str(period) for period in periods if period not in filled)
        return [f"Periods without rows are left out of the window: {missing}."] if missing else []

    def _check_columns(self, periods: range, parts: list[Part], at_first: bool) -> list[str]:
        """A listed column that is not there is at first a typing error, and later a change."""
        columns = window.columns_of(rows_folder(self.project), parts, periods)
        absent = absent_columns(self.config.read, columns)
        if absent and at_first:
            raise OptionError(f"{self.project / CONFIG}: {absent[0]}")
        return absent

    def _check_size(self, logs: Logs, trained_on: Logs, spec: LogSpec | None) -> None:
        present = {feature.name for feature in logs.spec.features}
        if lost := [f.name for f in (spec.features if spec else ()) if f.name not in present]:
            raise Skip(
                f"The column {lost[0]!r} is missing from the whole window. Restore it, or add it to "
                "`ignore` under [logs] to train afresh without it."
            )
        count = window.count_transitions(trained_on, self.options.gamma)
        fewest = self.config.schedule.min_transitions
        if count < fewest:
            raise Skip(
                f"Too few transitions to train on: {count:,}, and min_transitions is {fewest:,}."
            )

    def _as_delivered(self, logs: Logs, ingested: Mapping[str, Any]) -> ReadOptions:
        """What the policy remembers must fit the user's files, not the project's copies."""
        format = ingested["roles"].get("format", logs.options.format)
        rewards = [str(Location(path)) for path in self.windows.reading.rewards]
        return logs.options.replace(extras=self.config.read.extras, format=format, rewards=rewards)

    def _changes(
        self, by_period: Mapping[int, Profile], handed_on: list[Any] | None, roles: ReadOptions
    ) -> list[Change]:
        if self.config.simulation:  # There the policy itself is what changes the data.
            return []
        if len(by_period) == 1 and handed_on:
            by_period = {handed_on[0]: handed_on[1], **by_period}
        return find_changes(by_period, roles.reward or "reward")
