"""Single-row requests with logging on, beside an empty route of the same server, on loopback.

The load comes from `wrk`, which must be installed, and shares this machine with the server.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from fastapi import Response

import backtrail as bt
from backtrail.demo import FEATURES, ROLES, simulate
from backtrail.serving import create_app
from backtrail.serving.options import ServeOptions
from backtrail.serving.server import answer_on, bind
from benchmarks.harness import (
    ROOT,
    Results,
    hardware,
    print_table,
    run_json,
)

POLICIES = {
    "mlp 64,64": {"hidden": (64, 64)},
    "mlp 256,256": {"hidden": (256, 256)},
    "gru 64": {"hidden": (64,), "encoder": "gru"},
}
CONNECTIONS = (1, 16)
REPORT = """
function done(summary, latency)
  local errors = summary.errors
  print(string.format('{"requests": %d, "rate": %f, "median": %f, "p99": %f, "errors": %d}',
    summary.requests, summary.requests / summary.duration * 1e6,
    latency:percentile(50), latency:percentile(99),
    errors.connect + errors.read + errors.write + errors.status + errors.timeout))
end
"""
# The requests are built beforehand, so that the load costs little of the machine.
POSTS = """
local requests, turn = {}, 0
function init()
  for body in io.lines("bodies") do
    table.insert(requests, wrk.format("POST", nil, {["Content-Type"] = "application/json"}, body))
  end
end
function request()
  turn = turn % #requests + 1
  return requests[turn]
end
"""


def be_the_server(policy, log):
    """`backtrail serve`, with one more route that does nothing."""

    async def empty(request):
        return Response(b"{}", media_type="application/json")

    app = create_app(policy, log=log)
    app.add_route("/empty", empty, ["GET"])
    app.router.routes.insert(0, app.router.routes.pop())
    with bind(ServeOptions(port=0)) as listener:
        listener.listen()
        print(listener.getsockname()[1], flush=True)
        answer_on(listener, app)


@contextmanager
def server(policy, log):
    command = [sys.executable, "-m", "benchmarks.serving", "--serve", policy, log]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT) as process:
        try:
            address = f"http://127.0.0.1:{int(process.stdout.readline())}"
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            opener.open(f"{address}/health").close()
            yield address
        finally:
            process.terminate()


def measure(options, seconds):
    table, found = simulate(500), {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        policy = bt.train(
            bt.read(table, **ROLES), algorithm="dqn", updates=10, explore=0.1, **options
        )
        policy.save(folder / "policy")
        rows = table.select(["user", *FEATURES]).to_pylist()
        (folder / "bodies").write_text("\n".join(json.dumps({"rows": [row]}) for row in rows))
        (folder / "empty.lua").write_text(REPORT)
        (folder / "act.lua").write_text(POSTS + REPORT)
        with server(folder / "policy", folder / "log") as address:
            for connections in CONNECTIONS:
                for route in ("empty", "act"):
                    load = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "-s", f"{route}.lua"]
                    found[f"{route} {connections}"] = run_json(
                        [*load, f"{address}/{route}"], cwd=folder
                    )
        answered = sum(found[f"act {connections}"]["requests"] for connections in CONNECTIONS)
        if any(one["errors"] for one in found.values()) or bt.read(folder / "log").rows < answered:
            raise RuntimeError(f"Some requests failed, or were not logged: {found}")
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=5, help="of each load")
    parser.add_argument("--policy", choices=POLICIES, action="append", help="default: all")
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.serve:
        return be_the_server(*given.serve)
    results, rows = Results(f"serving-{given.seconds}"), []
    for name in given.policy or POLICIES:
        found = results.measure(name, partial(measure, POLICIES[name], given.seconds))
        for connections in CONNECTIONS:
            empty, act = found[f"empty {connections}"], found[f"act {connections}"]
            rates = [
                f"{empty['rate']:,.0f}",
                f"{act['rate']:,.0f}",
                f"{act['rate'] / empty['rate']:.2f}",
            ]
            rows.append(
                [name, connections, *rates, *(f"{act[k] / 1000:.2f}" for k in ("median", "p99"))]
            )
    print(f"{hardware()}\n")
    header = [
        "Policy",
        "Connections",
        "Empty route, per s",
        "/act, per s",
        "Ratio",
        "Median, ms",
        "p99, ms",
    ]
    return print_table(header, rows)


if __name__ == "__main__":
    main()
