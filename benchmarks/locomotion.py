"""Control by default: `auto` without a simulator, and the offline algorithms beside d3rlpy's.

MuJoCo tasks are scored from 0 (random) to 100 (expert), and the others by their mean return. It
needs `gymnasium[mujoco]`, and PyTorch to play d3rlpy's policies. At full size it takes many hours,
and goes on where it was stopped.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

import backtrail as bt
from backtrail.spec import TrainOptions
from backtrail.training.control import best_bet, ladder
from benchmarks.arrays import train_d3rlpy
from benchmarks.harness import DATA, Results, print_table
from benchmarks.locomotion_logs import AGENTS, SCORE_ENDS, locomotion_log, score

START_SEED = 1000
ALGORITHMS = ("td3bc", "iql", "rebrac")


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


def every_candidate(case: Case, seed: int) -> dict[str, Any]:
    """The scores of all that `--env` would try, and the bet that is made without it."""
    logs, options = case.read(), TrainOptions(seed=seed)
    policies = {
        name: bt.train(logs, **own.given() | {"env": None})
        for name, own in ladder(logs, options.replace(env=case.env)).items()
    }
    bet = best_bet(logs, {name: policies[name] for name in ladder(logs, options)}, options)
    return {"bet": bet.name, "scores": {name: case.play(one) for name, one in policies.items()}}


def mean(runs: list[dict[str, Any]], key: str = "score") -> str:
    values = np.array([run[key] for run in runs])
    error = f" ± {values.std(ddof=1) / np.sqrt(len(runs)):.1f}" if len(runs) > 1 else ""
    return f"{values.mean():.1f}{error}"


def main() -> None:
    parts = ["auto", "algorithms", "regret"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument(
        "--logs", nargs="+", default=[""], help="parts of names, such as Hopper-mixed"
    )
    parser.add_argument("--algorithms", nargs="+", choices=ALGORITHMS, default=ALGORITHMS)
    parser.add_argument("--steps", type=int, default=200_000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--updates", type=int, default=20_000, help="of both sides' algorithms")
    arguments, results = parser.parse_args(), Results("locomotion")
    chosen = [c for c in cases(arguments.steps) if any(part in c.name for part in arguments.logs)]

    def runs(case: Case, name: str, work: Callable[..., Any], **options: Any) -> list[Any]:
        return [
            results.measure(f"{case.name} {name} {seed}", partial(work, case, seed, **options))
            for seed in range(arguments.seeds)
        ]

    if "auto" in arguments.parts:
        rows = []
        for case in chosen:
            found, logger = (
                runs(case, "auto", trained),
                case.scored(case.read().load().returns().mean()),
            )
            names = ", ".join(dict.fromkeys(str(run["chosen"]) for run in found))
            rows.append([case.name, f"{logger:.1f}", mean(found), names, mean(found, "cpu")])
        print_table(["Log", "Logger", "auto", "Chosen", "CPU seconds"], rows)
    if "algorithms" in arguments.parts:
        rows = []
        for case in (case for case in chosen if "-mixed" in case.name):
            for algorithm in arguments.algorithms:
                job = {"algorithm": algorithm, "updates": arguments.updates}
                name = f"{algorithm} {arguments.updates}"
                ours = runs(case, name, trained, **job)
                theirs = runs(case, f"d3rlpy {name}", d3rlpy_trained, **job)
                seconds = [mean(ours, "cpu"), mean(theirs, "cpu")]
                rows.append([case.name, algorithm, mean(ours), mean(theirs), *seconds])
        print_table(["Log", "Algorithm", "backtrail", "d3rlpy", "CPU seconds", "d3rlpy's"], rows)
    if "regret" in arguments.parts:
        rows = []
        for case in chosen:
            found = [
                {"bet": run["scores"][run["bet"]], "best": max(run["scores"].values())}
                for run in runs(case, "candidates", every_candidate)
            ]
            regrets = [{"score": run["best"] - run["bet"]} for run in found]
            rows.append([case.name, mean(found, "bet"), mean(found, "best"), mean(regrets)])
        print_table(["Log", "The bet", "The best candidate", "Regret"], rows)


if __name__ == "__main__":
    main()
