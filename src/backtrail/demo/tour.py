"""The whole job on the built-in process: write its log, train, evaluate, and compare with the truth."""

import itertools
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from backtrail.demo.process import ROLES, Process
from backtrail.spec import OptionError

_DEFAULT_FOLDER = "backtrail-demo"
_LOG, _POLICY, _REPORT, _ACTIONS = _WRITTEN = (
    "decisions.csv",
    "policy",
    "report.html",
    "actions.csv",
)


def free_folder(asked: Path | None) -> Path:
    """A folder in which the demo overwrites nothing. The default gets a number if it is taken."""
    if asked is None:
        numbered = (Path(f"{_DEFAULT_FOLDER}-{number}") for number in itertools.count(2))
        return next(x for x in itertools.chain([Path(_DEFAULT_FOLDER)], numbered) if not x.exists())
    for path in (asked / name for name in _WRITTEN):
        if asked.is_file() or path.exists():
            taken = asked if asked.is_file() else path
            raise OptionError(
                f"{taken} exists, and the demo overwrites nothing. Give another --out."
            )
    return asked


def take_tour(
    folder: Path, episodes: int, options: dict[str, Any], say: Callable[[str], None]
) -> dict[str, Any]:
    """`options` are those of `train`."""
    from backtrail import jobs
    from backtrail.logs import read, write_table

    shop, log = Process(), folder / _LOG
    write_table(shop.simulate(episodes, options.get("seed", 0)), log)
    logs = read(log, **dict[str, Any](ROLES))
    say(
        f"A shop made {logs.rows:,} offers to {episodes:,} customers, and logged them in {log}.\n"
        "Discounts earn most today and cost more later. The learner sees only that file."
    )
    policy = jobs.train(logs, out=folder / _POLICY, progress=True, **options)
    evaluation = jobs.evaluate(policy, logs)
    evaluation.report(folder / _REPORT)
    policies = {
        "short_sighted": shop.short_sighted,
        "logging": shop.logging,
        "learned": policy,
        "best": shop.best(policy.gamma),
    }
    return {
        "logs": str(log),
        "policy": str(folder / _POLICY),
        "report": str(folder / _REPORT),
        "rows": logs.rows,
        "episodes": episodes,
        "true_values": {name: shop.value(one, policy.gamma) for name, one in policies.items()},
        "share_of_gain": shop.share_of_gain(policy, policy.gamma),
        "verdict": evaluation.verdict,
        "evaluation": evaluation.to_dict(),
        "commands": _commands(folder, options),
    }


def _commands(folder: Path, options: dict[str, Any]) -> list[str]:
    def flags(values: dict[str, Any]) -> list[str]:
        return [word for name, value in values.items() for word in (f"--{name}", str(value))]

    log, policy, report, actions = (str(folder / name) for name in _WRITTEN)
    commands = [
        ["inspect", log, *flags(ROLES)],
        ["train", log, *flags(ROLES | options), "--out", policy],
        ["evaluate", policy, log, "--report", report],
        ["act", policy, log, "--out", actions],
    ]
    return [shlex.join(["backtrail", *command]) for command in commands]
