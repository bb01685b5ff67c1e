import sys
from datetime import UTC, datetime, timedelta

import pytest

import backtrail as bt
from backtrail.algorithms.dqn import DQN
from backtrail.demo import ENVIRONMENT
from backtrail.pipeline import Need, Project, Skip, Step
from backtrail.pipeline.steps import read_output
from backtrail.serving import create_app
from tests.pipeline.projects import (
    START,
    TINY,
    bandit_day,
    column,
    configure,
    deliver,
    deliver_days,
    end_of,
)
from tests.serving.conftest import running


def result_of(project, run, step):
    output = read_output(project.path, run, step)
    return output and output.result


def test_state_and_earlier_outputs_are_handed_on_past_a_skipped_step(tmp_path):
    def count(context):
        context.state["total"] += context.run
        if context.run == 3:
            raise Skip("a holiday")
        before = context.input("count", runs_back=1)
        return [context.state["total"], before and before.result[0]]

    steps = [
        Step("double", lambda context: 2 * context.input("count").result[0], ["count"]),
        Step("count", count, [Need("count", runs_back=1, required=False)], {"total": 100}),
    ]
    configure(tmp_path)
    project = Project(tmp_path, steps=steps)
    project.run(end_of(2))
    status = project.run(end_of(4))
    counts = [result_of(project, run, "count") for run in range(1, 5)]
    assert counts == [[101, None], [103, 101], None, [107, None]]
    assert [result_of(project, run, "double") for run in range(1, 5)] == [202, 206, None, 214]
    assert status["runs"][2]["steps"]["double"] == "Run 3 has no output of 'count'."


def test_a_failed_step_is_tried_again_and_finished_ones_are_not(tmp_path):
    calls, reports = [], []

    def score(context):
        calls.append(context.live_policy)
        (context.out / f"attempt-{len(calls)}").touch()
        return 1 / (len(calls) - 1)

    configure(tmp_path, training=TINY)
    deliver_days(tmp_path, [1])
    project = Project(
        tmp_path, steps=[Step("score", score, ["promote"])], callbacks=[reports.append]
    )
    with pytest.raises(ZeroDivisionError):
        project.run(end_of(1))
    assert column(project.status(), "state") == ["failed"]
    assert column(project.run(end_of(1)), "state") == ["done"]
    assert calls == [project.current] * 2
    assert [report.step for report in reports] == [20]
    assert [path.name for path in tmp_path.glob("runs/*/score/attempt-*")] == ["attempt-2"]


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([Step("a", len, ["trian"])], "Did you mean 'train'"),
        ([Step("a", len, ["b"]), Step("b", len, ["a"])], "in a circle"),
        ([Step("train", len)], "two steps named 'train'"),
        ([Step("../a", len)], "small letters"),
        ([Step("a", len, [Need("a", 1)])], "could never start"),
        ([Step("a", lambda context: context.input("train"))], "Add Need"),
        ([Step("a", lambda context: context.state.update(n=1))], "does not declare"),
        ([Step("a", lambda context: {"when": context.start})], "datetime, which is no JSON"),
    ],
)
def test_a_wrong_step_is_explained(tmp_path, steps, message):
    configure(tmp_path)
    with pytest.raises(bt.BacktrailError, match=message):
        Project(tmp_path, steps=steps).run(end_of(1))


def test_a_function_gives_each_period_and_is_asked_again_for_late_rows(tmp_path):
    asked = []

    def query(start, end):
        asked.append((end.replace(tzinfo=None) - START).days)
        day = bandit_day(asked[-1]).slice(0, 30 if asked.count(asked[-1]) == 1 else 40)
        return [day.to_pandas(), day.to_reader(), day.slice(0, 0), None][asked[-1] - 1]

    configure(tmp_path, logs={"path": None})
    status = Project(tmp_path, ingest=query).run(end_of(4))
    assert asked == [1, 1, 2, 2, 3, 3, 4]
    assert column(status, "rows") == [30, 70, 0, 0]


def test_the_config_names_functions_and_classes_beside_it(tmp_path, cli, monkeypatch):
    (tmp_path / "ours.py").write_text(
        "from backtrail.algorithms.dqn import DQN as Learner\n"
        "from backtrail.replay.samplers import Uniform\n"
        "from tests.pipeline.projects import bandit_day\n"
        "steps = []\n"
        "def fetch(start, end): return bandit_day(start.day - 1)\n"
        "def watch(progress): steps.append(progress.step)\n"
        "def count(context): context.state['runs'] += 1; return context.state['runs']\n"
    )
    step = {"name": "count", "function": "ours:count", "state": {"runs": 0}}
    project = configure(
        tmp_path,
        logs={"path": None, "function": "ours:fetch"},
        training=TINY
        | {
            "algorithm": "ours:Learner",
            "sampler": "ours:Uniform",
            "callbacks": ["ours:watch"],
        },
        steps=[step | {"needs": ["train", {"step": "evaluate", "required": False}]}],
    )
    status = cli("run", tmp_path, "--until", end_of(2), "--json").json
    assert column(status, "algorithm") == [DQN.name] * 2
    assert sys.modules.pop("ours").steps == [20, 40]
    assert result_of(project, 2, "count") == 2
    assert cli("status", tmp_path).status == 0
    assert "ours" not in sys.modules

    configure(tmp_path, logs={"path": None, "function": "ours:fecth"})
    assert "Did you mean 'fetch'?" in cli("run", tmp_path).err
    del sys.modules["ours"]


OUTSIDE = """
from dataclasses import dataclass
import numpy as np
from backtrail.coding import NUMBERS, Statistics
from backtrail.learners import register_learner
from backtrail.policy import LearnerState, Policy, Scorer, register_scorer

@register_scorer
@dataclass(frozen=True, eq=False)
class Means(Scorer):
    kind = "outside means"
    means: np.ndarray

    def step(self, inputs, state, allowed):
        return {"scores": np.tile(self.means, (len(inputs[NUMBERS]), 1))}, state

def fit(logs, options, start=None):
    episodes = logs.load()
    sums = np.stack([np.bincount(episodes.action, episodes.reward), np.bincount(episodes.action)])
    sums += start.learner.arrays["sums"] if start else 0
    coding = Statistics.of(episodes, logs.spec, options.gamma).coding(logs.spec)
    return Policy.of(coding, Means(sums[0] / sums[1]), learner=LearnerState({}, {"sums": sums}))

register_learner("outside", fit)
"""


@pytest.mark.parametrize("algorithm", ["outside", "agent:fit"])
def test_an_outside_learner_is_imported_promoted_and_keeps_its_state(tmp_path, algorithm):
    (tmp_path / "agent.py").write_text(OUTSIDE)
    training = {"algorithm": algorithm, "imports": ["agent"]}
    project = configure(tmp_path, training=training, schedule={"window": 1})
    deliver_days(tmp_path, [1, 2, 3])
    try:
        assert project.run(end_of(3))["live_run"] == 3
        assert bt.load(project.current).learner.arrays["sums"].sum(axis=1).tolist() == [60, 120]
        for start in (lambda: create_app(tmp_path, log=tmp_path / "log"), project.rollback):
            del sys.modules["agent"]
            start()
            assert "agent" in sys.modules
    finally:
        sys.modules.pop("agent", None)


def test_a_simulated_deployment_is_played_by_the_live_policy(tmp_path):
    simulation = {"env": ENVIRONMENT, "episodes": 12}
    logs = {"path": None, "time": None, "action": None}
    project = configure(tmp_path, logs=logs, simulation=simulation, training={"explore": 0.3})
    status = project.run(end_of(2))
    first, second = (bt.read(tmp_path / "runs" / "rows" / f"{n}" / "played").load() for n in (1, 2))
    assert first.propensity == pytest.approx(1 / 3)
    assert set(second.propensity.round(5).tolist()) == {0.1, 0.8}
    assert column(status, "rows") == [first.rows, first.rows + second.rows]
    assert column(status, "played_return") == pytest.approx(
        [e.returns().mean() for e in (first, second)]
    )


def test_served_decisions_join_the_files_and_take_up_late_rewards(tmp_path):
    began = datetime.now(UTC).replace(tzinfo=None, microsecond=0) - timedelta(hours=36)
    project = configure(tmp_path, schedule={"start": began})
    deliver(tmp_path, "first", bandit_day(1, at=[began] * 40))
    project.run()
    with running(tmp_path) as server:
        decisions = server.post("/act", json={"rows": [{"x": 0.5}] * 10}).json()["decisions"]
        assert column(project.run(began + timedelta(days=2)), "rows") == [40, 50]
        server.post("/reward", json={"id": decisions[0]["id"], "reward": 5}).raise_for_status()
        deliver(tmp_path, "third", bandit_day(3, at=[began + timedelta(days=2)] * 40))
        sums = []
        summing = Project(tmp_path, transforms=[lambda e: sums.append(e.reward.sum()) or e])
        assert column(summing.run(began + timedelta(days=3)), "rows") == [40, 50, 90]
    assert sums[0] == 20 + 5 + 20
