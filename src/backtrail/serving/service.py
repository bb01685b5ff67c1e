"""What the routes do, apart from HTTP. All of it runs on the event loop's one thread."""

import asyncio
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from pydantic_core import to_json

from backtrail.pipeline.live import decision_log, is_project, live_policy
from backtrail.pipeline.user_code import import_for_loading
from backtrail.policy import Policy, as_policy
from backtrail.serving.bodies import parse_act, parse_reward
from backtrail.serving.decision_log import DecisionLog, Ids
from backtrail.serving.errors import Refusal
from backtrail.serving.metrics import Metrics
from backtrail.serving.options import ServeOptions
from backtrail.serving.served import Decided, Served
from backtrail.spec import LogError, PolicyError, ReadOptions, parse_duration

Source = Policy | str | os.PathLike[str]


@dataclass(slots=True)
class _Asked:
    rows: list[dict[str, Any]]
    probabilities: bool
    answer: dict[str, Any] | Exception = field(init=False)


class Service:
    """Serves a policy, or the live policy of a project. `tell` gets a line for each change."""

    def __init__(self, source: Source, options: ServeOptions, tell: Callable[[str], None]) -> None:
        self.options, self._tell = options, tell
        self.project = (
            None if isinstance(source, Policy) or not is_project(source) else Path(source)
        )
        self._live: Path | None = None
        self._load_error: str | None = None
        self._waiting: list[_Asked] = []
        if self.project is not None:
            import_for_loading(self.project)
            if (live := live_policy(self.project)) is None:
                raise PolicyError(
                    f"{source} has no live policy yet. One goes live when `backtrail run` or "
                    "`backtrail promote` promotes it."
                )
            source = self._live = live
        served = self._prepare(source)
        folder = options.log or (self.project and decision_log(self.project))
        self.log = DecisionLog(folder, options.fsync, tell) if folder else None
        self._ids, self._rng = Ids(), np.random.default_rng(options.seed)
        self.metrics = Metrics(lambda: len(self.served.histories))
        self._take_up(served)

    def _prepare(self, source: Source) -> Served:
        actions = ReadOptions(
            actions=self.options.actions, action_bounds=self.options.action_bounds
        )
        policy = as_policy(source, actions)
        served = Served(policy, self.options)
        served.warm_up()
        return served

    def _take_up(self, served: Served) -> None:
        self._number = self.log.register(served.description) if self.log else 0
        self.served = served
        self._decisions = self.metrics.decisions.labels(served.version)
        self.metrics.policy.info({"version": served.version})

    async def act(self, body: bytes) -> dict[str, Any]:
        """Requests that arrive together share one forward pass and one write. None waits for more."""
        asked = _Asked(*parse_act(body, self.options.max_rows, self.served.row_values))
        self._waiting.append(asked)
        await asyncio.sleep(0)
        if self._waiting:
            together, self._waiting = self._waiting, []
            self._answer(together)
        if isinstance(asked.answer, Exception):
            raise asked.answer
        return asked.answer

    def _answer(self, together: list[_Asked]) -> None:
        try:
            rows = [row for asked in together for row in asked.rows]
            answers = iter(self._decide(rows, any(asked.probabilities for asked in together)))
        except Exception as error:
            for asked in together:
                # A bad row is found before anything is decided, and spoils only its own request.
                if isinstance(error, LogError) and len(together) > 1:
                    self._answer([asked])
                else:
                    asked.answer = error
            return
        for asked in together:
            decisions = list(islice(answers, len(asked.rows)))
            for decision in () if asked.probabilities else decisions:
                decision.pop("probabilities", None)
            asked.answer = {"decisions": decisions, "version": self.served.version}

    def _decide(self, rows: list[dict[str, Any]], probabilities: bool) -> list[dict[str, Any]]:
        served = self.served
        self._trim()
        decided = served.decide(rows, probabilities, self._rng)
        for answer, decision in zip(decided.answers, self._write(decided), strict=True):
            answer["id"] = decision
        for place, history in decided.histories.items():
            served.histories.name(history, decided.answers[place]["id"])
            if decided.answers[place]["afresh"]:
                self.metrics.afresh.inc()
        self._trim()
        self._decisions.inc(len(rows))
        for feature, count in decided.unseen.items():
            self.metrics.unseen.labels(feature).inc(count)
        return decided.answers

    def _trim(self) -> None:
        if self.served.histories and (dropped := self.served.histories.trim()):
            self.metrics.dropped.inc(dropped)

    def _write(self, decided: Decided) -> list[str]:
        if self.log is None:
            return self._ids.take(len(decided.answers))[1]
        propensities = [answer["propensity"] for answer in decided.answers]
        contents = [to_json(content, inf_nan_mode="null") for content in decided.contents]
        try:
            return self.log.write(self._number, propensities, contents)
        except Refusal:
            # These histories now hold a step that nobody will take.
            for history in decided.histories.values():
                self.served.histories.drop(history.key)
            raise

    def reward(self, body: bytes, header_key: str | None) -> dict[str, Any]:
        reward = parse_reward(body, header_key)
        history = self.served.histories.of_decision(reward.id)
        if self.log is not None:
            counted = self.log.reward(reward)
        elif history is not None:
            counted = reward.idempotency_key not in history.reward_keys
            history.reward_keys.update(filter(None, [reward.idempotency_key]))
        else:
            message = (
                "'id': this server keeps no decision log to add a reward to. Start it with --log."
            )
            raise Refusal(404, message, "id")
        if counted and history is not None:
            history.live.reward(history.handle, reward.reward)
            if reward.terminated or reward.truncated:
                self.served.histories.drop(history.key)
        self.metrics.rewards.inc(counted)
        return {"id": reward.id, "duplicate": not counted, "logged": self.log is not None}

    def health(self) -> dict[str, Any]:
        problem = self.log.problem() if self.log else None
        return {
            "status": "failing" if problem else "ok",
            "version": self.served.version,
            "logging": self.log is not None and not problem,
            "stale": self._load_error is not None,
            "error": problem,
        }

    async def follow(self, project: Path) -> None:
        """Take up each promotion and rollback. The old policy answers until the new one is ready."""
        while True:
            await asyncio.sleep(parse_duration(self.options.poll))
            try:
                live = live_policy(project)
                if live is None:
                    raise PolicyError("the project has no live policy any more")
                if live != self._live:
                    self._take_up(await asyncio.to_thread(self._prepare, live))
                    self._live = live
                    self._tell(f"Now serving {live}, version {self.served.version}.")
                self._load_error = None
            except Exception as error:  # Whatever is wrong with the new one, the old one works.
                if str(error) != self._load_error:
                    self._load_error = str(error)
                    self.metrics.failed_loads.inc()
                    self._tell(f"warning: still serving version {self.served.version}: {error}")

    def close(self) -> None:
        if self.log is not None:
            self.log.close()
