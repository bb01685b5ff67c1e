"""Steps with declared inputs and state, whose outputs are stored once."""

import copy
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

from backtrail.pipeline.layout import read_record, run_folder, write_record
from backtrail.pipeline.live import live_policy
from backtrail.spec import OptionError, suggest
from backtrail.storage.atomic import atomic_path

_RECORD = "step.json"


class Skip(Exception):
    """Raise this in a step, with the reason, to end it without an output."""


@dataclass(frozen=True)
class Need:
    """Another step's output, which a step reads.

    Attributes:
        step: The name of that step.
        runs_back: How many runs ago the output was made. 0 is this run.
        required: If true, a step that lacks the output is skipped. If false, it gets None.
    """

    step: str
    runs_back: int = 0
    required: bool = True


@dataclass(frozen=True)
class Output:
    """What a finished step left behind.

    Attributes:
        result: What its function returned.
        folder: The files that it wrote.
    """

    result: Any
    folder: Path


@dataclass(frozen=True, kw_only=True)
class StepContext:
    """What a step's function is given."""

    run: int
    """The run's number, from 1."""
    start: datetime
    """When the run's period began, in UTC."""
    end: datetime
    """When it ended, in UTC."""
    project: Path
    """The project's folder."""
    out: Path
    """An empty folder for the step's files. It is put in place when the step returns."""
    state: dict[str, Any]
    """The declared state as the run before left it. Change it to hand it on."""
    inputs: Mapping[tuple[str, int], Output | None]
    """The outputs that the step needs, by step and `runs_back`."""

    def input(self, step: str, runs_back: int = 0) -> Output | None:
        """An output that is listed in this step's `needs`, or None if an optional one is missing.

        Args:
            step: The name of the step that made it.
            runs_back: How many runs ago it was made.
        """
        if (step, runs_back) not in self.inputs:
            raise OptionError(f"Add Need({step!r}, runs_back={runs_back}) to the step's needs.")
        return self.inputs[step, runs_back]

    @property
    def live_policy(self) -> Path | None:
        """The folder of the live policy, or None before the first promotion."""
        return live_policy(self.project)


@dataclass(frozen=True)
class Step:
    """A piece of each run. After a kill its function may be called again, until it has returned once.

    Attributes:
        name: Small letters, digits, `_` and `-`.
        function: Takes a `StepContext`, and returns a JSON value or raises `Skip`.
        needs: The steps whose outputs it reads. It runs after them.
        state: The first values of what it hands on from run to run, as JSON values.
    """

    name: str
    function: Callable[[StepContext], Any]
    needs: Sequence[Need | str] = ()
    state: Mapping[str, Any] = field(default_factory=dict)

    @property
    def inputs(self) -> list[Need]:
        """`needs`, with each plain name as a `Need`."""
        needs = [self.needs] if isinstance(self.needs, str | Need) else self.needs
        return [Need(need) if isinstance(need, str) else need for need in needs]


def in_order(steps: Sequence[Step]) -> list[Step]:
    """Check the steps, and put each after those that it needs. Otherwise they keep their order."""
    by_name = {step.name: step for step in steps}
    for step in steps:
        if not re.fullmatch(r"[a-z][a-z0-9_-]*", step.name):
            raise OptionError(f"Name the step {step.name!r} with small letters, digits, _ and -.")
        if by_name[step.name] is not step:
            raise OptionError(f"There are two steps named {step.name!r}. Rename yours.")
        for need in step.inputs:
            _check_need(step.name, need, by_name)
    first = {step.name: [n.step for n in step.inputs if not n.runs_back] for step in steps}
    try:
        TopologicalSorter(first).prepare()
    except CycleError as error:
        circle = " -> ".join(error.args[1])
        raise OptionError(f"These steps need each other in a circle: {circle}.") from None
    done: dict[str, Step] = {}
    while len(done) < len(steps):
        name = next(n for n in first if n not in done and done.keys() >= set(first[n]))
        done[name] = by_name[name]
    return list(done.values())


def _check_need(name: str, need: Need, steps: Mapping[str, Step]) -> None:
    if need.step not in steps:
        hint = suggest(need.step, steps, "steps")
        raise OptionError(f"The step {name!r} needs {need.step!r}, which is no step. {hint}")
    if need.runs_back < 0:
        raise OptionError(f"The step {name!r} cannot need a later run: runs_back is 0 or more.")
    if need.step == name and need.runs_back and need.required:
        raise OptionError(
            f"The step {name!r} requires its own earlier output, so it could never start. "
            "Make that need optional, or use state."
        )


def result_of(context: StepContext, step: str) -> Any:
    """Of a step that is required, and so has one."""
    output = context.input(step)
    assert output is not None
    return output.result


def read_step(project: Path, run: int, step: str) -> dict[str, Any] | None:
    """A finished step's `result`, `state` and, if it was skipped, the reason as `skipped`."""
    return read_record(run_folder(project, run) / step / _RECORD) if run > 0 else None


def read_output(project: Path, run: int, step: str) -> Output | None:
    record = read_step(project, run, step)
    if record is None or record["skipped"] is not None:
        return None
    return Output(record["result"], run_folder(project, run) / step)


def carry_out(
    step: Step,
    project: Path,
    run: int,
    period: tuple[datetime, datetime],
    handed_on: Mapping[str, Any],
) -> dict[str, Any]:
    """Do a step unless it is done, and give its record. Files and record appear together."""
    if record := read_step(project, run, step.name):
        return record
    before = {name: handed_on.get(name, initial) for name, initial in step.state.items()}
    inputs = {
        (n.step, n.runs_back): read_output(project, run - n.runs_back, n.step) for n in step.inputs
    }
    with atomic_path(run_folder(project, run) / step.name) as out:
        out.mkdir()
        context = StepContext(
            run=run,
            start=period[0],
            end=period[1],
            project=project,
            out=out,
            state=copy.deepcopy(before),
            inputs=inputs,
        )
        try:
            for need in step.inputs:
                if need.required and inputs[need.step, need.runs_back] is None:
                    raise Skip(f"Run {run - need.runs_back} has no output of {need.step!r}.")
            record = {"result": step.function(context), "state": context.state, "skipped": None}
        except Skip as skip:
            record = {"result": None, "state": before, "skipped": str(skip)}
        if undeclared := sorted(record["state"].keys() - before.keys()):
            raise OptionError(
                f"The step {step.name!r} set the state {undeclared[0]!r}, which it does not declare. "
                "Give it an initial value in the step's state."
            )
        write_record(out / _RECORD, _as_json(record, step.name))
    return read_step(project, run, step.name) or {}


def _as_json(record: dict[str, Any], step: str) -> Any:
    def convert(value: Any) -> Any:
        if hasattr(value, "tolist"):
            return value.tolist()
        raise OptionError(
            f"The step {step!r} returned or kept a {type(value).__name__}, which is no JSON value. "
            "Write it to a file in context.out instead."
        )

    return json.loads(json.dumps(record, default=convert))
