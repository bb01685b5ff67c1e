"""What is in a log, in one pass over its blocks."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from backtrail.episodes import ActionTable, Column, Columns, End, Episodes, concatenate
from backtrail.episodes.blocks import episode_range
from backtrail.logs import diagnosis
from backtrail.logs.ingest.facts import near_twins
from backtrail.logs.ingest.roles import NONE, ROLES
from backtrail.spec import DiscreteActions, Feature
from backtrail.spec.plain import plain

if TYPE_CHECKING:
    from backtrail.logs.log import Logs

_SAMPLE_ROWS, _SAMPLE_BYTES, _SAMPLE_EPISODES = 20_000, 2**26, 1_000_000
_BARS = 20


@dataclass
class _Range:
    """Of the values that are present."""

    count: int = 0
    missing: int = 0
    total: float = 0.0
    low: float = np.inf
    high: float = -np.inf

    def add(self, values: Column) -> None:
        if values.dtype.kind == "f" and np.isnan(values.sum(dtype=float)):
            present = values[~np.isnan(values)]
            self.missing, values = self.missing + values.size - present.size, present
        if values.size:
            self.count, self.total = self.count + values.size, self.total + values.sum(dtype=float)
            self.low, self.high = (
                min(self.low, values.min().item()),
                max(self.high, values.max().item()),
            )

    def described(self) -> dict[str, Any]:
        return {
            "min": self.low,
            "mean": self.total / self.count if self.count else None,
            "max": self.high,
        }


@dataclass
class _Totals:
    ranges: dict[str, _Range] = field(default_factory=dict)
    counts: dict[str, Column] = field(default_factory=dict)
    terminated_at: Counter[int] = field(default_factory=Counter)
    agents: dict[str, Column] = field(default_factory=dict)
    sums: Counter[str] = field(default_factory=Counter)
    lengths: list[Column] = field(default_factory=list)
    returns: list[Column] = field(default_factory=list)

    def range(self, name: str) -> _Range:
        return self.ranges.setdefault(name, _Range())

    def count(self, name: str, codes: Column, size: int, weights: Column | None = None) -> None:
        self.counts[name] = self.counts.get(name, 0) + np.bincount(codes, weights, size)

    def add(self, block: Episodes, every: int) -> None:
        returns, last = block.as_logged(block.returns()), block.last_rows
        known = slice(None) if block.observed is None else block.observed
        rewards = block.as_logged(block.reward)[known]
        self.range("length").add(block.lengths)
        # An episode whose rewards are all unknown has no return.
        seen = (
            returns if block.observed is None else returns[np.unique(block.episode_of_row[known])]
        )
        self.range("return").add(seen)
        self.range("reward").add(rewards)
        for name, values in block.outcomes.items():
            self.range(f"outcome/{name}").add(values)
        self.lengths.append(block.lengths[::every].copy())
        self.returns.append(seen[::every].copy())
        self.count("ends", block.ends, len(End))
        lengths, times = np.unique(block.lengths[block.ends == End.TERMINATED], return_counts=True)
        self.terminated_at.update(dict(zip(lengths.tolist(), times.tolist(), strict=True)))
        without = last[(block.ends != End.TERMINATED) & ~np.isin(last, block.after_rows)]
        self.sums.update(
            without_target=len(without),
            reward=np.abs(block.reward).sum(),
            stranded_reward=np.abs(block.reward[without]).sum(),
        )
        if isinstance(actions := block.spec.actions, DiscreteActions):
            self.count("action", block.action, actions.size)
            self.count("action_observed", block.action[known], actions.size)
            self.count("action_reward", block.action[known], actions.size, rewards)
        if block.propensity is not None:
            self.range("propensity").add(block.propensity)
        if block.time is not None:
            self.range("time").add(
                block.time.view(np.int64) if block.time.dtype.kind == "M" else block.time
            )
        if block.agent is not None:
            agents, codes = np.unique(block.agent, return_inverse=True)
            sums = np.stack([np.bincount(codes, x) for x in (block.lengths, None, returns)], axis=1)
            for agent, found in zip(agents.tolist(), sums, strict=True):
                self.agents[agent] = self.agents.get(agent, 0) + found

    def add_features(self, features: Sequence[Feature], columns: Columns) -> None:
        for feature in features:
            values = columns[feature.name]
            if feature.kind == "category":
                self.count(f"feature/{feature.name}", values + 1, len(feature.categories) + 1)
            else:
                self.range(f"feature/{feature.name}").add(values)

    def described(self, feature: Feature) -> dict[str, Any]:
        about: dict[str, Any] = {"name": feature.name, "kind": feature.kind, "shape": feature.shape}
        if (counts := self.counts.get(f"feature/{feature.name}")) is not None:
            top = np.argsort(-counts[1:], kind="stable")[:10]
            shares = counts / counts.sum()
            about["top"] = [{"value": feature.categories[i], "share": shares[i + 1]} for i in top]
            about |= {"missing": shares[0], "categories": len(feature.categories)}
        elif found := self.ranges.get(f"feature/{feature.name}"):
            about |= {"missing": found.missing / (found.missing + found.count), **found.described()}
        return about


def summarise(logs: "Logs", feature_statistics: bool = True) -> dict[str, Any]:
    """Totals are exact. Histograms and medians rest on at most a million episodes.

    The audit is part of the `feature_statistics`, which `convert` goes without.
    """
    totals, samples, is_clock = _Totals(), list[Episodes](), False
    share = min(_SAMPLE_ROWS / max(logs.rows, 1), _SAMPLE_BYTES / max(logs.nbytes, 1))
    for block in logs.blocks():
        totals.add(block, every=logs.episodes // _SAMPLE_EPISODES + 1)
        if feature_statistics:
            totals.add_features(block.spec.features, block.features)
        if sum(sample.rows for sample in samples) < 2 * share * logs.rows:
            head = episode_range(block, 0, min(len(block), int(np.ceil(share * len(block)))))
            samples.append(head.take(np.arange(len(head))))  # A copy, so that the block can go.
        is_clock = block.time is not None and block.time.dtype.kind == "M"
    ends = totals.counts.get("ends", np.zeros(len(End), int))
    summary: dict[str, Any] = {
        "format": logs.format,
        "rows": logs.rows,
        "episodes": logs.episodes,
        "mean_return": totals.range("return").described()["mean"],
        "ends": {end.name.lower(): ends[end] for end in End},
        "unflagged_ends": logs.unflagged,
        "transitions": logs.rows - totals.sums["without_target"],
        "roles": _roles(logs),
        "actions": _actions(logs, totals),
        "action_table": logs.action_table and _action_table(logs.action_table, totals),
        "features": [totals.described(feature) for feature in logs.spec.features],
        "lengths": _spread(totals.range("length"), totals.lengths),
        "returns": _spread(totals.range("return"), totals.returns),
        "rewards": totals.range("reward").described(),
        "outcomes": {
            name.removeprefix("outcome/"): found.described()
            for name, found in totals.ranges.items()
            if name.startswith("outcome/")
        },
        "propensities": totals.range("propensity").described()
        if totals.range("propensity").count
        else None,
        "period": _period(totals.range("time"), is_clock),
        "agents": {
            agent: {"rows": int(rows), "episodes": int(count), "mean_return": total / count}
            for agent, (rows, count, total) in sorted(totals.agents.items())
        },
    }
    warnings = list(logs.warnings)
    if unknown := logs.rows - totals.range("reward").count:
        warnings.append(f"The reward is unknown on {unknown:,} of {logs.rows:,} rows.")
    if samples:
        stranded = totals.sums["stranded_reward"] / (totals.sums["reward"] or 1)
        sample = concatenate(samples)
        warnings += diagnosis.of_ends(logs.options, summary, totals.terminated_at, stranded, sample)
        warnings += diagnosis.of_totals(summary)
        warnings += diagnosis.of_sample(sample)
        warnings += [x for x in near_twins(logs.spec) if x not in warnings]
    if feature_statistics:
        summary["findings"] = [finding.to_dict() for finding in logs.findings]
        warnings += [finding.message for finding in logs.findings]
    return dict(plain(summary | {"warnings": warnings}))


def _roles(logs: "Logs") -> dict[str, Any]:
    taken = {role: getattr(logs.options, role) for role in (*ROLES, "rewards")}
    return {role: names for role, names in taken.items() if names and names not in (NONE, (NONE,))}


def _actions(logs: "Logs", totals: _Totals) -> dict[str, Any]:
    about = logs.spec.actions.model_dump()
    if (counts := totals.counts.get("action")) is not None:
        with np.errstate(invalid="ignore"):
            rewards = totals.counts["action_reward"] / totals.counts["action_observed"]
        about |= {"counts": counts, "shares": counts / counts.sum(), "mean_rewards": rewards}
    return about


def _action_table(table: ActionTable, logged: _Totals) -> dict[str, Any]:
    """Of the listed actions. Rows that were logged under an earlier description count for them."""
    current, totals = table.current(), _Totals()
    totals.add_features(current.features, current.columns)
    owners = current.places(table.ids)
    counts = logged.counts.get("action", np.zeros(len(table)))
    rows = np.bincount(owners + 1, counts, len(current) + 1)[1:].astype(int)
    return {
        "key": table.key,
        "actions": len(current),
        "features": [totals.described(feature) for feature in current.features] if current else [],
        "rows_per_action": {
            name: measure(rows) if current else None
            for name, measure in (("min", np.min), ("median", np.median), ("max", np.max))
        },
        "never_logged": [current.labels[place] for place in np.flatnonzero(rows == 0)],
        "not_listed": [*dict.fromkeys(table.ids[place] for place in np.flatnonzero(owners < 0))],
        "earlier_descriptions": sum(a != b for a, b in zip(table.ids, table.labels, strict=True)),
    }


def _spread(found: _Range, samples: list[Column]) -> dict[str, Any]:
    if not found.count:
        return found.described() | {"median": None, "histogram": {"edges": [], "counts": []}}
    values = np.concatenate(samples)
    if values.dtype.kind == "i" or found.high - found.low <= 1e-9 * abs(found.high):
        width = max(1, np.ceil((found.high - found.low + 1) / _BARS), 1e-9 * abs(found.high))
        edges = (
            found.low
            - width / 2
            + width * np.arange((found.high - found.low) // width + 2 + (width > 1))
        )
    else:
        edges = np.linspace(found.low, found.high, _BARS + 1)
    histogram = {"edges": edges, "counts": np.histogram(values, edges)[0]}
    return found.described() | {"median": np.median(values), "histogram": histogram}


def _period(found: _Range, is_clock: bool) -> dict[str, Any] | None:
    if not found.count:
        return None
    first, last = (
        f"{np.datetime64(int(x), 'us').astype('M8[s]')}Z" if is_clock else x
        for x in (found.low, found.high)
    )
    return {"first": first, "last": last}
