"""The verdict that `train` gives, on the logs that the policy learned from."""

from backtrail.auto.stages import FEWEST_USERS, UserOrder
from backtrail.evaluation import evaluate
from backtrail.evaluation.fitted_q import Executor
from backtrail.logs import Logs
from backtrail.policy import Policy
from backtrail.spec import TrainOptions, warn

_BEST_BET = {
    "unclear": "The saved policy is the best bet from these logs, but it is unproven.",
    "worse": "The saved policy is the best that was learned, but the logging policy does better.",
}


def with_verdict(
    policy: Policy, logs: Logs, options: TrainOptions, executor: Executor | None
) -> Policy:
    """Its stages stand in for it on the users that it learned from, if it has stages."""
    evaluation = evaluate(
        policy,
        logs,
        effect_steps=options.effect_steps,
        limit=options.limit,
        seed=options.seed,
        memory=options.memory,
        executor=executor,
    )
    causes, notes = [], list(policy.training.get("notes", ()))
    if options.holdout is None and UserOrder(logs).is_too_small:
        causes.append(
            f"The logs have fewer than {FEWEST_USERS} independent users or episodes, too few to "
            "judge a policy on. It learned from them all."
        )
        warn(causes[0])
    if evaluation.verdict in _BEST_BET:
        notes.append(_BEST_BET[evaluation.verdict])
    result = evaluation.to_dict() | {"reasons": causes + evaluation.reasons + notes}
    record = {"evaluation": result, "notes": causes + notes}
    return policy.replace(training={**policy.training, **record})
