"""A policy's columns and options, as its decision log will carry them."""

from collections.abc import Sequence
from typing import Any

from backtrail.logs.formats.decision_tables import Description, Names
from backtrail.policy import Policy
from backtrail.spec import OptionError

_NONE = "none"
_SINGLE_ROLES = (
    "time", "reward", "terminated", "truncated", "propensity", "allowed", "agent", "decision_id",
)  # fmt: skip


def describe(policy: Policy, reward_wait: float) -> Description:
    spec, logged = policy.spec, policy.read_options
    taken = {feature.name for feature in spec.features}

    def free(name: str) -> str:
        while name in taken:
            name += "_"
        taken.add(name)
        return name

    def several(names: tuple[str, ...], default: str) -> tuple[str, ...]:
        return tuple(map(free, names if names and names != (_NONE,) else (default,)))

    episode = several(logged.episode, "episode")
    action = several(spec.actions.parts or logged.action[:1], "action")
    singles = {role: free(_named(getattr(logged, role)) or role) for role in _SINGLE_ROLES}
    names = Names(episode=episode, action=action, policy_version=free("policy_version"), **singles)

    options: dict[str, Any] = {}
    # A bare number is in the units of the old log's time column, which this log does not have.
    for name in ("idle", "gamma_per"):
        if (duration := getattr(logged, name)) and duration[-1].isalpha():
            options[name] = duration
    if "idle" not in options and logged.ends != "auto" and episode == logged.episode:
        options["ends"] = logged.ends
    options |= {
        name: value for name in ("minimise", "action_cost") if (value := getattr(logged, name))
    }
    if logged.read_option:  # A policy trained on this log must read dates and numbers alike.
        options["read_option"] = logged.read_option
    return Description(
        version=policy.version,
        spec=spec,
        names=names,
        options=options,
        has_end_flags=_named(logged.terminated) is not None and episode == logged.episode,
        reward_wait=reward_wait,
    )


def outcomes_of(policy: Policy, described: Description, more: Sequence[str]) -> list[str]:
    """The further outcomes that may come with a reward. Each becomes a column of the log."""
    names = described.names.model_dump().values()
    taken = {name for own in names for name in ([own] if isinstance(own, str) else own)}
    taken |= {feature.name for feature in described.spec.features}
    if clashes := taken.intersection(more):
        raise OptionError(
            f"--outcomes cannot name {min(clashes)!r}, which is already a column of the decision log."
        )
    return [
        name for name in dict.fromkeys([*policy.read_options.outcomes, *more]) if name not in taken
    ]


def _named(column: str | None) -> str | None:
    return None if column == _NONE else column
