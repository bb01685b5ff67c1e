"""The share of the possible gain on catalogues, beside Vowpal Wabbit's on the same logs."""

import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

import backtrail as bt
from benchmarks.catalogue_logs import CATALOGUES, GAMMA, LATER_CATALOGUES, Among, Chooser, World
from benchmarks.harness import Results, print_table, run_peer

_ROLES = ["item", "reward", "propensity", "allowed", "user", "time"]
_LISTED = 4
_WITHOUT_TABLE = "features say nothing"


def shares(world: World, chooser: dict[Among, Chooser]) -> dict:
    return {among: world.share_of_gain(choose, among) for among, choose in chooser.items()}


def ours(world: World, with_table: bool = True) -> dict:
    began, table = time.process_time(), world.table() if with_table else None
    with warnings.catch_warnings(action="ignore", category=bt.BacktrailWarning):
        policy = bt.train(bt.read(world.log(), action_table=table, **world.reading), gamma=GAMMA)
    found = {"verdict": policy.training["evaluation"]["verdict"]}
    found["cpu_seconds"] = time.process_time() - began

    def choose(among: Among, rows: pa.Table) -> list[str]:
        return policy.act(rows, action_table=table and world.table(among))["item"].to_pylist()

    return found | shares(
        world, {a: partial(choose, a) for a in ("logged", "unseen")[: 1 + with_table]}
    )


def by_features(world: World) -> dict:
    """No learner can know an unseen action's own effect, so this is the most that one could get."""
    return {"unseen": world.share_of_gain("best by features", "unseen")}


def _columns(table: pa.Table, like: pa.Table) -> pd.DataFrame:
    """Indicators of the levels, and standardised numbers with 0 for a missing one."""
    frame, known = (
        pd.get_dummies(each.drop_columns([c for c in _ROLES if c in each.column_names]).to_pandas())
        for each in (table, like)
    )
    numbers = known.select_dtypes("number")
    frame[numbers.columns] = ((frame[numbers.columns] - numbers.mean()) / numbers.std()).fillna(0)
    return frame.reindex(columns=known.columns, fill_value=0).astype(float)


def _lines(frame: pd.DataFrame) -> list[str]:
    names = frame.columns.to_numpy()
    return [
        " ".join(
            f"{name}:{value:.4g}"
            for name, value in zip(names[row != 0], row[row != 0], strict=True)
        )
        for row in frame.to_numpy()
    ]


def _write_log(world: World, log: pa.Table, actions: list[str], path: Path) -> None:
    """The default update, `mtr`, reads only the action taken, with the weight 1 / (chance * actions
    listed). So a few actions stand for all, with the chance scaled to give the same weight."""
    catalogue, taken = world.catalogue, np.searchsorted(world.labels, log["item"].to_numpy())
    listed, chances = _LISTED if catalogue.skew else 1, np.ones(len(log))
    if catalogue.logs_propensities:
        chances = log["propensity"].to_numpy() * (catalogue.candidates or catalogue.actions)
    others = "|a other\n" * (listed - 1)
    cells = (
        _lines(_columns(log, log)),
        taken,
        log["reward"].to_numpy(),
        np.minimum(chances / listed, 1),
    )
    with path.open("w") as file:
        for row, action, reward, chance in zip(*cells, strict=True):
            file.write(f"shared |u {row}\n0:{-reward}:{chance} {actions[action]}\n{others}\n")


def vowpal_wabbit(world: World) -> dict:
    """At the setting whose true gain is highest, which no user could know."""
    log, items = world.log(), _columns(world.table("all"), world.table("all"))
    actions = [f"|a {line} |i {key}" for line, key in zip(_lines(items), world.labels, strict=True)]
    probes = {
        "rows": [f"shared |u {column}" for column in ("", *_columns(log, log))],
        "actions": [f"|a {column}" for column in ("nothing:0", *items)],
        "items": [f"|i {key}" for key in world.labels],
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _write_log(world, log, actions, folder / "log")
        for file, lines in probes.items():
            (folder / file).write_text("\n".join(lines))
        found = run_peer("vw", "vw_quality.py", folder)
        probed = dict(np.load(folder / "found.npz"))
    slopes = probed["scores"][:, :, 1:] - probed["scores"][:, :, :1]
    scores = slopes @ items.to_numpy().T + probed["effects"][:, None]

    def choose(own: np.ndarray, among: Among, rows: pa.Table) -> np.ndarray:
        offered = world.places(among)[None]
        if "allowed" in rows.column_names:
            offered = np.searchsorted(world.labels, rows["allowed"].to_pylist())
        values = own[0] + _columns(rows, log).to_numpy() @ (own[1:] - own[0])
        best = np.take_along_axis(values, offered, axis=1).argmax(axis=1)
        return world.labels[np.take_along_axis(offered, best[:, None], axis=1)[:, 0]]

    best = np.argmax([world.value(partial(choose, own, "logged"), "logged", 500) for own in scores])
    chooser = {among: partial(choose, scores[best], among) for among in ("logged", "unseen")}
    return {"setting": found["settings"][best], **shares(world, chooser)}


def report(seeds: range, only: list[str] | None, actions: int) -> None:
    def runs(method: str, work, name: str, worlds: list[World]) -> list[dict]:
        results = Results(f"quality of catalogues {method}")
        return [results.measure(f"{name}/{actions}/{w.seed}", partial(work, w)) for w in worlds]

    def mean(found: list[dict], among: str) -> str:
        return f"{np.mean([run[among] for run in found]):.2f}"

    for title, kinds in (("Developed on", CATALOGUES), ("Made later", LATER_CATALOGUES)):
        table = []
        for name in (name for name in kinds if name in (only or kinds) and name != "no effect"):
            worlds = [kinds[name].sized(actions=actions, rows=20 * actions).draw(s) for s in seeds]
            own, peer = (
                runs("backtrail", ours, name, worlds),
                runs("vw", vowpal_wabbit, name, worlds),
            )
            cells = [mean(found, among) for among in ("logged", "unseen") for found in (own, peer)]
            cells.append(mean(runs("by features", by_features, name, worlds), "unseen"))
            table.append([name, *cells, ", ".join(run["verdict"] for run in own)])
            if name == _WITHOUT_TABLE:
                bare = runs("without a table", partial(ours, with_table=False), name, worlds)
                verdicts = ", ".join(run["verdict"] for run in bare)
                table.append(
                    ["the same, without the table", mean(bare, "logged"), *[""] * 4, verdicts]
                )
        if table:
            header = ["Logged: backtrail", "Vowpal Wabbit", "Unseen: backtrail", "Vowpal Wabbit"]
            print_table([title, *header, "Most from features", "Verdict"], table)
