"""`backtrail evaluate`, and how verdicts are printed."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from backtrail.cli.flags import ExploreFlag, SampleFlag, with_flags
from backtrail.cli.output import JsonFlag, show, show_json, show_table
from backtrail.spec import OptionError, PolicyError, ReadOptions

if TYPE_CHECKING:
    from backtrail.evaluation.contenders import Contender

_RULES = "uniform, always:LABEL or column:NAME"


@with_flags("reading", ReadOptions, "Roles (default: those the policy remembers)")
def evaluate(
    policy: Annotated[str, typer.Argument(help=f"The policy's folder, or {_RULES}.")],
    logs: Annotated[list[str], typer.Argument(help="Files, folders, globs or URLs.")],
    reading: ReadOptions,
    against: Annotated[
        str | None,
        typer.Option(help="Another policy or rule. Default: the logging policy.", metavar="POLICY"),
    ] = None,
    report: Annotated[
        str | None, typer.Option(help="Write a page to show to others.", metavar="FILE.html")
    ] = None,
    horizon: Annotated[int | None, typer.Option(min=1, help="Count only this many steps.")] = None,
    gamma: Annotated[
        float | None,
        typer.Option(min=0, max=1, help="Discount per step. Default: the policy's, or 0.99."),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Fixes folds and resamples.")] = 0,
    sample: SampleFlag = None,
    explore: ExploreFlag = None,
    memory: Annotated[
        str | None, typer.Option(help="Cap on the data held in memory, such as 1GB.")
    ] = None,
    ray: Annotated[
        str | None, typer.Option(help="Run on the Ray cluster at ADDRESS, or 'local'.")
    ] = None,
    workers: Annotated[int | None, typer.Option(min=1, help="Workers on that cluster.")] = None,
    json: JsonFlag = False,
) -> None:
    """Say from logs alone whether a policy is better than the one that wrote them."""
    from backtrail import cluster, evaluation
    from backtrail import storage as files

    storage = reading.storage_option or None
    if report is not None and not report.lower().endswith((".html", ".htm")):
        raise OptionError(f"--report writes a page, so {files.redact(report)} should end in .html.")
    first = _side(policy, storage).with_rule(sample, explore)
    second = None if against is None else _side(against, storage)
    sides = [side for side in (first, second) if side is not None]
    policies = [side.policy for side in sides if side.policy is not None]
    reading = _reading_for(sides, reading)
    with cluster.optional(ray, workers) as machines:
        if policies:
            source = machines.read_for(
                logs, policies[0].read_options, policies[0].spec, reading, memory
            )
        else:
            source = machines.read(logs, memory=memory, **reading.given())
        found = evaluation.evaluate(
            first,
            source,
            against=second,
            horizon=horizon,
            gamma=gamma,
            seed=seed,
            memory=memory,
            executor=machines.executor,
        )
    result = found.to_dict()
    if report is not None:
        found.report(report, storage_options=storage)
        result["report"] = files.redact(report)
    if json:
        show_json(result)
        return
    show_evaluation(result)
    if report is not None:
        show(f"Wrote the report to {files.redact(report)}.")


def _side(text: str, storage: Mapping[str, Any] | None) -> "Contender":
    from backtrail import storage as files
    from backtrail.evaluation.contenders import Contender, contender, is_rule
    from backtrail.policy import load

    if is_rule(text):
        return contender(text)
    try:
        loaded = load(text, storage_options=storage)
    except (PolicyError, FileNotFoundError) as error:
        if files.exists(text, storage):
            raise
        raise PolicyError(f"{error} A rule can stand for a policy too: {_RULES}.") from None
    return Contender(os.path.basename(files.redact(text).rstrip("/")) or "the policy", loaded)


def _reading_for(sides: Sequence["Contender"], given: ReadOptions) -> ReadOptions:
    """Also read what only the second policy or a rule needs."""
    policies = [side.policy for side in sides if side.policy is not None]
    features = [name for policy in policies for name in policy.read_options.features]
    if (
        len(policies) > 1
        and not given.features
        and set(features) - set(policies[0].read_options.features)
    ):
        given = given.replace(features=tuple(dict.fromkeys(features)), ignore=())
    chosen = given.features or features
    ignored = given.ignore
    wanted = [side.column for side in sides if side.column is not None]
    extras = [name for name in wanted if name in ignored or (chosen and name not in chosen)]
    if not extras:
        return given
    kept = {"ignore": tuple(name for name in ignored if name not in extras)} if ignored else {}
    return given.replace(extras=tuple(dict.fromkeys([*given.extras, *extras])), **kept)


def show_evaluation(result: Mapping[str, Any]) -> None:
    """The short form of `Evaluation.to_dict()`."""
    from backtrail.evaluation import Interval

    show(f"Verdict: {result['verdict']}")
    for reason in result["reasons"]:
        show(f"  {reason}")
    diagnostics = result["diagnostics"]
    if diagnostics["headline"] is not None:
        show(f"\n{result['quantity']}")
        rows = {
            "value": result["policy"],
            "baseline": result["against"],
            "difference": "difference",
        }
        show_table(
            ["", "Estimate (95% interval)"],
            [[name, Interval(**result[key])] for key, name in rows.items()],
        )
        label = result["estimators"].get(diagnostics["headline"], {}).get("label", "Estimated")
        modelled = diagnostics["modelled_share"]
        tail = f"; {modelled:.0%} of the value is modelled" if modelled else ""
        show(f"{label}, on {diagnostics['episodes']:,} episodes{tail}.")
    for advice in result["would_settle"]:
        show(f"To settle it: {advice}")


def show_candidates(table: Sequence[Mapping[str, Any]]) -> None:
    """The candidates of `auto`, as judged on the episodes that chose among them."""
    from backtrail.evaluation.intervals import Interval, figure

    show_table(
        ["", "Candidate", "Gain (95% interval)", "Pessimistic", "Note"],
        [
            [
                "*" if row["chosen"] else "",
                row["name"],
                Interval(**row["difference"]),
                "" if row["score"] is None else figure(row["score"]),
                row["note"] or ("chosen" if row["chosen"] else ""),
            ]
            for row in table
        ],
    )
    show()
