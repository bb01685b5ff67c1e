"""`backtrail inspect` and `backtrail convert`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer

from backtrail.cli.flags import with_flags
from backtrail.cli.output import JsonFlag, say, show, show_json, show_table
from backtrail.spec import LogError, OptionError, ReadOptions, spell

if TYPE_CHECKING:
    from backtrail.logs import Logs

Sources = Annotated[
    list[str], typer.Argument(metavar="LOGS", help="Files, folders, globs or URLs.")
]
Memory = Annotated[
    str | None, typer.Option(metavar="SIZE", help="Cap on what reading holds, such as 1GB.")
]
Ray = Annotated[str | None, typer.Option(metavar="ADDRESS|local", help="Read on a Ray cluster.")]
Workers = Annotated[int | None, typer.Option(help="How many of the cluster's workers to use.")]

_ROWS_SHOWN = 30


@with_flags("options", ReadOptions, "Roles and reading")
def inspect(
    sources: Sources,
    options: ReadOptions,
    report: Annotated[
        str | None, typer.Option(metavar="FILE.html", help="Also write a page on the logs.")
    ] = None,
    memory: Memory = None,
    ray: Ray = None,
    workers: Workers = None,
    json: JsonFlag = False,
) -> None:
    """Show what is in the logs, and what is wrong with them."""
    from backtrail import cluster

    if report is not None and not report.lower().endswith((".html", ".htm")):
        raise OptionError(f"--report writes a web page, so its name must end in .html: {report}")
    with cluster.optional(ray, workers) as machines:
        logs = machines.read(sources, memory=memory, **options.given())
        summary = machines.summary(logs)
    if not logs.rows:
        raise LogError("The logs hold no decisions.")
    _say_new_warnings(summary, logs)
    if report is not None:
        from backtrail.reports import logs_page
        from backtrail.storage import Location

        with Location(report, options.storage_option).uploading() as draft:
            draft.write_text(logs_page(summary), encoding="utf-8")
    if json:
        show_json(summary)
    else:
        _show_summary(summary)


@with_flags("options", ReadOptions, "Roles and reading")
def convert(
    sources: Sources,
    options: ReadOptions,
    out: Annotated[str, typer.Option(metavar="PATH", help="Where to write.")],
    to: Annotated[
        str | None,
        typer.Option(
            metavar="FORMAT",
            help="store, csv, parquet, jsonl, xlsx, minari or rllib. Default: store, unless PATH "
            "ends in .csv, .jsonl or .xlsx.",
        ),
    ] = None,
    escape: Annotated[
        bool, typer.Option(help="In CSV and xlsx, keep text from running as a formula.")
    ] = True,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a table that convert did not write.")
    ] = False,
    memory: Memory = None,
    ray: Ray = None,
    workers: Workers = None,
    json: JsonFlag = False,
) -> None:
    """Write the logs as an episode store, which reopens at once, or in another format."""
    from backtrail import cluster
    from backtrail.logs.destination import checked_target
    from backtrail.logs.summary import summarise
    from backtrail.storage import Location

    target = checked_target(sources, out, to, options, overwrite)
    with cluster.optional(ray, workers) as machines:
        logs = machines.convert(sources, out, target, escape, memory=memory, **options.given())
        summary = machines.summary(logs) if ray else summarise(logs, feature_statistics=False)
    _say_new_warnings(summary, logs)
    if json:
        show_json(summary | {"out": str(Location(out)), "to": target})
    else:
        _show_totals(summary)
        show(f"Wrote {Location(out)} ({target}).")


def _say_new_warnings(summary: Mapping[str, Any], logs: "Logs") -> None:
    for warning in summary["warnings"][len(logs.warnings) :]:
        say(f"warning: {warning}")


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def _span(about: Mapping[str, Any]) -> str:
    return f"{_number(about['min'])} to {_number(about['max'])}, mean {_number(about['mean'])}"


def _show_totals(summary: Mapping[str, Any]) -> None:
    if _is_one_step(summary):
        mean = _number(summary["mean_return"])
        show(f"{summary['rows']:,} decisions ({summary['format']}), with a mean reward of {mean}")
    else:
        _show_episodes(summary)
    _show_actions(summary["actions"])


def _is_one_step(summary: Mapping[str, Any]) -> bool:
    return bool(summary["rows"] == summary["ends"]["terminated"])


def _show_episodes(summary: Mapping[str, Any]) -> None:
    ends = summary["ends"]
    show(
        f"{summary['rows']:,} decisions in {summary['episodes']:,} episodes ({summary['format']}), "
        f"with a mean return of {_number(summary['mean_return'])}"
    )
    line = "Ends:         " + ", ".join(f"{count:,} {name}" for name, count in ends.items())
    if summary["unflagged_ends"]:
        line += f" (a last row without a flag is {summary['unflagged_ends']}; see --ends)"
    show(line)


def _show_actions(actions: Mapping[str, Any]) -> None:
    if actions["kind"] == "discrete":
        about = f"{len(actions['labels']):,} labels"
    elif actions["kind"] == "continuous":
        size = f"{len(actions['low'])} values, " * (len(actions["low"]) > 1)
        about = f"{size}{_number(min(actions['low']))} to {_number(max(actions['high']))}"
    else:
        about = f"{len(actions['spaces'])} parts, which can only be cloned"
    show(f"Actions:      {actions['kind']}, {about} (see --action-kind)")


def _show_summary(summary: Mapping[str, Any]) -> None:
    _show_totals(summary)
    spreads = {"Lengths:": "lengths", "Returns:": "returns"}
    for title, key in ({"Rewards:": "returns"} if _is_one_step(summary) else spreads).items():
        show(f"{title:14}{_span(summary[key])}, median {_number(summary[key]['median'])}")
    show(
        f"Propensities: {_span(summary['propensities']) if summary['propensities'] else 'none logged'}"
    )
    for name, about in summary["outcomes"].items():
        show(f"Outcome:      {name}, {_span(about)}")
    if table := summary["action_table"]:
        _show_action_totals(table)
    if period := summary["period"]:
        show(f"Time:         {period['first']} to {period['last']}")
    roles = {k: v if isinstance(v, str) else ", ".join(v) for k, v in summary["roles"].items()}
    _show_rows(
        ("Role", "Column"),
        [row for row in roles.items() if row[0] not in ("features", "categories", "numbers")],
    )
    if (actions := summary["actions"])["kind"] == "discrete":
        taken = zip(actions["labels"], actions["shares"], actions["mean_rewards"], strict=True)
        by_share = sorted(taken, key=lambda row: -row[1])
        _show_rows(
            ("Action", "Share", "Mean reward"),
            [
                (spell(x), f"{p:.1%}" if p >= 0.01 or not p else f"{100 * p:.2g}%", _number(r))
                for x, p, r in by_share
            ],
            most=10 if table else _ROWS_SHOWN,
        )
    _show_rows(
        ("Agent", "Decisions", "Episodes", "Mean return"),
        [
            (k, f"{v['rows']:,}", f"{v['episodes']:,}", _number(v["mean_return"]))
            for k, v in summary["agents"].items()
        ],
    )
    _show_rows(
        ("Feature", "Kind", "Missing", "Values"),
        [*map(_feature_row, summary["features"])],
        most=200,
    )
    if table:
        header = ("Action feature", "Kind", "Missing", "Values")
        _show_rows(header, [*map(_feature_row, table["features"])], most=200)


def _show_action_totals(table: Mapping[str, Any]) -> None:
    rows = {name: _number(count) for name, count in table["rows_per_action"].items()}
    parts = [
        f"{table['actions']:,} actions by {table['key']}",
        f"{rows['min']} to {rows['max']} rows each (median {rows['median']})",
        f"{len(table['never_logged']):,} never logged",
    ]
    if table["not_listed"]:
        parts.append(f"{len(table['not_listed']):,} more that it no longer lists")
    if table["earlier_descriptions"]:
        parts.append(f"{table['earlier_descriptions']:,} earlier descriptions (written id@1)")
    show(f"Action table: {', '.join(parts)}")


def _feature_row(feature: Mapping[str, Any]) -> tuple[str, ...]:
    kind = " ".join([feature["kind"], "x".join(map(str, feature["shape"]))]).strip()
    if feature["kind"] == "category":
        top = ", ".join(f"{x['value'][:24]} {x['share']:.0%}" for x in feature["top"][:4])
        values = top + (
            f" and {feature['categories'] - 4:,} more" if feature["categories"] > 4 else ""
        )
    else:
        values = _span(feature)
    return feature["name"], kind, f"{feature['missing']:.1%}" if feature["missing"] else "", values


def _show_rows(header: tuple[str, ...], rows: list[Any], most: int = _ROWS_SHOWN) -> None:
    if rows:
        show()
        show_table(header, rows[:most])
    if rows[most:]:
        show(f"and {len(rows) - most:,} more (--json lists all)")
