"""Show that Minari and RLlib themselves load, list and play what `convert` writes.

    python -m benchmarks.interop [--episodes N]

Each library reads the files in its own environment and reports what it found. The run fails if that
differs from the source table.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa

from backtrail.logs import read
from benchmarks.harness import print_table, run_peer

STEPS = 20


def source_tables(episodes: int) -> dict[str, dict]:
    """The columns of three kinds of log."""
    random = np.random.default_rng(0)
    states = random.normal(size=(episodes, STEPS + 1, 4)).astype(np.float32)
    rows = episodes * STEPS
    episode, step = np.divmod(np.arange(rows), STEPS)
    common = {
        "episode": episode,
        "reward": random.normal(size=rows),
        "terminated": (step == STEPS - 1) & (episode % 2 == 0),
        "truncated": (step == STEPS - 1) & (episode % 2 == 1),
    }
    now, then = states[:, :-1].reshape(rows, 4), states[:, 1:].reshape(rows, 4)
    vectors = common | {"obs": now, "next_obs": then}
    plans = np.array(["free", "paid"])
    return {
        "discrete": vectors | {"action": random.integers(3, size=rows)},
        "continuous": vectors | {"action": random.uniform(-2, 2, (rows, 2)).astype(np.float32)},
        "business": common
        | {
            "balance": now[:, 0],
            "plan": pa.array(plans[(now[:, 1] > 0).astype(int)]),
            "next_balance": then[:, 0],
            "next_plan": pa.array(plans[(then[:, 1] > 0).astype(int)]),
            "action": pa.array(random.choice(["call", "email", "nothing"], rows)),
        },
    }


def figures(columns: dict, library: str) -> dict[str, float]:
    def first_entries(*names: str) -> float:
        values = next(columns[name] for name in names if name in columns)
        return float(values.reshape(len(values), -1)[:, 0].sum(dtype=float))

    actions = np.asarray(columns["action"])
    if actions.dtype.kind == "f" and library == "RLlib":
        actions = actions / 2  # From -2..2 to -1..1.
    if actions.dtype == object:
        actions = np.unique(actions, return_inverse=True)[1]
    return {
        "steps": len(columns["reward"]),
        "terminated": int(columns["terminated"].sum()),
        "truncated": int(columns["truncated"].sum()),
        "rewards": float(columns["reward"].sum()),
        "actions": float(actions.sum(dtype=float)),
        "observations": first_entries("obs", "balance"),
        "next observations": first_entries("next_obs", "next_balance"),
    }


def write_logs_to_clone(folder: Path) -> None:
    """At the observation 1 the logger gives about 10.5 of 10..50, or the last of three labels."""
    random = np.random.default_rng(0)
    seen = random.choice([-1.0, 1.0], 2000)
    rows = {"x": seen, "reward": np.zeros(len(seen))}
    doses = np.where(seen > 0, 10.5, 40) + random.uniform(-0.5, 0.5, len(seen))
    read(rows | {"action": doses}, action_bounds=(10, 50)).write(folder / "dose", to="rllib")
    labels = np.where(seen > 0, 9, random.choice([1, 5], len(seen)))
    read(rows | {"action": labels}).write(folder / "label", to="rllib")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=50)
    tables = source_tables(parser.parse_args().episodes)
    with tempfile.TemporaryDirectory() as scratch:
        for name, columns in tables.items():
            for to in ("minari", "rllib"):
                bounds = (-2, 2) if name == "continuous" else None
                read(columns, action_bounds=bounds).write(Path(scratch) / to / f"{name}-v0", to=to)
        write_logs_to_clone(Path(scratch))
        peers = run_peer("rllib", "load_converted.py", scratch)
    rows, agree = [], True
    for name, columns in tables.items():
        for library, logs in peers["loaded"].items():
            expected = figures(columns, library)
            found = [logs[f"{name}-v0"][key] for key in expected]
            agree &= np.allclose(found, list(expected.values()), atol=1e-3)
            rows.append([name, f"due in {library}", *(f"{x:.6g}" for x in expected.values())])
            rows.append([name, library, *(f"{value:.6g}" for value in found)])
    print_table(["Log", "Read by", *expected], rows)
    dose, label = peers["played"]["dose"], peers["played"]["label"]
    print(f"Minari lists: {', '.join(peers['listed'])}.")
    print(f"RLlib's clones play {dose:.2f} for a logged 10.5, and {label:g} for the third label.")
    if not (agree and len(peers["listed"]) == len(tables) and abs(dose - 10.5) < 2 and label == 2):
        raise SystemExit("A library found something other than the source.")


if __name__ == "__main__":
    main()
