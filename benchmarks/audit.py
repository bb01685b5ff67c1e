"""How often the audit raises an alarm on clean logs, and how often it names the fix on faulty ones.

python -m benchmarks.audit [LOGS_OF_EACH_KIND] [FIRST_SEED]
"""

import sys
from functools import partial

import numpy as np
import pyarrow as pa

import backtrail as bt
from backtrail.audit import audit
from benchmarks.audit_logs import CLEAN, FAULTY
from benchmarks.harness import Results, print_table


def findings(process, seed):
    table, options = process(np.random.default_rng(seed))
    logs = bt.read(pa.table(table), **options)
    return audit(logs, logs.options)


def alarms(process, seeds):
    return [[finding.kind for finding in findings(process, seed)] for seed in seeds]


def told(process, fix, seeds):
    return sum(
        any(each.undermines and each.fix.startswith(fix) for each in findings(process, seed))
        for seed in seeds
    )


def main(count=200, first=1000):
    results, seeds, rows = Results(f"audit-{count}-{first}"), range(first, first + count), []
    for name, process in CLEAN.items():
        raised = list(filter(None, results.measure(name, partial(alarms, process, seeds))))
        kinds = sorted({kind for kinds in raised for kind in kinds})
        rows.append([name, f"{len(raised)} of {count}", ", ".join(kinds)])
    print_table(["Clean log", "Alarms", "Their kinds"], rows)
    rows = []
    for name, (process, fix) in FAULTY.items():
        found = results.measure(name, partial(told, process, fix, seeds[: count // 4]))
        rows.append([name, f"{found} of {count // 4}"])
    print_table(["Faulty log", "Right fix named"], rows)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
