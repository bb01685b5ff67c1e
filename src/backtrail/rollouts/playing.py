"""One process's share of a rollout, from making its environments to closing them."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from gymnasium.vector import VectorEnv

from backtrail.episodes import Episodes
from backtrail.policy import Policy, as_policy
from backtrail.rollouts.blocks import declared_spec, joint_spec
from backtrail.rollouts.controllers import (
    Controller,
    FunctionController,
    PolicyController,
    UniformController,
)
from backtrail.rollouts.copies import SINGLE_AGENT, EnvironmentCopies, SeparateCopies, VectorCopies
from backtrail.rollouts.environments import Spaces, is_environment, make_environment, spaces_of
from backtrail.rollouts.recorder import Recorder
from backtrail.rollouts.runner import AgentGroup, EpisodeReturn, Runner
from backtrail.rollouts.video import Video
from backtrail.spec import DiscreteActions, LogSpec, OptionError, spell, suggest

UNIFORM = ("uniform", "random")


@dataclass(frozen=True, kw_only=True)
class RolloutRequest:
    actor: Any
    """A policy, a function or the name of a plain rule; or a dict of those by agent."""
    environment: Any
    options: Mapping[str, Any]
    episodes: range
    steps: int | None
    seed: int
    copies: int
    rescale: bool
    sample: bool | None
    explore: float | None
    correlation: float
    recorded: bool
    file_rows: int
    video: str | None


def play(
    request: RolloutRequest, sink: Callable[[Episodes], object], report: Callable[[int], None]
) -> tuple[list[EpisodeReturn], int]:
    """The outcomes and the number of steps. Recorded episodes go to `sink`, even after an error."""
    with ExitStack() as stack:

        def made(**more: Any) -> Any:
            environment = make_environment(request.environment, {**request.options, **more})
            stack.callback(getattr(environment, "close", lambda: None))
            return environment

        given = is_environment(request.environment)
        rendering = {"render_mode": "rgb_array"} if request.video else {}
        first = request.environment if given else made(**rendering)
        spaces = spaces_of(first)
        groups = _groups(request, spaces)
        video = Video(first, request.video) if request.video else None
        environments: EnvironmentCopies
        if isinstance(first, VectorEnv):
            environments = VectorCopies(first)
        else:
            environments = SeparateCopies(
                [first, *(made() for _ in range(0 if given else request.copies - 1))]
            )
        runner = Runner(environments, groups, request.seed, request.correlation)
        if request.recorded:
            joint_spec([declared_spec(own) for own in dict.fromkeys(spaces.values())])
            runner.recorder = Recorder(spaces, sink, request.file_rows)
            stack.callback(runner.recorder.flush)
        if video:
            runner.watch = lambda episode: (
                video.add_frame() if episode == request.episodes[0] else None
            )
        runner.run(
            request.episodes,
            request.steps,
            lambda: report(runner.steps if request.steps else runner.episodes),
        )
        if video:
            video.save()
    return runner.outcomes, runner.steps


def play_apart(request: RolloutRequest) -> tuple[list[EpisodeReturn], int, list[Episodes]]:
    """The same on a worker, which sends its episodes back."""
    blocks: list[Episodes] = []
    return *play(request, blocks.append, lambda done: None), blocks


def _groups(request: RolloutRequest, spaces: Mapping[Any, Spaces]) -> dict[Any, AgentGroup]:
    shared = len(set(spaces.values())) > 1
    groups: dict[tuple[int, Spaces], AgentGroup] = {}
    by_agent = {}
    for agent, own in spaces.items():
        actor = _actor_for(request.actor, agent)
        if (id(actor), own) not in groups:
            groups[id(actor), own] = AgentGroup(own, _controller(actor, own, request, shared))
        by_agent[agent] = groups[id(actor), own]
    return by_agent


def _actor_for(actor: Any, agent: Any) -> Any:
    if isinstance(actor, Mapping):
        if agent not in actor:
            hint = suggest(str(agent), map(str, actor), "agents given")
            raise OptionError(f"Nothing is given to act for the agent {agent!r}. {hint}")
        actor = actor[agent]
    if hasattr(actor, "subpolicy_for"):
        return actor.subpolicy_for(None if agent == SINGLE_AGENT else agent)
    return actor


def _controller(actor: Any, spaces: Spaces, request: RolloutRequest, shared: bool) -> Controller:
    if callable(actor):
        return FunctionController(actor, spaces)
    if actor in UNIFORM:
        return UniformController(spaces)
    if isinstance(actor, str):
        actor = _fixed_rule(actor, spaces).subpolicy_for()
    subpolicy = actor.with_rule(request.sample, request.explore)
    return PolicyController(subpolicy, spaces, request.rescale, shared)


def _fixed_rule(name: str, spaces: Spaces) -> Policy:
    actions, label = declared_spec(spaces).actions, name.removeprefix("always:")
    if label == name:
        raise OptionError(f"{name} reads a log's column, and an environment has none.")
    known = [spell(own) for own in actions.labels] if isinstance(actions, DiscreteActions) else None
    if known and label not in known:
        hint = suggest(label, known, "actions")
        raise OptionError(f"The environment has no action {label!r}. {hint}")
    return as_policy(name, LogSpec(features=(), actions=actions))
