"""One decision among many candidates, beside Vowpal Wabbit's `predict` from Python.

Both learn from one log, with the same features and their interactions, and explore a tenth of the
time. A served decision is timed by its client over loopback, so it includes HTTP, reading the JSON,
the draw and the write to the decision log. Vowpal Wabbit is timed within its process, and gives the
probabilities without drawing or logging. Neither time includes making the request's text.
"""

import argparse
import http.client
import json
import statistics
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np

import backtrail as bt
from benchmarks.catalogue_logs import CATALOGUES
from benchmarks.harness import Results, hardware, print_table, run_peer, timed
from benchmarks.serving import server

WAYS = {
    "act": "`Policy.act`, among the policy's table",
    "table": "Served, among the table",
    "carried": "Served, candidates and their features in the request",
    "parsed": "Vowpal Wabbit, examples parsed beforehand",
    "text": "Vowpal Wabbit, candidates and their features as text",
}


def median_milliseconds(decide, requests):
    return 1000 * statistics.median(timed(partial(decide, request)) for request in requests)


def post(connection, body):
    connection.request("POST", "/act", body, {"Content-Type": "application/json"})
    (decision,) = json.loads(connection.getresponse().read())["decisions"]
    assert 0 < decision["propensity"] < 1


def measure(algorithm, count, calls):
    world = CATALOGUES["thresholds"].sized(actions=count, rows=20 * count, unseen=count).draw(0)
    log, rng = world.log(), np.random.default_rng(0)
    logs = bt.read(log, action_table=world.table(), **world.reading)
    policy = bt.train(logs, algorithm=algorithm, explore=0.1)
    users = log.drop_columns(["item", "reward", "propensity"]).slice(0, calls).to_pylist()
    # Each request carries another half of the catalogue, so that no work can be done once for all.
    every = np.array(world.table("all").to_pylist())
    carried = [{"candidates": rng.permutation(every)[:count].tolist()} for _ in users]
    found = {"act": median_milliseconds(policy.act, users)}
    with tempfile.TemporaryDirectory() as name:
        policy.save((folder := Path(name)) / "policy")
        with server(folder / "policy", folder / "log") as address:
            connection = http.client.HTTPConnection(address.removeprefix("http://"))
            for way, extras in (("table", [{}] * len(users)), ("carried", carried)):
                requests = zip(users, extras, strict=True)
                bodies = [json.dumps({"rows": [user]} | more).encode() for user, more in requests]
                found[way] = median_milliseconds(partial(post, connection), bodies)
        with warnings.catch_warnings(action="ignore"):  # They have no rewards.
            assert bt.read(folder / "log").rows == 2 * len(users)
        given = {"items": world.table().to_pylist(), "users": users, "log": log.to_pylist()}
        (folder / "given.json").write_text(json.dumps(given))
        return found | run_peer("vw", "vw_predict.py", folder / "given.json")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--candidates", type=int, default=1000)
    parser.add_argument("--calls", type=int, default=200, help="decisions per timing")
    parser.add_argument("--algorithm", default="auto")
    given = parser.parse_args()
    sizes = given.algorithm, given.candidates, given.calls
    found = Results("candidates").measure(str(sizes), partial(measure, *sizes))
    print(f"{hardware()}\n")
    print_table(
        [
            f"One decision among {given.candidates:,}",
            "Median, ms",
            "Against parsed",
            "Against text",
        ],
        [
            [
                title,
                f"{found[way]:.2f}",
                *(f"{found[way] / found[own]:.2f}×" for own in ("parsed", "text")),
            ]
            for way, title in WAYS.items()
        ],
    )


if __name__ == "__main__":
    main()
