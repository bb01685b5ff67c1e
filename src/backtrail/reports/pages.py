"""The three pages. Jinja escapes every value, so text from logs stays text."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import jinja2

from backtrail._version import __version__
from backtrail.reports import decision
from backtrail.reports.charts import Axis, Lines, interval_axis
from backtrail.reports.numbers import estimate, known, number, percent, round_number, span
from backtrail.spec import spell
from backtrail.spec.plain import plain

_MOST_ACTIONS, _MOST_CURVES = 30, 4


def evaluation_page(result: Mapping[str, Any]) -> str:
    """The report on `Evaluation.details()`: the decision, what the policy does, then the evidence."""
    found = plain(result)
    headline = found["diagnostics"]["headline"]
    estimates = [
        (
            one["label"][:1].upper() + one["label"][1:],
            one["difference"],
            "toned" if name == headline else "c0" if one["reliable"] else "grey",
        )
        for name, one in sorted(found["estimators"].items(), key=lambda item: item[0] != headline)
    ]
    groups = [group for panel in found.get("segments", ()) for group in panel["groups"]]
    ends = [end for group in groups for end in group["difference"].values()]
    return _render(
        "evaluation.html",
        found,
        heading=decision.heading(found),
        what_it_does=decision.what_it_does(found),
        personalising=decision.personalising(found),
        relative_gain=decision.relative_gain(found),
        segment_axis=Axis.over([0, *ends]),
        estimates=estimates,
        curves=_curves((found.get("training") or {}).get("curves") or {}),
    )


def logs_page(summary: Mapping[str, Any]) -> str:
    """The page on `Logs.summary()`."""
    found = plain(summary)
    actions = found["actions"]
    labels = map(spell, actions.get("labels", ()))
    taken = zip(actions.get("shares", ()), labels, actions.get("mean_rewards", ()), strict=False)
    commonest = sorted(taken, key=lambda action: -action[0])[:_MOST_ACTIONS]
    return _render("logs.html", found, commonest=commonest)


def status_page(status: Mapping[str, Any]) -> str:
    """The page on `Project.status()`."""
    found = plain(status)
    judged = [run for run in found["runs"] if known((run.get("difference") or {}).get("estimate"))]
    ends = [end for run in judged for end in run["difference"].values()]
    return _render(
        "status.html",
        found,
        judged=judged,
        gain_x=Axis.over(_column(found["runs"], "id"), 0.03, whole=True),
        gain_y=Axis.over([0, *ends]),
    )


def _curves(curves: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """One chart for each metric, which shows it on the training rows and on those held out."""
    charts: dict[str, dict[str, Any]] = {}
    for name, values in curves.items():
        if name != "step":
            rows = "held-out rows" if "held_out_" in name else "training rows"
            charts.setdefault(name.replace("held_out_", ""), {})[rows] = values
    return dict(
        sorted(charts.items(), key=lambda chart: not chart[0].endswith("loss"))[:_MOST_CURVES]
    )


def _column(rows: Sequence[Mapping[str, Any] | None], key: str) -> list[Any]:
    return [(row or {}).get(key) for row in rows]


def _render(template: str, values: Mapping[str, Any], **more: Any) -> str:
    return _environment().get_template(template).render({**values, **more})


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("backtrail.reports"),
        autoescape=True,
        auto_reload=False,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        number=number,
        round_number=round_number,
        percent=percent,
        span=span,
        estimate=estimate,
        column=_column,
        spell=spell,
    )
    environment.tests.update(known=known)
    environment.globals.update(
        version=__version__, Axis=Axis, Lines=Lines, interval_axis=interval_axis, zip=zip
    )
    return environment
