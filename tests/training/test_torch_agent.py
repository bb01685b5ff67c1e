"""A project that trains and promotes an agent written in PyTorch."""

import sys

import numpy as np
import pytest

import backtrail as bt
from tests.pipeline.projects import bandit_day, configure, deliver, end_of

AGENT = """
from dataclasses import dataclass

import numpy as np
import torch

import backtrail as bt

STEPS = 100


def make_network():
    return torch.nn.Sequential(torch.nn.Linear(1, 16), torch.nn.Tanh(), torch.nn.Linear(16, 2))


@bt.register_scorer
@dataclass(frozen=True)
class TorchScorer(bt.Scorer):
    kind = "torch agent"
    weights: np.ndarray

    def network(self):
        network = make_network()
        torch.nn.utils.vector_to_parameters(torch.tensor(self.weights), network.parameters())
        return network

    def scores(self, inputs):
        with torch.no_grad():
            return self.network()(torch.tensor(inputs["numbers"])).numpy()


def fit(logs, options, start=None):
    torch.manual_seed(options.seed)
    coding = start.subpolicy_for().coding if start else bt.fit_coding(logs)
    network = start.subpolicy_for().scorers[0].network() if start else make_network()
    optimiser = torch.optim.Adam(network.parameters(), lr=0.02)
    weights = dict(network.named_parameters())
    for key, array in (start.learner.arrays if start else {}).items():
        name, moment = key.split("/")
        optimiser.state[weights[name]][moment] = torch.tensor(array)

    episodes = logs.load()
    inputs = torch.tensor(coding.inputs(episodes)["numbers"])
    action, reward = torch.tensor(episodes.action).long(), torch.tensor(episodes.reward).float()
    for _ in range(STEPS):
        loss = (network(inputs).gather(1, action[:, None])[:, 0] - reward).square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()

    moments = {
        f"{name}/{moment}": tensor.numpy()
        for name, weight in weights.items()
        for moment, tensor in optimiser.state[weight].items()
    }
    scorer = TorchScorer(torch.nn.utils.parameters_to_vector(weights.values()).detach().numpy())
    return bt.Policy.of(coding, scorer, learner=bt.LearnerState({}, moments))
"""


def day_of_trial(day, rows=300):
    """Uniform actions, of which `hi` pays above 0 and `lo` below."""
    rng = np.random.default_rng(day)
    x, action = rng.uniform(-1, 1, rows), rng.choice(["hi", "lo"], rows)
    reward = 1.0 * ((action == "hi") == (x > 0))
    return bandit_day(day, rows, x=x, offer=action, reward=reward)


@pytest.mark.slow
def test_a_pytorch_agent_is_promoted_and_keeps_its_optimiser_from_run_to_run(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "torch_agent.py").write_text(AGENT)
    project = configure(tmp_path, training={"algorithm": "torch_agent:fit", "explore": 0})
    for day in (1, 2, 3):
        deliver(tmp_path, f"day-{day}", day_of_trial(day))
    try:
        status = project.run(end_of(3))
        live = bt.load(project.current)
    finally:
        sys.modules.pop("torch_agent", None)
    assert list(live.act({"x": [-0.8, 0.8]})["offer"]) == ["lo", "hi"]
    # Adam counts its own steps, and a run makes 100.
    assert (status["live_run"], live.learner.arrays["0.weight/step"]) == (3, 300)
