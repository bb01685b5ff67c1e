"""`auto`: a stack of cheap models for tables, and networks only where they can help."""

from functools import partial
from pathlib import Path

from backtrail.auto.request import TrainingRequest
from backtrail.auto.stages import fit_with_stages, on_cores
from backtrail.learners.continuing import holds_network
from backtrail.learners.record import candidate_row
from backtrail.learners.registry import run_learner
from backtrail.learners.sample import sample_users
from backtrail.learners.stack import STACK
from backtrail.learners.values import fit_values, needs_network, network_options
from backtrail.logs import Logs
from backtrail.policy import Policy
from backtrail.spec import OptionError, TrainOptions, warn
from backtrail.training.control import is_control

_TREES_TIME = 0.6
"""The share of a budget after which no trees are grown."""


def fit_auto(request: TrainingRequest) -> Policy:
    logs, options, start = request.logs, request.options, request.start
    if options.updates == 0 and start is not None:
        return _unchanged(start, request)
    reason = needs_network(logs.spec, options)
    if options.limit and reason:
        raise OptionError(f"--limit needs a policy without a network, and that cannot {reason}.")
    if logs.action_table is not None and reason:
        warn(f"Only networks can {reason}, and they ignore the action table.")
    has_table = logs.action_table is not None and not reason
    if (options.limit or has_table) and _asks_for_networks(request):
        why = "Under --limit" if options.limit else "With an action table"
        warn(f"{why}, auto stacks models of its own, and ignores what was given for a network.")
    if (
        options.limit
        or has_table
        or not (reason or _asks_for_networks(request) or is_control(logs))
    ):
        policy = _stack(request)
    else:
        from backtrail.auto.networks import fit_networks

        policy = fit_networks(request, _stack)
    given = options.model_dump(mode="json", exclude_unset=True) | {"algorithm": "auto"}
    record = {"algorithm": "auto", "options": given}
    return policy.replace(training={**policy.training, **record})


def _asks_for_networks(request: TrainingRequest) -> bool:
    options, own_parts = request.options, request.objects.keys() - {"transforms"}
    samples_numbers = options.sample and request.logs.spec.actions.kind != "discrete"
    asked = network_options(options), options.set, own_parts, samples_numbers
    return any(asked) or holds_network(request.start)


def _stack(request: TrainingRequest) -> Policy:
    """The stack of constant, linear and tree models on all users, or on as many as fit in memory."""
    options, start = request.options, request.start
    sample = sample_users(request.logs, options.memory)
    fit = partial(
        _fit_values,
        options=options,
        start=start,
        deadline=request.deadline(_TREES_TIME),
        transforms=request.objects.get("transforms"),
    )
    models = (
        "constant, linear and tree" if sample.action_table is None else "linear, tree and two-tower"
    )
    request.say(f"Stacking {models} models on {sample.rows:,} rows.")
    if request.stages:
        executor = request.executor or (None if request.objects else on_cores(sample, options))
        policy = fit_with_stages(fit, sample, options, start, request.workspace, executor)
    else:
        policy = fit(sample, None, False)
    return policy.replace(training={**policy.training, "chosen": STACK, "chosen_algorithm": STACK})


def _fit_values(
    logs: Logs, folder: Path | None, is_stage: bool, options: TrainOptions, **context: object
) -> Policy:
    return run_learner(fit_values, logs, options, is_stage=is_stage, **context)


def _unchanged(start: Policy, request: TrainingRequest) -> Policy:
    name, algorithm = "earlier policy", start.training.get("algorithm", "")
    record = {k: v for k, v in start.training.items() if k != "evaluation"} | {
        "algorithm": "auto",
        "chosen": name,
        "candidates": [candidate_row(name, algorithm, chosen=True)],
        "training_rows": 0,
        "updates": 0,
    }
    return start.with_rule(explore=request.options.given().get("explore")).replace(training=record)
