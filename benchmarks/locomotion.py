"""Control by default: `auto` without a simulator, and the offline algorithms beside d3rlpy's.

MuJoCo tasks are scored from 0 (random) to 100 (expert), and the others by their mean return. It
needs `gymnasium[mujoco]`, and PyTorch to play d3rlpy's policies. At full size it takes many hours,
and goes on where it was stopped. The `study` changes one thing at a time in the `td3bc` of 0.1.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from typing import Any
from unittest.mock import patch

import numpy as np

import backtrail as bt
from backtrail.algorithms.td3bc import TD3BC
from backtrail.auto import networks
from backtrail.spec import TrainOptions
from backtrail.training.control import ladder
from benchmarks.arrays import train_d3rlpy
from benchmarks.harness import DATA, Results, print_table
from benchmarks.locomotion_logs import AGENTS, SCORE_ENDS, locomotion_log, score

START_SEED = 1000
ALGORITHMS = ("td3bc", "iql", "rebrac")


class Unclipped(TD3BC):
    """Its targets are not held to what the logged rewards could add up to."""

    def update(self, state: Any, batch: Any, step: Any, key: Any) -> Any:
        return super().update(state, replace(batch, value_range=None), step, key)


STUDY_UPDATES = 5000
# Each is a change to the first: `train`'s options, and keys of `set`.
STUDY: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "as in 0.1": ({}, {}),
    "width 256": ({"hidden": (256, 256)}, {}),
    "three layers": ({"hidden": (64, 64, 64)}, {}),
    "layer norm in the critics": ({}, {"critic_layer_norm": True}),
    "learning rate 0.0003": ({}, {"learning_rate": 3e-4}),
    "target rate 0.005": ({}, {"target_rate": 0.005}),
    "rewards not scaled": ({}, {"reward_scale": 1}),
    "bootstraps not clipped": ({"algorithm": Unclipped()}, {}),
    "four times the updates": ({"updates": 4 * STUDY_UPDATES}, {}),
    "Q divided by its whole size": ({}, {"centred": False}),
    "the best fifth of episodes": ({}, {"best_episodes": 0.2}),
}


@dataclass(frozen=True)
class Case:
    name: str
    env: str
    read: Callable[[], bt.Logs]
    episodes: int = 50
    rescale: bool = False

    def scored(self, mean_return: float) -> float:
        task = self.env.removesuffix("-v5")
        return score(task, mean_return) if task in SCORE_ENDS else mean_return

    def play(self, policy: Any) -> float:
        options = {"episodes": self.episodes, "seed": START_SEED, "rescale": self.rescale}
        return self.scored(bt.rollout(policy, self.env, keep=False, **options).mean_return)


def cases(steps: int) -> list[Case]:
    def random_play(env: str, episodes: int) -> Case:
        def read() -> bt.Logs:
            return bt.rollout("random", env, episodes=episodes).logs()

        return Case(f"{env.split('-')[0]}-random", env, cache(read))

    medium = partial(bt.read, DATA / "rllib/json/pendulum-medium-sac.zip")
    return [
        *(
            Case(
                f"{task}-{kind}-{steps}",
                f"{task}-v5",
                cache(partial(locomotion_log, task, kind, steps)),
                10,
            )
            for kind in AGENTS
            for task in SCORE_ENDS
        ),
        random_play("Pendulum-v1", 200),
        random_play("CartPole-v1", 400),
        Case("Pendulum-medium", "Pendulum-v1", cache(medium), rescale=True),
        # Nothing was tuned on these.
        random_play("Reacher-v5", 1000),
        random_play("Acrobot-v1", 100),
    ]


def trained(case: Case, seed: int, **options: Any) -> dict[str, Any]:
    logs, processor = case.read(), time.process_time()
    policy = bt.train(logs, seed=seed, **options)
    seconds = time.process_time() - processor
    return {"score": case.play(policy), "cpu": seconds, "chosen": policy.training.get("chosen")}


def d3rlpy_trained(case: Case, seed: int, algorithm: str, updates: int) -> dict[str, Any]:
    import torch

    with tempfile.TemporaryDirectory() as folder:
        job = {"algorithm": algorithm, "seed": seed, "updates": updates, "scale": True}
        timing = train_d3rlpy(case.read(), **job, threads=1, export=f"{folder}/policy.pt")
        network = torch.jit.load(f"{folder}/policy.pt")

    def act(observation: np.ndarray) -> np.ndarray:
        return network(torch.tensor(observation[None], dtype=torch.float32))[0].detach().numpy()

    return {"score": case.play(act), "cpu": timing["cpu_seconds"]}


def by_auto(case: Case, seed: int) -> dict[str, Any]:
    """With the scores of the candidates that it passed over."""
    with patch.object(networks, "best_bet", wraps=networks.best_bet) as bet:
        found = trained(case, seed)
    others = bet.call_args.args[1].items() if bet.called else ()
    return found | {"others": {n: case.play(one) for n, one in others if n != found["chosen"]}}


def studied(case: Case, seed: int, change: str) -> dict[str, Any]:
    options, settings = STUDY[change]
    usual = {"algorithm": "td3bc", "hidden": (64, 64), "updates": STUDY_UPDATES}
    return trained(case, seed, **usual | options, set={"centred": True} | settings)


def mean(runs: list[dict[str, Any]], key: str = "score") -> str:
    values = np.array([run[key] for run in runs])
    error = f" ± {values.std(ddof=1) / np.sqrt(len(runs)):.1f}" if len(runs) > 1 else ""
    return f"{values.mean():.1f}{error}"


class Parts:
    """Each gives a table, of the first `seeds` seeds."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments, self.results, self.seeds = arguments, Results("locomotion"), 0
        everything = cases(arguments.steps)
        self.cases = [c for c in everything if any(part in c.name for part in arguments.logs)]
        self.mixed = [case for case in self.cases if "-mixed" in case.name]

    def run(self, case: Case, name: str, seed: int, work: Any, **options: Any) -> Any:
        key = f"{case.name} {name} {seed}"
        return self.results.measure(key, partial(work, case, seed, **options))

    def runs(self, case: Case, name: str, work: Any, **options: Any) -> list[Any]:
        return [self.run(case, name, seed, work, **options) for seed in range(self.seeds)]

    def auto(self) -> None:
        rows = []
        for case in self.cases:
            found = self.runs(case, "auto", by_auto)
            logger = case.scored(case.read().load().returns().mean())
            names = ", ".join(dict.fromkeys(str(run["chosen"]) for run in found))
            rows.append([case.name, f"{logger:.1f}", mean(found), names, mean(found, "cpu")])
        print_table(["Log", "Logger", "auto", "Chosen", "CPU seconds"], rows)

    def algorithms(self) -> None:
        rows, updates = [], self.arguments.updates
        for case, algorithm in product(self.mixed, self.arguments.algorithms):
            job, name = {"algorithm": algorithm, "updates": updates}, f"{algorithm} {updates}"
            sides = [self.runs(case, name, trained, **job)]
            if not self.arguments.without_peer:
                sides.append(self.runs(case, f"d3rlpy {name}", d3rlpy_trained, **job))
            cells = [mean(side, key) for side in sides for key in ("score", "cpu")]
            rows.append([case.name, algorithm, *cells])
        header = ["Log", "Algorithm", "backtrail", "CPU seconds", "d3rlpy", "CPU seconds"]
        print_table(header[: 4 if self.arguments.without_peer else 6], rows)

    def regret(self) -> None:
        rows = []
        for case in self.cases:
            found = [self.against_the_best(case, seed) for seed in range(self.seeds)]
            names = ", ".join(dict.fromkeys(run["name"] for run in found))
            rows.append([case.name, *(mean(found, k) for k in ("bet", "best", "regret")), names])
        print_table(["Log", "auto", "The best candidate", "Regret", "Which that is"], rows)

    def against_the_best(self, case: Case, seed: int) -> dict[str, Any]:
        """The candidates are all that `--env` would try, and `auto` has trained some already."""
        bet = self.run(case, "auto", seed, by_auto)
        scores = {bet["chosen"]: bet["score"], **bet["others"]}
        for name, own in ladder(case.read(), TrainOptions(env=case.env)).items():
            if name not in scores:
                options = {k: v for k, v in own.given().items() if k not in ("env", "seed")}
                scores[name] = self.run(case, name, seed, trained, **options)["score"]
        name = max(scores, key=scores.__getitem__)
        best = scores[name]
        return {"name": name, "bet": bet["score"], "best": best, "regret": best - bet["score"]}

    def study(self) -> None:
        columns = [
            [mean(self.runs(case, f"study: {name}", studied, change=name)) for name in STUDY]
            for case in self.mixed
        ]
        header = ["`td3bc`", *(case.name for case in self.mixed)]
        print_table(header, list(zip(STUDY, *columns, strict=True)))


def main() -> None:
    names = ["auto", "algorithms", "regret", "study"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=names, default=names)
    parser.add_argument(
        "--logs", nargs="+", default=[""], help="parts of names, such as Hopper-mixed"
    )
    parser.add_argument("--algorithms", nargs="+", choices=ALGORITHMS, default=ALGORITHMS)
    parser.add_argument("--steps", type=int, default=200_000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--updates", type=int, default=20_000, help="of both sides' algorithms")
    parser.add_argument("--without-peer", action="store_true", help="leave d3rlpy out")
    arguments = parser.parse_args()
    parts = Parts(arguments)
    # Seed by seed, so that a run which is cut short has whole tables.
    for seeds in range(1, arguments.seeds + 1):
        print(f"Seeds: {seeds}\n")
        parts.seeds = seeds
        for name in arguments.parts:
            getattr(parts, name)()


if __name__ == "__main__":
    main()
