"""The watch and the outlook in words, for `run`, `status` and its page."""

from collections.abc import Mapping
from typing import Any

from backtrail.pipeline.layout import CLONE, name_of_run
from backtrail.reports.numbers import known, number, percent, span

HOW_TO_MOVE = (
    "This project never trains on a share of its users, and its gate holds for 30 runs only. To "
    "move to the gate that holds for ever, set held_out = 0 under [promotion]. Its history stays."
)


def with_range(interval: Mapping[str, Any]) -> str:
    return f"{number(interval['estimate'], True)} ({span(interval, True)})"


def gains_of(live: Mapping[str, Any]) -> list[tuple[str, Mapping[str, Any]]]:
    """The live policy's gains that are known, each with what it is."""
    gains = [
        ("forecast", live["forecast"]),
        (
            f"observed since period {live['since']}, over {name_of_run(live['against'])}",
            live["observed"],
        ),
    ]
    if live["against"] != CLONE:
        gains.append((f"observed, over {name_of_run(CLONE)}", live["over_start"]))
    return [(label, gain) for label, gain in gains if known(gain["estimate"])]


def for_page(status: Mapping[str, Any]) -> dict[str, Any]:
    """An estimate without an interval can be wild, and would flatten the charts of the others."""
    hidden = dict.fromkeys(("value", "baseline", "difference"))
    runs = [
        run if known((run.get("difference") or {}).get("low")) else run | hidden
        for run in status["runs"]
    ]
    live = status["live"]
    headline = f"{name_of_run(status['live_run'])} is live" if live else "no policy is live yet"
    return {**status, "runs": runs, "gains": gains_of(live) if live else [], "headline": headline}


def is_wrong(live: Mapping[str, Any]) -> bool:
    return live["verdict"] == "worse" or bool(live["broken_limits"])


def alarm(watch: Mapping[str, Any]) -> str | None:
    """What the live policy has been shown to do wrong, if anything."""
    policy = name_of_run(watch["run"]).capitalize()
    if watch["verdict"] == "worse":
        return (
            f"{policy} is worse than {name_of_run(watch['against'])}: since period "
            f"{watch['since']}, the difference is {with_range(watch['observed'])}."
        )
    if watch["broken_limits"]:
        return f"{policy} breaks the limit {' and '.join(watch['broken_limits'])}."
    return None


def of_live(live: Mapping[str, Any]) -> str:
    """The conclusion from the forecast and the observed gain."""
    observed, forecast, rival = live["observed"], live["forecast"], name_of_run(live["against"])
    if live["run"] == CLONE:
        return "It draws its actions as the logging policy did before the first promotion."
    if found := alarm(live) or live.get("doubt"):
        return str(found)
    if not known(observed["low"]):
        return "It has not yet written enough logs to be judged by."
    if live["verdict"] == "better":
        return f"Its own logs show that it is better than {rival}."
    if known(forecast["estimate"]) and observed["high"] - observed["low"] > 2 * abs(
        forecast["estimate"]
    ):
        return (
            f"Exploration is too thin to tell so far: against {rival}, the observed gain's margin "
            "of error is larger than the forecast. More days, or `serve --explore`, will narrow it."
        )
    return f"Its own logs do not yet show, beyond repeated testing, that it differs from {rival}."


def of_outlook(outlook: Mapping[str, Any]) -> str:
    gain, more = number(outlook["gain"]), outlook["exploration"]
    if outlook["days"] is None:
        return "At this traffic, no number of days is likely to show a gain above the margin."
    if outlook["is_estimate"]:
        text = f"If the gain of {gain} is real, it needs about {_days(outlook['days'])} at this traffic."
    else:
        text = (
            f"No gain is in sight. The largest that the logs allow, {gain}, would need about "
            f"{_days(outlook['days'])} at this traffic."
        )
    if not more:
        return text
    saved = outlook["days"] - (more["days"] or outlook["days"])
    if saved <= 0:
        return f"{text} More exploration would not shorten that."
    cost = f"about {number(more['cost'])}, in the gain's unit" if more["cost"] > 0 else "nothing"
    return (
        f"{text} More exploration, with a further {percent(more['share'])} of decisions made at "
        f"random, would save about {_days(saved, '')} and cost {cost}."
    )


def _days(count: int, more: str = " more") -> str:
    return f"{count:,}{more} day{'s' * (count != 1)}"
