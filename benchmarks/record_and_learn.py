"""Record random play, train on it and roll out, with nothing but the command line.

The team task is `simple_speaker_listener` of the mpe2 package: a speaker sees which landmark is the
goal and says one of three words, and a listener that hears only the word must move there.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import Results, hardware, print_table, run_json

TEAM = ["--policy-of", "speaker_0=speaker", "--policy-of", "listener_0=listener"]
TASKS = {
    "CartPole-v1": (2000, ["--algorithm", "cql"]),
    "Pendulum-v1": (500, ["--algorithm", "td3"]),
    "mpe2.simple_speaker_listener_v4": (2000, ["--algorithm", "dqn", "--gamma", 0.9, *TEAM]),
}


def backtrail(*arguments):
    return run_json([sys.executable, "-m", "backtrail", *arguments, "--json"])


def record_and_learn(env, episodes, training):
    with tempfile.TemporaryDirectory() as folder:
        logs, policy = Path(folder) / "logs", Path(folder) / "policy"
        rolling = ["--env", env, "--episodes"]
        return {
            "random": backtrail("rollout", "random", *rolling, episodes, "--record", logs),
            "inspected": backtrail("inspect", logs)["mean_return"],
            "updates": backtrail("train", logs, "--out", policy, *training)["updates"],
            "learned": backtrail("rollout", policy, *rolling, 100, "--seed", 1_000_000),
        }


def shown(rollout):
    return f"{rollout['mean_return']:.2f} ± {rollout['standard_error']:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--share", type=float, default=1, help="of the episodes to record")
    parser.add_argument("--updates", type=int, help="in place of train's default")
    given = parser.parse_args()
    results, rows = Results(f"record_and_learn-{given.share:g}-{given.updates}"), []
    updates = ["--updates", given.updates] if given.updates else []
    for env, (episodes, training) in TASKS.items():
        task = env, round(given.share * episodes), training + updates
        found = results.measure(env, lambda task=task: record_and_learn(*task))
        random = [f"{task[1]:,}", shown(found["random"]), f"{found['inspected']:.2f}"]
        rows.append([env, *random, training[1], f"{found['updates']:,}", shown(found["learned"])])
    print(f"{hardware()}; mean return ± standard error, over 100 episodes for the learned policy\n")
    header = ["Environment", "Episodes", "Random", "`inspect`", "Algorithm", "Updates", "Learned"]
    print_table(header, rows)


if __name__ == "__main__":
    main()
