"""`auto` where networks can help. They are too slow to fit at every stage, so there is one split."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from backtrail.auto.candidates import Candidate, train_all
from backtrail.auto.ranking import Ranking
from backtrail.auto.request import TrainingRequest
from backtrail.auto.stages import UserOrder
from backtrail.learners.continuing import holds_network
from backtrail.learners.record import candidate_row, learned_from
from backtrail.learners.stack import STACK
from backtrail.learners.values import needs_network
from backtrail.logs import Logs
from backtrail.policy import Policy
from backtrail.spec import TrainOptions
from backtrail.training.control import CLONE, best_bet, is_control, ladder

_TRAINING, _CHOOSING = 0.5, 0.7
"""How far along the users each part ends. The rest give the verdict."""
_CONTROL_TRAINING, _FEWEST_CONTROL_EPISODES = 0.85, 150
_CANDIDATES_TIME, _REFIT_TIME = 0.6, 0.25
"""Shares of a budget."""


def fit_networks(
    request: TrainingRequest, fit_stack: Callable[[TrainingRequest], Policy]
) -> Policy:
    logs, options, users = request.logs, request.options, UserOrder(request.logs)
    recipes = ladder(logs, options, request.objects.get("sampler"))
    if options.env or is_control(logs):
        can_spare = not users.is_too_small and logs.episodes >= _FEWEST_CONTROL_EPISODES
        training = users.between(0, _CONTROL_TRAINING) if request.stages and can_spare else logs
        return _by_best_bet(request, training, recipes)
    if not users.is_too_small:
        return _by_estimate(request, users, recipes, fit_stack)
    return _by_best_bet(request, logs, recipes)


def _by_best_bet(
    request: TrainingRequest, training: Logs, recipes: Mapping[str, TrainOptions]
) -> Policy:
    """Where no log could show which is best: by rollouts, or else by a rule that needs none."""
    trained, rows = _train(request, training, recipes, _CANDIDATES_TIME + _REFIT_TIME)
    bet = best_bet(training, trained, request.options)
    table = [
        candidate_row(name, recipes[name].algorithm, name == bet.name, score=bet.scores.get(name))
        for name in trained
    ]
    policy = learned_from(trained[bet.name], training, request.start)
    record = {"training_rows": training.rows, "notes": [bet.reason]}
    return _recorded(policy, bet.name, [*table, *rows], trained, record)


def _by_estimate(
    request: TrainingRequest,
    users: UserOrder,
    recipes: Mapping[str, TrainOptions],
    fit_stack: Callable[[TrainingRequest], Policy],
) -> Policy:
    """Train on some users, choose on others, and fit the winner again on all."""
    logs, options, start = request.logs, request.options, request.start
    training_end, choosing_end = (_TRAINING, _CHOOSING) if request.stages else (_CHOOSING, 1)
    training, known = users.between(0, training_end), users.between(0, choosing_end)
    trained, rows = _train(request, training, recipes, _CANDIDATES_TIME)

    def stack_on(part: Logs) -> Policy:
        return fit_stack(replace(request, logs=part, stages=False, progress=False))

    request.say("Choosing among them and the stack, on other users.")
    choosing = users.between(training_end, choosing_end)
    ranking = Ranking({STACK: stack_on(training)} | trained, choosing, options)
    winner = ranking.best(trained) or best_bet(training, trained, options).name
    if needs_network(logs.spec, options) or "encoder" in request.objects:
        stack_wins = ranking.beats(STACK, winner, surely=True)
    elif holds_network(start):
        stack_wins = ranking.beats(STACK, winner, surely=False)
    else:
        stack_wins = not ranking.beats(winner, STACK, surely=True)
    if stack_wins:
        winner, policy = STACK, stack_on(logs)
        stage = stack_on(known) if request.stages else None
    else:
        stage = learned_from(trained[winner], known, start)
        policy = _refit(request, winner, recipes[winner]) or stage
    if request.stages and stage is not None and stage is not policy:
        policy = policy.replace(stages=(stage.replace(learner=None),))
    record = {"training_rows": training.rows} if policy is stage else {}
    return _recorded(policy, winner, [*ranking.table(winner), *rows], trained, record)


def _train(
    request: TrainingRequest, logs: Logs, recipes: Mapping[str, TrainOptions], time_share: float
) -> tuple[dict[str, Policy], list[dict[str, Any]]]:
    """The networks that were trained, and a row of the table for each that was not."""
    request.say(
        f"Training {len(recipes)} network{'s' * (len(recipes) > 1)} on {logs.episodes:,} of "
        f"{request.logs.episodes:,} episodes."
    )
    times = request.deadline(time_share), request.seconds(time_share / min(len(recipes), 2))
    candidates = [_candidate(request, logs, n, own, *times) for n, own in recipes.items()]
    outcomes = dict(zip(recipes, train_all(candidates, request.executor, request.say), strict=True))
    missing = [
        candidate_row(name, recipes[name].algorithm, note=outcome)
        for name, outcome in outcomes.items()
        if isinstance(outcome, str)
    ]
    return {name: each for name, each in outcomes.items() if isinstance(each, Policy)}, missing


def _refit(request: TrainingRequest, name: str, options: TrainOptions) -> Policy | None:
    """None if the budget does not allow it."""
    request.say(f"Training {name} on all episodes.")
    times = request.deadline(_CANDIDATES_TIME + _REFIT_TIME), request.seconds(1)
    candidate = _candidate(request, request.logs, "refit", options, *times)
    (outcome,) = train_all([candidate], request.executor, request.say)
    return None if isinstance(outcome, str) else learned_from(outcome, request.logs, request.start)


def _candidate(
    request: TrainingRequest,
    logs: Logs,
    name: str,
    options: TrainOptions,
    deadline: float | None,
    seconds: float | None,
) -> Candidate:
    start = request.start if holds_network(request.start) else None
    folder = request.workspace / name if request.workspace else None
    resume = bool(request.resume)
    return Candidate(name, options, logs, start, folder, resume, deadline, seconds, request.objects)


def _recorded(
    policy: Policy,
    name: str,
    table: list[dict[str, Any]],
    networks: Mapping[str, Policy],
    more: Mapping[str, Any],
) -> Policy:
    """If the stack won, the counts of updates are those of the networks that it beat."""
    counted = networks[CLONE] if name == STACK else policy
    record = {
        **policy.training,
        "chosen": name,
        "chosen_algorithm": policy.training.get("chosen_algorithm", policy.training["algorithm"]),
        "candidates": table,
        "updates": counted.training["updates"],
        "updates_per_second": counted.training["updates_per_second"],
        # The furthest of all, so that the count never falls when another kind wins.
        "global_step": max(each.training["global_step"] for each in networks.values()),
    }
    return policy.replace(training=record | dict(more))
