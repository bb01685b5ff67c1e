"""`auto`: train candidates on one part of the logs, choose on another, and test once on a third."""

import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from backtrail.auto.candidates import CLONE, Job, recipes, train_all
from backtrail.auto.ranking import GREEDY_CLONE, Entry, greedy_is_safer, rank
from backtrail.episodes import Column, Episodes
from backtrail.episodes.hashing import mix, unit_interval
from backtrail.evaluation.evaluating import evaluate, steps_of
from backtrail.evaluation.fitted_q import Executor
from backtrail.evaluation.result import Evaluation, with_notes
from backtrail.evaluation.sample import sample_of
from backtrail.evaluation.study import Study, one_thread
from backtrail.logs import Logs
from backtrail.policy import Policy
from backtrail.spec import TrainOptions, parse_duration, warn
from backtrail.spec.plain import plain

FEWEST_TO_SPLIT = 150
_CHOOSING, _TESTING = 0.2, 0.25
_FEWEST_HELD_OUT = 42
_CHOOSING_ROWS = 150_000
_TRAINING_TIME = 0.7
"""The share of a budget that training may take."""


@dataclass(frozen=True, eq=False)
class Choice:
    """What `auto` found."""

    policy: Policy
    """The winner, which remembers the episodes that it was trained and chosen on."""
    candidates: dict[str, Policy]
    """Each as trained, for a later call's `start`."""
    table: list[dict[str, Any]]
    evaluation: Evaluation | None
    notes: list[str]


def choose(
    logs: Logs,
    options: TrainOptions,
    *,
    start: Mapping[str, Policy] | Policy | None = None,
    test: bool = True,
    workspace: Path | None = None,
    resume: bool = False,
    executor: Executor | None = None,
    progress: bool = False,
    **objects: Any,
) -> Choice:
    """Without `test`, no third part is set aside, and the caller judges the winner on other logs."""
    began, say = time.time(), _say if progress else lambda _: None
    budget = None if options.budget is None else parse_duration(options.budget)
    planned = recipes(options, logs.spec.actions, objects.get("sampler"))
    training, choosing, testing = _parts(logs, test)
    notes = []
    if choosing is None:
        planned = planned[:1]
        notes.append(
            f"The logs have fewer than {FEWEST_TO_SPLIT} independent episodes, too few to choose "
            "and test a policy on. The result is a clone of the logging policy, trained on them all."
        )
        warn(notes[0])
    else:
        say(
            f"Training {len(planned)} candidate{'s' * (len(planned) > 1)} on "
            f"{training.episodes:,} of {logs.episodes:,} episodes."
        )
    deadline = None if budget is None else began + _TRAINING_TIME * budget
    seconds = None if budget is None else _TRAINING_TIME * budget / min(len(planned), 2)
    jobs = [
        Job(r, training, _start(start, r.name), workspace, resume, deadline, seconds, objects)
        for r in planned
    ]
    outcomes = dict(zip((r.name for r in planned), train_all(jobs, executor, say), strict=True))
    trained = {name: policy for name, policy in outcomes.items() if isinstance(policy, Policy)}

    deadline = None if budget is None else began + 0.9 * budget
    entries, winner = _pick(training, choosing, trained, options, deadline, say)
    entries += [
        Entry(recipe.name, recipe.options.algorithm, None, note=str(outcomes[recipe.name]))
        for recipe in planned
        if recipe.name not in trained
    ]
    if options.updates == 0 and isinstance(start, Policy):
        # With no updates, the "clone" is only the earlier network under another acting rule.
        earlier = start.with_rule(explore=options.given().get("explore"))
        winner = Entry("earlier policy", start.training.get("algorithm", ""), earlier)
        entries.append(winner)
    elif choosing is not None and not winner.proven:
        notes.append("No candidate was shown to beat the logging policy, so its clone was chosen.")
    assert winner.policy is not None
    seen = [] if choosing is None else [block.identity for block in choosing.blocks()]
    trained_on = np.unique(np.concatenate([winner.policy.trained_on, *seen]))
    table = plain([entry.row(entry is winner) for entry in entries])
    record = _record(winner, trained, logs, options) | {"candidates": table, "notes": notes}
    policy, evaluation = winner.policy.replace(trained_on=trained_on, training=record), None
    if test:
        say(f"Testing {winner.name}.")
        evaluation = evaluate(
            policy, testing or logs, seed=options.seed, memory=options.memory, executor=executor
        )
        evaluation = with_notes(evaluation, notes)
        record = record | {"evaluation": evaluation.to_dict()}
    policy = policy.replace(training=record | {"seconds": time.time() - began})
    return Choice(policy, trained, table, evaluation, notes)


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _parts(logs: Logs, test: bool) -> tuple[Logs, Logs | None, Logs | None]:
    """For training, choosing and testing. No seed moves them, so none can be fished for."""
    users: Column = np.zeros(0, np.uint64)
    for block in logs.blocks():
        users = np.union1d(users, block.key_hash[:100_000])
        if len(users) > 1000:
            break
    if len(users) < FEWEST_TO_SPLIT:
        return logs, None, None
    least = _FEWEST_HELD_OUT / len(users)
    last = 1 - max(_TESTING, least) * test
    first = last - max(_CHOOSING if test else _TESTING, least)
    training, choosing = (
        logs.select(partial(_within, *span)) for span in [(0, first), (first, last)]
    )
    return training, choosing, logs.select(partial(_within, last, 1)) if test else None


def _within(low: float, high: float, episodes: Episodes) -> Column:
    # Salted, since the logs may themselves be one side of a split.
    place = unit_interval(mix(episodes.key_hash, 0xA070))
    return (low <= place) & (place < high)


def _start(start: Mapping[str, Policy] | Policy | None, name: str) -> Policy | None:
    """A candidate continues its own kind. A new kind takes over the clone's network and coding."""
    if start is None or isinstance(start, Policy):
        return start
    return start.get(name, start.get(CLONE))


def _pick(
    training: Logs,
    choosing: Logs | None,
    trained: dict[str, Policy],
    options: TrainOptions,
    deadline: float | None,
    say: Callable[[str], None],
) -> tuple[list[Entry], Entry]:
    clone, episodes = trained[CLONE], None
    if choosing is not None:
        # Only the test must be free of what an ancestor trained on; here that would thin the evidence.
        unseen = clone.replace(trained_on=np.zeros(0, np.uint64))
        episodes = sample_of(
            choosing, [unseen], options.seed, options.memory, _CHOOSING_ROWS
        ).episodes
    if episodes is None:
        greedy = not options.sample and greedy_is_safer(training.block(0))
        name, policy = (GREEDY_CLONE, clone) if greedy else (CLONE, clone.with_rule(sample=True))
        only = Entry(name, "bc", policy, note="cannot be judged: episodes")
        return [only], only
    say(f"Choosing on {len(episodes):,} episodes.")
    steps = steps_of(episodes, choosing, options.gamma, None, options.seed)
    with one_thread():
        return rank(Study(steps, clone.has_memory), trained, options.sample, deadline)


def _record(
    winner: Entry, trained: Mapping[str, Policy], logs: Logs, options: TrainOptions
) -> dict[str, Any]:
    assert winner.policy is not None
    return {
        **{k: v for k, v in winner.policy.training.items() if k != "evaluation"},
        "algorithm": "auto",
        "chosen": winner.name,
        "chosen_algorithm": winner.algorithm,
        "rows": logs.rows,
        "updates": 0 if options.updates == 0 else winner.policy.training["updates"],
        "training_rows": trained[CLONE].training["rows"],
        # The furthest of all, so that the count never falls when another kind wins.
        "global_step": max(policy.training["global_step"] for policy in trained.values()),
        "options": options.model_dump(mode="json", exclude_unset=True) | {"algorithm": "auto"},
    }
