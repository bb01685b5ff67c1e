"""The width of the verdict's interval on real logs, beside that of an independent estimate.

The peer is a textbook doubly robust estimate, with scikit-learn's boosted trees and a normal interval.
Its coverage, and ours, are measured on copies of each log whose outcomes are drawn again from all of
the log's own, so that every policy's true gain is zero.
"""

import argparse
import os
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingRegressor

import backtrail as bt
from benchmarks.harness import Results, print_table

FIRST_SEED = 1000


def hillstrom(data: Path, outcome: str) -> pd.DataFrame:
    table = pd.read_csv(data / "trials" / "hillstrom.csv.gz")
    log = table.drop(columns=["segment", "visit", "conversion", "spend"])
    return log.assign(action=table["segment"], reward=table[outcome], propensity=1 / 3)


def actg(data: Path, outcome: str) -> pd.DataFrame:
    table = pd.read_csv(data / "trials" / "ACTG175.txt", sep=" ")
    log = table[["age", "wtkg", "karnof", "preanti", "race", "gender", "symptom", "cd40", "cd80"]]
    return log.assign(action=table["arms"].astype(str), reward=table[outcome], propensity=0.25)


def open_bandit(data: Path, logger: str) -> pd.DataFrame:
    table = pd.read_csv(data / "obd" / f"{logger}-all.csv.gz")
    log = table[["position", *(f"user_feature_{number}" for number in range(4))]]
    return log.assign(
        action=table["item_id"].astype(str),
        reward=table["click"],
        propensity=table["propensity_score"],
    )


def items(count: int) -> list[str]:
    return [str(item) for item in range(count)]


CASES = {
    "Hillstrom visit, men's e-mail": (partial(hillstrom, outcome="visit"), ["Mens E-Mail"]),
    "Hillstrom conversion": (partial(hillstrom, outcome="conversion"), ["Mens E-Mail"]),
    "Hillstrom spend": (partial(hillstrom, outcome="spend"), ["Mens E-Mail"]),
    "ACTG 175 cd420, arm 1": (partial(actg, outcome="cd420"), ["1"]),
    "ACTG 175 cens": (partial(actg, outcome="cens"), ["1"]),
    "Open Bandit random, half the items": (partial(open_bandit, logger="random"), items(40)),
    "Open Bandit random, ten items": (partial(open_bandit, logger="random"), items(10)),
    "Open Bandit Thompson, uniform": (partial(open_bandit, logger="bts"), items(80)),
}
"""Each policy chooses evenly among some labels."""


def peer_interval(log: pd.DataFrame, labels: list[str], trees: bool) -> tuple[float, float]:
    """Without `trees` its model is the mean, which is the right one on the copies."""
    reward, fold = log["reward"].to_numpy(float), np.arange(len(log)) % 5
    taken = value = np.full(len(log), reward.mean())
    if trees:
        x = pd.get_dummies(log.drop(columns=["action", "reward", "propensity"])).to_numpy(float)
        names, action = np.unique(log["action"], return_inverse=True)
        predicted = np.empty((len(log), len(names)))
        for own in (fold == number for number in range(5)):
            model = HistGradientBoostingRegressor(
                max_depth=3, categorical_features=[0], early_stopping=True, random_state=0
            ).fit(np.column_stack([action, x])[~own], reward[~own])
            for k in range(len(names)):
                predicted[own, k] = model.predict(np.column_stack([np.full(own.sum(), k), x[own]]))
        taken = predicted[np.arange(len(log)), action]
        value = predicted[:, np.isin(names, labels)].mean(axis=1)
    weight = (log["action"].isin(labels) / len(labels) / log["propensity"]).to_numpy()
    gains = value + weight * (reward - taken) - reward
    margin = 1.96 * gains.std(ddof=1) / np.sqrt(len(gains))
    return gains.mean() - margin, gains.mean() + margin


def our_interval(log: pd.DataFrame, labels: list[str]) -> tuple[float, float]:
    logs = bt.read(log, action_kind="discrete")
    gain = bt.evaluate(lambda _: dict.fromkeys(labels, 1 / len(labels)), logs).difference
    return (-np.inf, np.inf) if gain.low is None else (gain.low, gain.high)


def measure(log: pd.DataFrame, labels: list[str], copies: int, peer_copies: int) -> dict:
    def coverage(interval, count: int) -> float:
        held = []
        for seed in range(FIRST_SEED, FIRST_SEED + count):
            reward = np.random.default_rng(seed).choice(log["reward"].to_numpy(), len(log))
            low, high = interval(log[["action", "propensity"]].assign(reward=reward), labels)
            held.append(low <= 0 <= high)
        return float(np.mean(held))

    return {
        "ours": np.ptp(our_interval(log, labels)),
        "peer": np.ptp(peer_interval(log, labels, trees=True)),
        "our coverage": coverage(our_interval, copies),
        "peer coverage": coverage(partial(peer_interval, trees=False), peer_copies),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, default=os.environ.get("BACKTRAIL_DATA", "../shared/data")
    )
    parser.add_argument("--copies", type=int, default=100, help="for our coverage")
    parser.add_argument("--peer-copies", type=int, default=1000)
    arguments, results, rows = parser.parse_args(), Results("widths"), []
    for name, (load, labels) in CASES.items():
        work = partial(
            measure, load(arguments.data), labels, arguments.copies, arguments.peer_copies
        )
        found = results.measure(f"{name}/{arguments.copies}/{arguments.peer_copies}", work)
        widths = [f"{found[side]:.3g}" for side in ("ours", "peer")]
        held = [f"{found[side]:.1%}" for side in ("our coverage", "peer coverage")]
        rows.append([name, *widths, f"{found['ours'] / found['peer']:.2f}", *held])
    print(
        f"Coverage is over {arguments.copies} copies, and {arguments.peer_copies} for the peer.\n"
    )
    print_table(["Log", "Our width", "Peer's", "Ratio", "Our coverage", "Peer's"], rows)


if __name__ == "__main__":
    main()
