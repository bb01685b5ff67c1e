"""Every process of the calibration. As a script, which the release can run, it prints verdicts."""

import json
import sys
from dataclasses import replace

from benchmarks.calibration_logs import CASES, Case
from benchmarks.processes import PROCESSES, Process


def _case(process: Process) -> Case:
    gain, options = process.truth()[1], {"gamma": process.gamma}
    return Case(process.simulate, process.rule, gain, process.reading, options)


def all_cases() -> dict[str, Case]:
    cases = {name: _case(process) for name, process in PROCESSES.items()}
    for name in ("40 steps", "40 steps, no effect"):
        options = cases[name].options | {"effect_steps": 0}
        cases[f"{name}, effects of 0 steps"] = replace(cases[name], options=options)
    return cases | CASES


if __name__ == "__main__":
    case, first, count = all_cases()[sys.argv[1]], int(sys.argv[2]), int(sys.argv[3])
    verdicts = [case.judge(seed).verdict for seed in range(first, first + count)]
    print(json.dumps({"runs": [{"verdict": verdict} for verdict in verdicts]}))
