"""The examples of one file, gathered and then handed on as rows and a table of actions."""

import hashlib
import io
import re
from array import array
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from backtrail.episodes import ActionTable, Column
from backtrail.episodes.history import merge_tables
from backtrail.interop.vw.features import MAX_COLUMNS, SparseRows, Tokens
from backtrail.spec import LogError, ReadOptions
from backtrail.spec.limits import MAX_LABELS
from backtrail.storage import LogFile
from backtrail.tables.arrays import feature_array, label_array, with_lengths
from backtrail.tables.encodings import find_encoding, text_blocks
from backtrail.tables.format import Content
from backtrail.tables.options import TableOptions

_CELLS_PER_BATCH = 2**21
_LONGEST_LABEL = 60
_FEW_ACTIONS = 10
_NOTES = {
    "unlabelled": "{:,} examples have no cost, and are left out",
    "skipped": "{:,} events are marked _skipLearn, and are left out",
    "rewards": "{:,} lines hold a reward and no decision, and are left out",
    "summed": "{:,} events have no _label_cost, so their reward is the sum of the values in 'o'",
    "touching": (
        "{:,} labels touch the bar that follows them. They are read as labels, though Vowpal "
        "Wabbit itself takes them for tags"
    ),
}


@dataclass(kw_only=True)
class Example:
    features: Tokens
    candidates: Sequence[int] | None = None
    """The numbers of the actions on offer: as `Actions` gives them, or as `--cb` does."""
    action: int | None = None
    cost: float | None = None
    probability: float | None = None
    more: dict[str, Any] = field(default_factory=dict)
    """Its tag, time, id or weight."""


class Actions:
    """Each distinct description of an action has a number, and is parsed only once."""

    def __init__(self) -> None:
        self.rows, self.ids = SparseRows(), list[str]()
        self._numbers: dict[Hashable, int] = {}

    def numbers(
        self, texts: Sequence[Any], parse: Callable[[Any], tuple[str, Tokens]]
    ) -> list[int]:
        """Of one example's actions. Where it has two alike, the second is another action."""
        known = self._numbers
        numbers = [
            known[text] if text in known else self._add(text, *parse(text)) for text in texts
        ]
        if len(set(numbers)) < len(numbers):
            seen = Counter[int]()
            for place, number in enumerate(numbers):
                seen[number] += 1
                if (key := (number, seen[number])) in known:
                    numbers[place] = known[key]
                elif seen[number] > 1:
                    name = f"{self.ids[number]}#{seen[number]}"
                    numbers[place] = self._add(key, name, parse(texts[place])[1])
        return numbers

    def _add(self, key: Hashable, name: str, tokens: Tokens) -> int:
        if len(self.ids) == MAX_LABELS:
            raise ValueError(
                f"the actions have more than the limit of {MAX_LABELS:,} different descriptions. "
                "Move features that depend on the user to the shared ones"
            )
        self._numbers[key] = len(self.ids)
        self.ids.append(name or _name(tokens))
        self.rows.add(tokens)
        return len(self.ids) - 1


def _name(tokens: Tokens) -> str:
    """An action without a tag goes by its features, or by their hash if they are long."""
    text = " ".join(
        sorted(x.name if weight == 1 else f"{x.name}:{weight:g}" for x, weight in tokens)
    )
    if len(text) <= _LONGEST_LABEL:
        return text or "(no features)"
    exact = repr(sorted((token.name, weight) for token, weight in tokens))
    return "action-" + hashlib.sha256(exact.encode()).hexdigest()[:12]


Parser = Callable[[Iterator[str], Actions, Counter[str]], Iterator[Example]]
"""It raises `ValueError` about the line that it took last."""


def read_examples(parser: Parser, file: LogFile, options: ReadOptions) -> Content:
    content = Content(batches=(), is_sparse=True)
    content.batches = _Gathered(content, file, options).tables(parser)
    return content


class _Gathered:
    def __init__(self, content: Content, file: LogFile, options: ReadOptions) -> None:
        self.content, self.file, self.options = content, file, options
        self.rows, self.actions, self.line = SparseRows(), Actions(), 0
        self.candidates, self.lengths = array("i"), array("i")
        self.numbers = {name: array("d") for name in ("action", "reward", "propensity")}
        self.more: dict[str, list[Any]] = {}

    def _lines(self) -> Iterator[str]:
        encoding = TableOptions.of(self.options).encoding
        for block in text_blocks(
            self.file, encoding or find_encoding(self.file, self.content.warnings)
        ):
            for line in io.StringIO(block, newline=None):
                self.line += 1
                yield line.strip()

    def _gather(self, parser: Parser) -> None:
        tally = Counter[str]()
        try:
            for example in parser(self._lines(), self.actions, tally):
                awaits_reward = self.options.rewards and example.action is not None
                if example.cost is None and not (awaits_reward or self.content.wanted.every_row):
                    tally["unlabelled"] += 1
                else:
                    self._add(example)
        except LogError:
            raise
        except ValueError as error:
            raise LogError(f"{self.file.name}, line {self.line:,}: {error}.") from None
        notes = [f"{self.file.name}: {_NOTES[x].format(count)}." for x, count in tally.items()]
        if not len(self.rows) and notes:
            raise LogError(f"There are no rows to learn from. {' '.join(notes)}")
        self.content.warnings += notes

    def _add(self, example: Example) -> None:
        for name, value in example.more.items():
            values = self.more.setdefault(name, [])
            values += [*[None] * (len(self.rows) - len(values)), value]
        self.rows.add(example.features)
        self.candidates.extend(example.candidates or ())
        self.lengths.append(len(example.candidates or ()))
        reward = None if example.cost is None else 0.0 - example.cost
        for column, value in zip(
            self.numbers.values(), (example.action, reward, example.probability), strict=True
        ):
            column.append(np.nan if value is None else value)

    def _action_table(self) -> tuple[ActionTable, Column]:
        """The table, and each description's row in it. The one that was offered last is the newest."""
        ids: list[Any] = self.actions.ids
        if all(re.fullmatch(r"0|[1-9]\d{0,17}", name) for name in ids):
            ids = [*map(int, ids)]
        # What only one action has is that action's own effect.
        least = 2 if len(set(ids)) > _FEW_ACTIONS else 1
        features, left_out = self.actions.rows.choose(self.content.wanted.action_features, least)
        self._note(
            left_out,
            f"the actions' features that only one of them has, or past the commonest {MAX_COLUMNS:,},",
        )
        last_offered = np.zeros(len(ids), np.int64)
        last_offered[np.asarray(self.candidates)] = np.arange(1, len(self.candidates) + 1)
        order = np.argsort(last_offered)[np.count_nonzero(last_offered == 0) :]
        [columns] = self.actions.rows.columns(features, len(ids))
        columns = {name: values[order] for name, values in columns.items()}
        table, [rows] = merge_tables(
            [ActionTable.of("action", [ids[at] for at in order], features, columns)]
        )
        places = np.zeros(len(ids), np.intp)
        places[order] = rows
        return table, places

    def _note(self, left_out: list[str], which: str) -> None:
        if left_out:
            some = ", ".join(left_out[:3]) + (
                f" and {len(left_out) - 3:,} more" if left_out[3:] else ""
            )
            self.content.warnings.append(f"{self.file.name}: {which} are left out: {some}.")

    def tables(self, parser: Parser) -> Iterator[pa.Table]:
        self._gather(parser)
        if not (count := len(self.rows)):
            return
        features, left_out = self.rows.choose(self.content.wanted.features)
        self._note(left_out, f"the features past the commonest {MAX_COLUMNS:,}")
        others = {
            name: pa.array(np.asarray(x), from_pandas=True) for name, x in self.numbers.items()
        }
        others["action"] = others["action"].cast(pa.int64())
        for name, values in self.more.items():
            others[name] = pa.array(values + [None] * (count - len(values)))
        if "weight" in others:
            others["weight"] = others["weight"].fill_null(1.0)
        candidates, lengths, labels = np.asarray(self.candidates), np.asarray(self.lengths), None
        has_sets = lengths.any()
        if self.actions.ids:
            table, places = self._action_table()
            self.content.action_table, labels = table, label_array(table.labels).take(places)
            others["action"] = labels.take(others["action"])
            has_sets = (lengths < len(table)).any()

        taken = {feature.name.casefold().partition(".")[0] for feature in features}
        names = {
            role: role + "_" * (role in taken) for role in [*others, *["allowed"] * bool(has_sets)]
        }
        roles = {"ignore" if role == "tag" else role: name for role, name in names.items()}
        self.content.roles = roles | {
            "features": tuple(x.name for x in features),
            "categories": tuple(x.name for x in features if x.kind == "category"),
            "action_kind": "discrete",
            "by_policy": True,
        }
        size = max(1, _CELLS_PER_BATCH // (len(features) + len(candidates) // count + 4))
        ends = np.append(0, np.cumsum(lengths, dtype=np.int64))
        for start, columns in zip(
            range(0, count, size), self.rows.columns(features, size), strict=True
        ):
            batch = {x.name: feature_array(x, columns[x.name]) for x in features}
            batch |= {names[role]: values.slice(start, size) for role, values in others.items()}
            if has_sets:
                own = lengths[start : start + size]
                numbers = pa.array(candidates[ends[start] : ends[start + len(own)]], pa.int64())
                entries = numbers if labels is None else labels.take(numbers)
                # As text, since lists of 0 and 1 would pass for masks.
                batch[names["allowed"]] = with_lengths(
                    entries.cast(pa.string()), own, pa.array(own == 0)
                )
            yield pa.table(batch)


def checked_label(cost: Any, probability: Any) -> tuple[float, float]:
    try:
        numbers = float(cost), float(probability)
    except (TypeError, ValueError):
        raise ValueError(
            f"the cost and probability, {cost!r} and {probability!r}, must be numbers"
        ) from None
    if not (abs(numbers[0]) < 1e38 and 0 < numbers[1] <= 1 + 1e-6):
        raise ValueError(
            f"the cost must be finite and the probability in (0, 1], but they are {cost} and {probability}"
        )
    return numbers


def unsupported(kind: str) -> ValueError:
    return ValueError(
        f"this is Vowpal Wabbit's format for {kind}, which backtrail does not read. It reads logs "
        "of one action per decision: --cb, --cb_adf and their DSJSON"
    )
