"""What the routes do, apart from HTTP. All of it runs on the event loop's one thread."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
from pydantic_core import to_json

from backtrail.pipeline.live import decision_log
from backtrail.serving.bodies import Asked, check_answer_size, parse_act, parse_reward
from backtrail.serving.decision_log import DecisionLog, Ids
from backtrail.serving.errors import Refusal
from backtrail.serving.following import Following, Source
from backtrail.serving.metrics import Metrics
from backtrail.serving.offers import Offer
from backtrail.serving.options import ServeOptions
from backtrail.serving.served import Decided, Served
from backtrail.spec import LogError, parse_duration
from backtrail.storage import Location


@dataclass(slots=True)
class _Waiting:
    rows: list[dict[str, Any]]
    answer: dict[str, Any] | Exception = field(init=False)


class Service:
    """Serves a policy, or the live policy of a project. `tell` gets a line for each change."""

    def __init__(self, source: Source, options: ServeOptions, tell: Callable[[str], None]) -> None:
        self.options, self._tell = options, tell
        self._following = following = Following(source, options)
        self._load_errors: dict[str, str] = {}
        self._waiting: list[_Waiting] = []
        served = following.first()
        folder = options.log or (following.project and decision_log(following.project))
        self.log = DecisionLog(folder, options.fsync, tell) if folder else None
        self._ids, self._rng = Ids(), np.random.default_rng(options.seed)
        self.metrics = Metrics(lambda: len(self.served.histories))
        self._take_up(served)

    def _take_up(self, served: Served) -> None:
        self._number = self.log.register(served.description) if self.log else 0
        self.served = served
        self._decisions = self.metrics.decisions.labels(served.version)
        self.metrics.policy.info({"version": served.version})

    async def act(self, body: bytes, alone: bool = False) -> dict[str, Any]:
        """Requests that arrive together share one forward pass and one write. None waits for more.

        `alone` says that no other is likely to have arrived.
        """
        asked = parse_act(body, self.options.max_rows, self.served.row_values)
        if alone or asked.probabilities or asked.candidates:
            return self._answer_one(asked)
        self._waiting.append(waiting := _Waiting(asked.rows))
        await asyncio.sleep(0)
        if self._waiting:
            together, self._waiting = self._waiting, []
            self._answer(together)
        if isinstance(waiting.answer, Exception):
            raise waiting.answer
        return waiting.answer

    def _answer_one(self, asked: Asked) -> dict[str, Any]:
        offer = self.served.offer
        if asked.candidates:
            offer = offer.among(asked.candidates)
        if asked.probabilities:
            check_answer_size(len(asked.rows), offer.actions.size)
        decisions = self._decide(asked.rows, offer, asked.probabilities)
        return {"decisions": decisions, "version": self.served.version}

    def _answer(self, together: list[_Waiting]) -> None:
        try:
            rows = [row for waiting in together for row in waiting.rows]
            answers = iter(self._decide(rows, self.served.offer, False))
        except Exception as error:
            for waiting in together:
                # A bad row is found before anything is decided, and spoils only its own request.
                if isinstance(error, LogError) and len(together) > 1:
                    self._answer([waiting])
                else:
                    waiting.answer = error
            return
        for waiting in together:
            decisions = list(islice(answers, len(waiting.rows)))
            waiting.answer = {"decisions": decisions, "version": self.served.version}

    def _decide(
        self, rows: list[dict[str, Any]], offer: Offer, probabilities: bool
    ) -> list[dict[str, Any]]:
        served = self.served
        self._trim()
        decided = served.decide(rows, offer, probabilities, self._rng)
        for answer, decision in zip(decided.answers, self._write(decided, offer), strict=True):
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

    def _write(self, decided: Decided, offer: Offer) -> list[str]:
        if self.log is None:
            return self._ids.take(len(decided.answers))[1]
        propensities = [answer["propensity"] for answer in decided.answers]
        try:
            if offer.table is not None and decided.contents:
                offer.number = offer.number or self.log.offer(
                    offer.table, offer is self.served.offer
                )
                for content in decided.contents:
                    content["offer"] = offer.number
            contents = [to_json(content, inf_nan_mode="null") for content in decided.contents]
            return self.log.write(self._number, propensities, contents)
        except Refusal:
            # These histories now hold a step that nobody will take.
            for history in decided.histories.values():
                self.served.histories.drop(history.key)
            raise

    def reward(self, body: bytes, header_key: str | None) -> dict[str, Any]:
        reward = parse_reward(body, header_key, self.served.outcomes)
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
        problem, table = self.log.problem() if self.log else None, self.served.offer.table
        return {
            "status": "failing" if problem else "ok",
            "version": self.served.version,
            "logging": self.log is not None and not problem,
            "stale": bool(self._load_errors),
            "error": problem,
        } | ({} if table is None else {"actions": len(table)})

    async def follow(self) -> None:
        """Take up each promotion, rollback and new table. The old answers until the new is ready."""
        following = self._following
        while following.project or following.table_file:
            await asyncio.sleep(parse_duration(self.options.poll))
            with self._loading("policy", f"version {self.served.version}"):
                if promoted := await asyncio.to_thread(following.promoted, self.served):
                    self._take_up(promoted[1])
                    following.live = promoted[0]
                    self._tell(f"Now serving {following.live}, version {self.served.version}.")
            with self._loading("table", "the last good action table"):
                if offer := await asyncio.to_thread(following.newer_table, self.served):
                    self.served.offer = offer
                    source = (
                        Location(following.table_file) if following.table_file else "the policy"
                    )
                    self._tell(f"Now offering {offer.actions.size:,} actions, from {source}.")

    @contextmanager
    def _loading(self, part: str, old: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Whatever is wrong with the new one, the old one works.
            if str(error) != self._load_errors.get(part):
                self._load_errors[part] = str(error)
                self.metrics.failed_loads.inc()
                self._tell(f"warning: still serving {old}: {error}")
        else:
            self._load_errors.pop(part, None)

    def close(self) -> None:
        if self.log is not None:
            self.log.close()
