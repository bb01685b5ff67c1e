"""Collection without environment or network, beside RLlib's episode objects; and its memory.

At every step all agents get a stack of 4 frames and their last action as inputs, and hand in a
step with one extra output. Every 32 steps a padded training batch with the same views is taken out.
"""

import argparse
import math
import time
from functools import partial
from pathlib import Path

import numpy as np

from backtrail.collect import Collector
from backtrail.episodes import View
from benchmarks.collect_workload import CHUNK, FRAMES, checksum, first_observations, steps
from benchmarks.harness import Results, hardware, print_table, run_peer

SHARED_STEPS = 4 * CHUNK
VIEWS = {
    "frames": View("obs", range(1 - FRAMES, 1)),
    "previous_action": View("action", -1),
    "next_obs": View("obs", 1),
}


def resident_megabytes():
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmRSS:")[1].split()[0]) / 1024


def collect(agents, count, time_major=False):
    collector = Collector(
        VIEWS, spec={"action": ((), np.int64)}, chunk_length=CHUNK, time_major=time_major
    )
    first, names, memory = first_observations(agents), np.arange(agents), []
    handles, start = collector.start(first, episode=0, agent=names), time.process_time()
    for step, observations, actions, rewards, ended in steps(agents, count):
        inputs = collector.inputs()
        collector.step(
            handles,
            action=actions,
            reward=rewards,
            observation=observations,
            terminated=ended,
            truncated=False,
            value=rewards,
        )
        handles[ended] = collector.start(first[ended], episode=step + 1, agent=names[ended])
        if step % CHUNK == CHUNK - 1:
            batch = collector.batch()
            memory.append(resident_megabytes())
    rate = agents * count / (time.process_time() - start)
    shared = [batch[name] for name in ("obs", "action", "reward", "value", *VIEWS)]
    return {
        "rate": rate,
        "checksum": checksum(inputs["frames"], inputs["previous_action"], *shared),
        "memory": [max(memory[: math.ceil(share * len(memory))]) for share in (0.1, 0.5, 1)],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=10_000_000, help="agent-steps on our side")
    given = parser.parse_args()
    agents, results = given.agents, Results(f"collect-{given.agents}-{given.steps}")
    count = CHUNK * math.ceil(given.steps / agents / CHUNK)

    theirs = results.measure(
        "rllib", lambda: run_peer("rllib", "rllib_collect.py", agents, SHARED_STEPS)
    )
    rows, memory = [["RLlib's SingleAgentEpisode", f"{theirs['rate']:,.0f}", "1"]], {}
    for layout, time_major in (("batch-major", False), ("time-major", True)):
        ours = results.measure(layout, partial(collect, agents, count, time_major))
        same = collect(agents, SHARED_STEPS, time_major)
        if not math.isclose(same["checksum"], theirs["checksum"], rel_tol=1e-9):
            raise RuntimeError(f"The two sides built different outputs: {same}, {theirs}")
        ratio, memory[layout] = ours["rate"] / theirs["rate"], ours["memory"]
        rows.append([f"backtrail, {layout}", f"{ours['rate']:,.0f}", f"{ratio:.0f}"])
    print(f"{hardware()}; {agents:,} agents\n")
    print_table(["Collector", "Agent-steps per CPU second", "Ratio"], rows)
    print_table(
        ["Agent-steps", "Highest resident memory so far, MB"],
        [
            [f"{share * agents * count:,.0f}", f"{peak:.1f}"]
            for share, peak in zip((0.1, 0.5, 1), memory["batch-major"], strict=True)
        ],
    )


if __name__ == "__main__":
    main()
