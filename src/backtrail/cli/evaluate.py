"""`backtrail evaluate`, and how verdicts are printed."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from backtrail.cli.flags import ExploreFlag, SampleFlag, with_flags
from backtrail.cli.output import JsonFlag, show, show_json, show_table
from backtrail.spec import OptionError, PolicyError, ReadOptions

if TYPE_CHECKING:
    from backtrail.policy import Policy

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
        typer.Option(
            min=0,
            max=1,
            help="Discount per step; 0 gives the mean per decision. Default: the policy's, or 0.99.",
        ),
    ] = None,
    effect_steps: Annotated[
        int | None,
        typer.Option(
            min=0,
            metavar="K",
            help="Your word that no action has an effect after K steps, beyond what features show.",
        ),
    ] = None,
    limit: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME<=X",
            help="A limit on an outcome, cost or share:LABEL. X is a number, logged or logged+0.01.",
        ),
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
    from backtrail.evaluation.limits import Limit
    from backtrail.policy import column_of, name_of
    from backtrail.storage import Location

    page = None if report is None else Location(report, reading.storage_option or None)
    if report is not None and not report.lower().endswith((".html", ".htm")):
        raise OptionError(f"--report writes a page, so {page} should end in .html.")
    for text in limit or ():
        Limit.parse(text)
    texts = [policy] if against is None else [policy, against]
    sides = [_opened(text, reading) for text in texts]
    policies = [side for side in sides if not isinstance(side, str)]
    reading = _reading_for(policies, [name for text in texts if (name := column_of(text))], reading)
    with cluster.optional(ray, workers) as machines:
        if policies:
            first, table = policies[0], policies[0].action_table
            source = machines.read_for(
                logs, first.read_options, first.spec, reading, memory, known_actions=table
            )
        else:
            source = machines.read(logs, memory=memory, **reading.given())
        found = evaluation.evaluate(
            sides[0],
            source,
            against=None if against is None else sides[1],
            horizon=horizon,
            gamma=gamma,
            effect_steps=effect_steps,
            limit=limit or (),
            seed=seed,
            memory=memory,
            executor=machines.executor,
            names=(name_of(policy), against and name_of(against)),
            acting_rule=(sample, explore),
        )
    result = found.to_dict()
    if page is not None:
        found.report(page)
        result["report"] = str(page)
    if json:
        show_json(result)
        return
    show_evaluation(result)
    if page is not None:
        show(f"Wrote the report to {page}.")


def _opened(text: str, reading: ReadOptions) -> "Policy | str":
    """A saved policy, or the text of a rule."""
    from backtrail.policy import as_policy, is_baseline
    from backtrail.storage import Location

    if is_baseline(text):
        return text
    try:
        return as_policy(text, reading)
    except (PolicyError, FileNotFoundError) as error:
        if Location(text, reading.storage_option or None).exists():
            raise
        raise PolicyError(f"{error} A rule can stand for a policy too: {_RULES}.") from None


def _reading_for(
    policies: Sequence["Policy"], columns: Sequence[str], given: ReadOptions
) -> ReadOptions:
    """Also read the features that only the second policy needs, and the columns of rules."""
    features = [name for policy in policies for name in policy.read_options.features]
    if (
        len(policies) > 1
        and not given.features
        and set(features) - set(policies[0].read_options.features)
    ):
        given = given.replace(features=tuple(dict.fromkeys(features)), ignore=())
    chosen = given.features or features
    ignored = given.ignore
    extras = [name for name in columns if name in ignored or (chosen and name not in chosen)]
    if not extras:
        return given
    kept = {"ignore": tuple(name for name in ignored if name not in extras)} if ignored else {}
    return given.replace(extras=tuple(dict.fromkeys([*given.extras, *extras])), **kept)


def show_evaluation(result: Mapping[str, Any]) -> None:
    """The short form of `Evaluation.to_dict()`."""
    show(f"Verdict: {result['verdict']}")
    for reason in result["reasons"]:
        show(f"  {reason}")
    if result["diagnostics"]["headline"] is not None:
        _show_estimates(result)
        _show_outcomes(result)
    for advice in result["would_settle"]:
        show(f"To settle it: {advice[0].lower()}{advice[1:]}")
    if result["verdict"] == "better":
        show("\nThis assumes:")
        for assumption in result["assumptions"]:
            show(f"  {assumption}")


def _show_estimates(result: Mapping[str, Any]) -> None:
    from backtrail.evaluation import Interval

    diagnostics = result["diagnostics"]
    show(f"\n{result['quantity']}")
    names = {"value": result["policy"], "baseline": result["against"], "difference": "difference"}
    rows = [[name, Interval(**result[key])] for key, name in names.items()]
    rows += [
        [f"difference from {each['name']}", Interval(**each["difference"])]
        for each in result.get("comparisons", ())
        if each["name"] != result["against"]
    ]
    show_table(["", "Estimate (95% interval)"], rows)
    label = result["estimators"].get(diagnostics["headline"], {}).get("label", "A model")
    used = f"{diagnostics['episodes']:,} episodes"
    if result.get("per") == "decision":
        used = f"{diagnostics['rows']:,} decisions"
    modelled = diagnostics["modelled_share"]
    ending = f"; {modelled:.0%} of the value is modelled." if modelled else "."
    show(f"Estimator: {label[0].lower()}{label[1:]}, on {used}{ending}")


def _show_outcomes(result: Mapping[str, Any]) -> None:
    from backtrail.evaluation import Interval

    if outcomes := result.get("outcomes"):
        show()
        rows = [
            [name, *(Interval(**each[key]) for key in ("value", "baseline", "difference"))]
            for name, each in outcomes.items()
        ]
        show_table(["Outcome", result["policy"], result["against"], "Difference"], rows)
    if limits := result.get("limits"):
        show()
        states = {True: "holds", False: "broken", None: "unproven"}
        rows = [[x["limit"], Interval(**x["value"]), states[x["holds"]]] for x in limits]
        show_table(["Limit", "Value", ""], rows)
