"""`backtrail.toml`, checked table by table."""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from backtrail.pipeline.layout import CONFIG
from backtrail.pipeline.schedule import Schedule
from backtrail.spec import Frozen, OptionError, ReadOptions, TrainOptions, suggest
from backtrail.spec.option_types import Names
from backtrail.storage import Location

if TYPE_CHECKING:
    from backtrail.evaluation.limits import Limit

DEFAULT_EXPLORE = 0.1
_TABLES = ("logs", "simulation", "schedule", "training", "promotion", "steps")


class Source(Frozen):
    """The keys of `[logs]` that say where rows come from."""

    path: str | tuple[str, ...] = ()
    """A folder, file, glob or URL of logs, or a list of them. Relative paths start at the project."""
    function: str | None = None
    """`module:name` of a function from a period's start and end to its rows."""
    refresh: NonNegativeInt = 1
    """How many earlier periods that function, or the query, is asked for again, for their late rows."""
    served: bool = True
    """Whether the decisions that `backtrail serve` logs in the project count too."""
    dated_by: str | None = None
    """The column that puts a row in a period, where that is not the time column."""

    @property
    def paths(self) -> tuple[str, ...]:
        return (self.path,) if isinstance(self.path, str) else self.path


class Simulation(Frozen):
    """`[simulation]`: each period's logs come from an environment."""

    env: str
    """The Gymnasium environment that the live policy plays. Until one is live, play is random."""
    env_options: dict[str, Any] = Field(default_factory=dict)
    """Keywords for making that environment."""
    episodes: PositiveInt | None = None
    """How many episodes to play in each run."""
    steps: PositiveInt | None = None
    """How many steps to play in each run, in place of `episodes`."""
    noise_correlation: float = Field(0.0, ge=0, lt=1)
    """How much of one step's exploration noise carries over to the next."""


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class Promotion(Frozen):
    """`[promotion]`."""

    rule: Literal["better", "always", "manual"] = "better"
    """When a run's policy goes live: once it is shown to be `better`, `always`, or only by hand."""
    margin: float = Field(0.0, allow_inf_nan=False)
    """The least gain worth a promotion, in the reward's units."""
    rollback: bool = False
    """Whether a live policy that is shown to be worse, or to break a limit, is taken back."""
    held_out: float | None = Field(None, ge=0, lt=1)
    """Above 0, policies are judged on this share of users, and not on each new period."""
    horizon: PositiveInt | None = None
    """Judge only this many steps from the start of each episode."""
    effect_steps: NonNegativeInt | None = None
    """Your word that no action has an effect, beyond what the features show, after this many steps."""
    limit: Annotated[tuple[str, ...], BeforeValidator(_as_list)] = ()
    """Limits that are only judged. Training also meets those under `[training]`."""
    ignore_changes: Names = ()
    """Columns whose changes are reported, but never stop a promotion."""


class Hooks(Frozen):
    """The keys of `[training]` that only name the user's own objects, as `module:name`."""

    callbacks: Names = ()
    """Functions that are told of a network's progress, each as `module:name`."""
    transforms: Names = ()
    """Functions that change episodes before training, each as `module:name`."""


class TopLevel(Frozen):
    """The keys above all tables."""

    imports: Names
    """Modules to import first, which register your own algorithms, scorers, encoders or formats."""


class NeedEntry(Frozen):
    """One entry of a step's `needs`."""

    step: str
    """The name of the step whose output is needed."""
    runs_back: NonNegativeInt = 0
    """How many runs ago that output was made. 0 is this run."""
    required: bool = True
    """Whether the step is skipped if that output is missing."""


class StepEntry(Frozen):
    """One `[[steps]]`."""

    name: str
    """Small letters, digits, `_` and `-`."""
    function: str
    """`module:name` of a function that takes a `StepContext`."""
    needs: tuple[NeedEntry, ...] = ()
    """The steps whose outputs it reads, by name or as tables."""
    state: dict[str, Any] = Field(default_factory=dict)
    """The first values of what it hands on from run to run."""


@dataclass(frozen=True, kw_only=True)
class Config:
    source: Source
    read: ReadOptions
    simulation: Simulation | None
    schedule: Schedule
    training: TrainOptions
    hooks: Hooks
    promotion: Promotion
    steps: tuple[StepEntry, ...]

    @property
    def is_watched(self) -> bool:
        """A simulation that promotes without evidence has the played return to go by."""
        return not (self.simulation and self.promotion.rule == "always") or self.promotion.rollback

    def limits(self) -> list["Limit"]:
        from backtrail.evaluation.limits import Limit

        return [*map(Limit.parse, dict.fromkeys([*self.training.limit, *self.promotion.limit]))]

    def reading(self, project: Path) -> ReadOptions:
        """The options for the reader, with the project's folder and time zone filled in."""
        options = ReadOptions.parse({k: v for k, v in self.read.given().items() if k != "query"})
        if options.rewards:
            options = options.replace(rewards=[locate(project, path) for path in options.rewards])
        if options.action_table:
            options = options.replace(action_table=locate(project, options.action_table))
        if (dated_by := self.source.dated_by) and dated_by not in (options.time, *options.features):
            options = options.replace(ignore=[*options.ignore, dated_by])
        if self.schedule.timezone != "UTC":
            zone = {"timezone": self.schedule.timezone}
            options = options.replace(read_option=zone | options.read_option)
        return options

    def to_dict(self) -> dict[str, Any]:
        """What a run keeps of its config: every setting, but no credentials."""

        def dump(part: Frozen) -> dict[str, Any]:
            return part.model_dump(mode="json")

        located = {"path": self.source.paths, "rewards": self.read.rewards}
        paths = {key: [str(Location(path)) for path in given] for key, given in located.items()}
        table = {"action_table": self.read.action_table and str(Location(self.read.action_table))}
        return {
            "logs": dump(self.source) | dump(self.read) | paths | table,
            "simulation": self.simulation and dump(self.simulation),
            "schedule": dump(self.schedule),
            "training": dump(self.training) | dump(self.hooks),
            "promotion": dump(self.promotion),
            "steps": [dump(step) for step in self.steps],
        }


def locate(project: Path, path: str) -> str:
    """A relative path starts at the project."""
    return path if "://" in path else os.path.normpath(project / os.path.expanduser(path))


def load_config(project: Path) -> Config:
    return parse_config(_read_tables(project)[0], str(project / CONFIG))


def action_table_of(project: Path) -> str | None:
    """Only this key is read, so that a mistake in another does not stop a server."""
    logs = _read_tables(project)[0].get("logs")
    path = isinstance(logs, dict) and (logs.get("action_table") or logs.get("action-table"))
    return locate(project, str(path)) if path else None


def imports_of(project: Path) -> tuple[str, ...]:
    return TopLevel.parse({"imports": _read_tables(project)[1]}, str(project / CONFIG)).imports


def _read_tables(project: Path) -> tuple[dict[str, Any], Any]:
    """The tables, and `imports`, which may stand above them or in any of them."""
    path = project / CONFIG
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise OptionError(f"{path} is not valid TOML: {error}.") from None
    holders = [tables, *(table for table in tables.values() if isinstance(table, dict))]
    found = [holder.pop("imports") for holder in holders if "imports" in holder]
    if len(found) > 1:
        raise OptionError(f"{path}: give imports once, at the top.")
    return tables, found[0] if found else ()


def parse_config(tables: Mapping[str, Any], where: str) -> Config:
    for name, table in tables.items():
        if name not in _TABLES:
            hint = suggest(name, _TABLES, "tables")
            raise OptionError(f"{where}: there is no table [{name}]. {hint}")
        entries = table if name == "steps" and isinstance(table, list) else [table]
        if not all(isinstance(entry, dict) for entry in entries) or (
            name == "steps" and entries is not table
        ):
            heading = "[[steps]]" if name == "steps" else f"[{name}]"
            raise OptionError(f"{where}: write {name!r} as a table, under the heading {heading}.")
    at = {name: f"{where}: [{name}]" for name in _TABLES}
    source, read = _divide(tables.get("logs", {}), Source, ReadOptions, at["logs"])
    hooks, training = _divide(tables.get("training", {}), Hooks, TrainOptions, at["training"])
    simulated = "simulation" in tables
    config = Config(
        source=Source.parse(source, at["logs"]),
        read=ReadOptions.parse(read, at["logs"]),
        simulation=Simulation.parse(tables["simulation"], at["simulation"]) if simulated else None,
        schedule=Schedule.parse(tables.get("schedule", {}), at["schedule"]),
        training=TrainOptions.parse({"explore": DEFAULT_EXPLORE} | training, at["training"]),
        hooks=Hooks.parse(hooks, at["training"]),
        promotion=Promotion.parse(tables.get("promotion", {}), at["promotion"]),
        steps=tuple(_step(entry, f"{where}: [[steps]]") for entry in tables.get("steps", ())),
    )
    if sum(map(bool, [config.source.paths, config.source.function, simulated])) > 1:
        raise OptionError(f"{where}: give only one of path, function and [simulation].")
    if config.read.query and len(config.source.paths) != 1:
        raise OptionError(f"{at['logs']}: with a query, path is the URL or file of one database.")
    if config.simulation and config.simulation.episodes and config.simulation.steps:
        raise OptionError(f"{at['simulation']}: give episodes or steps, not both.")
    return config


def _divide(
    table: Mapping[str, Any], own: type[Frozen], shared: type[Frozen], where: str
) -> tuple[dict[str, Any], dict[str, Any]]:
    """A table's keys, by the class that they belong to. A wrong one is matched against both."""
    known = [*own.model_fields, *shared.model_fields]
    for key in table:
        if key.replace("-", "_") not in [*known, *shared.renamed]:
            raise OptionError(f"{where}: unknown option {key!r}. {suggest(key, known, 'options')}")
    first = {k: v for k, v in table.items() if k.replace("-", "_") in own.model_fields}
    return first, {key: value for key, value in table.items() if key not in first}


def _step(entry: Mapping[str, Any], where: str) -> StepEntry:
    given = entry.get("needs", [])
    needs = [
        NeedEntry.parse(need if isinstance(need, dict) else {"step": need}, f"{where}: needs")
        for need in (given if isinstance(given, list) else [given])
    ]
    return StepEntry.parse({**entry, "needs": needs}, where)
