"""The collector against a model that keeps each agent's steps in plain lists."""

from dataclasses import dataclass, field

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from backtrail.collect import Collector, Router
from backtrail.episodes import End, View

INITIAL = 0.5
SHAPES = {"obs": (2,), "action": (), "reward": (), "value": ()}


@dataclass
class Agent:
    ids: tuple
    policy: str
    handle: int
    columns: dict
    states: list = field(default_factory=list)
    added: dict = field(default_factory=dict)
    steps: int = 0
    acted: bool = False
    end: End | None = None
    handed: int = 0
    batched: int = 0

    def at(self, view, step):
        known = self.columns[view.column][: self.steps + (view.column == "obs")]
        values = [
            known[step + shift] if 0 <= step + shift < len(known) else np.zeros(SHAPES[view.column])
            for shift in view.shifts
        ]
        return values[0] if isinstance(view.shift, int) else np.array(values)

    def state_before(self, step):
        return self.states[step - 1] if step else INITIAL


class Trial:
    def __init__(self, views, chunk_length, slots, time_major, seed):
        self.rng, self.agents, self.steps = np.random.default_rng(seed), [], 0
        self.chunk_length, self.time_major = chunk_length, time_major
        self.views = {name: View(name) for name in SHAPES} | views
        self.ahead = max(max(v.shifts) - (v.column == "obs") for v in self.views.values())
        collectors = {
            name: Collector(
                self.views,
                spec={"action": ((), np.int64), "value": ((), float)},
                initial_state={"memory": INITIAL},
                chunk_length=chunk_length,
                slots=slots,
                time_major=time_major,
            )
            for name in ("even", "odd")
        }
        self.router = Router(collectors, lambda agent: "odd" if agent % 2 else "even")

    def some(self, condition):
        chosen = [
            a for a in self.agents if a.end is None and condition(a) and self.rng.random() < 0.8
        ]
        return chosen, np.array([agent.handle for agent in chosen], np.int64)

    def ready(self, agent):
        return agent.steps if agent.end is not None else max(agent.steps - self.ahead, 0)

    def find(self, output, row):
        ids = output.environment[row], output.episode[row], output.agent[row]
        return next(agent for agent in self.agents if agent.ids == ids)

    def join(self):
        numbers = list(range(len(self.agents), len(self.agents) + self.rng.integers(1, 4)))
        first = self.rng.normal(size=(len(numbers), 2))
        episodes, environments = [n // 4 for n in numbers], [n // 4 % 2 for n in numbers]
        handles = self.router.start(
            first, episode=episodes, agent=numbers, environment=environments
        )
        for *ids, handle, obs in zip(environments, episodes, numbers, handles, first, strict=True):
            columns = {"obs": [obs], "action": [], "reward": [], "value": []}
            self.agents.append(Agent(tuple(ids), "odd" if ids[2] % 2 else "even", handle, columns))

    def outputs(self, agents):
        action, (value, state) = (
            self.rng.integers(1, 9, len(agents)),
            self.rng.random((2, len(agents))),
        )
        for agent, *own in zip(agents, action, value, state, strict=True):
            for column, entry in zip(("action", "value", "reward"), (*own[:2], 0.0), strict=True):
                agent.columns[column].append(entry)
            agent.states.append(own[2])
            agent.acted = True
        return {"action": action, "value": value, "state": {"memory": state}}

    def rewards(self, agents):
        rewards = self.rng.normal(size=len(agents))
        for agent, reward in zip(agents, rewards, strict=True):
            agent.columns["reward"][-1] += reward
        return rewards

    def outcome(self, agents):
        seen = self.rng.normal(size=(len(agents), 2))
        terminated, truncated = self.rng.random((2, len(agents))) < 0.06
        for agent, obs, ended, cut in zip(agents, seen, terminated, truncated, strict=True):
            agent.columns["obs"].append(obs)
            agent.steps, agent.acted = agent.steps + 1, False
            agent.end = End.TERMINATED if ended else End.TRUNCATED if cut else None
        self.steps += len(agents)
        return {"observation": seen, "terminated": terminated, "truncated": truncated}

    def step_together(self):
        agents, handles = self.some(lambda agent: not agent.acted)
        outputs = self.outputs(agents)
        self.router.step(handles, **outputs, reward=self.rewards(agents), **self.outcome(agents))

    def step_singly(self):
        for agent in self.some(lambda agent: not agent.acted)[0]:
            given = (
                self.outputs([agent]) | {"reward": self.rewards([agent])} | self.outcome([agent])
            )
            state = {"memory": given.pop("state")["memory"][0]}
            self.router.step(agent.handle, state=state, **{k: v[0] for k, v in given.items()})

    def act(self):
        agents, handles = self.some(lambda agent: not agent.acted)
        self.router.act(handles, **self.outputs(agents))

    def reward_late(self):
        agents, handles = self.some(lambda a: a.acted or a.steps > max(a.handed, a.batched))
        self.router.reward(handles, self.rewards(agents))

    def observe(self):
        agents, handles = self.some(lambda agent: agent.acted)
        self.router.observe(handles, **self.outcome(agents))

    def leave(self):
        agents, handles = self.some(lambda agent: not agent.acted and self.rng.random() < 0.2)
        self.router.leave(handles)
        for agent in agents:
            agent.end = End.OPEN

    def check_inputs(self):
        waiting = {agent.ids for agent in self.agents if agent.end is None and not agent.acted}
        known = {k: v for k, v in self.views.items() if max(v.shifts) < (v.column == "obs")}
        for policy, inputs in self.router.inputs().items():
            assert inputs.columns.keys() == known.keys()
            for row in range(len(inputs)):
                agent = self.find(inputs, row)
                waiting.remove(agent.ids)
                found = policy, inputs.handles[row], inputs.step[row], inputs.state["memory"][row]
                assert found == (
                    agent.policy,
                    agent.handle,
                    agent.steps,
                    agent.state_before(agent.steps),
                )
                for name, view in known.items():
                    assert np.array_equal(inputs[name][row], agent.at(view, agent.steps))
        assert not waiting

    def check_trajectories(self):
        episode = None if self.rng.random() < 0.5 else int(self.rng.integers(3))
        due = {
            agent.ids: (agent, range(max(agent.handed, agent.batched), self.ready(agent)))
            for agent in self.agents
            if episode in (None, agent.ids[1])
            and self.ready(agent) > max(agent.handed, agent.batched)
        }
        found = [one for own in self.router.trajectories(episode).values() for one in own]
        assert sorted((t.environment, t.episode, t.agent) for t in found) == sorted(due)
        for trajectory in found:
            agent, steps = due[trajectory.environment, trajectory.episode, trajectory.agent]
            assert trajectory.end == (End.OPEN if agent.end is None else agent.end)
            assert set(trajectory.others) == {i[2] for i in due if i[1] == agent.ids[1]} - {
                agent.ids[2]
            }
            assert np.array_equal(
                trajectory.final_observation["obs"], agent.columns["obs"][steps.stop]
            )
            for name, view in self.views.items():
                assert np.array_equal(trajectory[name], [agent.at(view, step) for step in steps])
            trajectory["added"] = added = self.rng.random(len(steps))
            agent.added |= dict(zip(steps, added, strict=True))
            agent.handed = steps.stop

    def check_batch(self):
        assert self.router.steps == self.steps
        for policy, batch in self.router.batch().items():
            columns = {"mask": batch.mask, **batch.columns}
            columns = {k: v.swapaxes(0, 1) if self.time_major else v for k, v in columns.items()}
            for row, length in enumerate(batch.lengths):
                agent = self.find(batch, row)
                assert (policy, batch.first_step[row]) == (agent.policy, agent.batched)
                assert batch.state["memory"][row] == agent.state_before(agent.batched)
                assert 0 < length <= self.chunk_length
                steps = range(agent.batched, agent.batched + length)
                expected = {k: [agent.at(v, step) for step in steps] for k, v in self.views.items()}
                expected["mask"] = [True] * length
                expected["added"] = [agent.added.get(step, 0) for step in steps]
                for flag, end in (("terminated", End.TERMINATED), ("truncated", End.TRUNCATED)):
                    expected[flag] = [agent.end == end and s == agent.steps - 1 for s in steps]
                assert "added" in columns or not any(expected["added"])
                for name, column in columns.items():
                    assert column.shape[1] == self.chunk_length
                    assert np.array_equal(column[row, :length], expected[name]), name
                    assert not column[row, length:].any()
                agent.batched += length
        assert all(agent.batched == self.ready(agent) for agent in self.agents)
        self.steps = 0


shifts = st.integers(-4, 3)
views = st.builds(
    View, st.sampled_from(sorted(SHAPES)), shifts | st.lists(shifts, min_size=1, max_size=3)
)


@settings(max_examples=80)
@given(
    views=st.dictionaries(st.sampled_from("abc"), views),
    chunk_length=st.integers(1, 7),
    slots=st.integers(1, 5),
    time_major=st.booleans(),
    seed=st.integers(0, 2**32),
)
def test_inputs_trajectories_and_batches_equal_those_of_lists(**drawn):
    trial = Trial(**drawn)
    moves = [
        *[trial.step_together] * 5,
        *[trial.act, trial.observe, trial.reward_late] * 2,
        trial.join,
        trial.step_singly,
        trial.leave,
        trial.check_inputs,
        trial.check_trajectories,
        trial.check_batch,
    ]
    trial.join()
    for move in trial.rng.integers(len(moves), size=70):
        moves[move]()
    trial.check_inputs()
    trial.check_trajectories()
    trial.check_batch()
