"""One process's share of a rollout, from making its environments to closing them."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from gymnasium.vector import VectorEnv

from backtrail.episodes import Episodes
from backtrail.rollouts.blocks import declared_spec, joint_spec
from backtrail.rollouts.choosers import AtRandom, ByFunction, ByPolicy, Chooser
from backtrail.rollouts.environments import Spaces, is_environment, make_environment, spaces_of
from backtrail.rollouts.recorder import Recorder
from backtrail.rollouts.runner import Outcome, Runner, Team
from backtrail.rollouts.video import Film
from backtrail.rollouts.worlds import SOLE, Separate, Vector, World
from backtrail.spec import OptionError, suggest

RANDOM = "random"


@dataclass(frozen=True, kw_only=True)
class Job:
    actor: Any
    """A policy, a function or `RANDOM`; or a dict of those by agent."""
    environment: Any
    options: Mapping[str, Any]
    episodes: range
    steps: int | None
    seed: int
    copies: int
    rescale: bool
    correlation: float
    recorded: bool
    file_rows: int
    video: str | None


def play(
    job: Job, sink: Callable[[Episodes], object], report: Callable[[int], None]
) -> tuple[list[Outcome], int]:
    """The outcomes and the number of steps. Recorded episodes go to `sink`, even after an error."""
    with ExitStack() as stack:

        def made(**more: Any) -> Any:
            environment = make_environment(job.environment, {**job.options, **more})
            stack.callback(getattr(environment, "close", lambda: None))
            return environment

        given = is_environment(job.environment)
        rendering = {"render_mode": "rgb_array"} if job.video else {}
        first = job.environment if given else made(**rendering)
        spaces = spaces_of(first)
        teams = _teams(job, spaces)
        film = Film(first, job.video) if job.video else None
        world: World
        if isinstance(first, VectorEnv):
            world = Vector(first)
        else:
            world = Separate([first, *(made() for _ in range(0 if given else job.copies - 1))])
        runner = Runner(world, teams, job.seed, job.correlation)
        if job.recorded:
            joint_spec([declared_spec(own) for own in dict.fromkeys(spaces.values())])
            runner.recorder = Recorder(spaces, sink, job.file_rows)
            stack.callback(runner.recorder.flush)
        if film:
            runner.watch = lambda episode: film.shoot() if episode == job.episodes[0] else None
        runner.run(
            job.episodes, job.steps, lambda: report(runner.steps if job.steps else runner.episodes)
        )
        if film:
            film.save()
    return runner.outcomes, runner.steps


def play_apart(job: Job) -> tuple[list[Outcome], int, list[Episodes]]:
    """The same on a worker, which sends its episodes back."""
    blocks: list[Episodes] = []
    return *play(job, blocks.append, lambda done: None), blocks


def _teams(job: Job, spaces: Mapping[Any, Spaces]) -> dict[Any, Team]:
    shared = len(set(spaces.values())) > 1
    teams: dict[tuple[int, Spaces], Team] = {}
    by_agent = {}
    for agent, own in spaces.items():
        actor = _actor_for(job.actor, agent)
        if (id(actor), own) not in teams:
            teams[id(actor), own] = Team(own, _chooser(actor, own, job.rescale, shared))
        by_agent[agent] = teams[id(actor), own]
    return by_agent


def _actor_for(actor: Any, agent: Any) -> Any:
    if isinstance(actor, Mapping):
        if agent not in actor:
            hint = suggest(str(agent), map(str, actor), "agents given")
            raise OptionError(f"Nothing is given to act for the agent {agent!r}. {hint}")
        actor = actor[agent]
    if hasattr(actor, "decider_for"):
        return actor.decider_for(None if agent == SOLE else agent)
    return actor


def _chooser(actor: Any, spaces: Spaces, rescale: bool, shared: bool) -> Chooser:
    if isinstance(actor, str):
        return AtRandom(spaces)
    return (
        ByFunction(actor, spaces) if callable(actor) else ByPolicy(actor, spaces, rescale, shared)
    )
