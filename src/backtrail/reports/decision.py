"""The report's first screen, in plain words: what to do, and whether personalising is worth it."""

from collections.abc import Mapping
from typing import Any

from backtrail.reports.numbers import estimate, known, percent, span

_NAMED_ACTIONS = 4
Result = Mapping[str, Any]


def heading(result: Result) -> str:
    if result["verdict"] == "better":
        is_beaten = _beaten_by(result) is not None and not result.get("limits")
        return (
            "Better, but one action for all is better still"
            if is_beaten
            else "Better: use this policy"
        )
    if result["verdict"] == "worse":
        return "Worse: do not use this policy"
    states = [limit["holds"] for limit in result.get("limits", ())]
    if False in states:
        return "Unclear: do not use it, since it breaks a limit"
    return "Unclear: these logs do not justify a change"


def what_it_does(result: Result) -> str | None:
    actions = result.get("actions") or {}
    shares = sorted(
        zip(actions.get("policy", ()), actions.get("labels", ()), strict=True), reverse=True
    )
    taken = [(share, label) for share, label in shares if known(share) and share >= 0.005]
    if not taken:
        return None
    if len(taken) == 1 and taken[0][0] > 0.9999:
        return f"It chooses “{taken[0][1]}” every time."
    parts = [f"“{label}” in {percent(share)}" for share, label in taken[:_NAMED_ACTIONS]]
    parts[0] += " of decisions"
    parts += ["other actions in the rest"] * (len(taken) > _NAMED_ACTIONS)
    return "It chooses " + " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]])) + "."


def relative_gain(result: Result) -> float | None:
    """None where the baseline may be zero or less, since a share of it would mislead."""
    gain, baseline = result["difference"]["estimate"], result["baseline"]
    is_sound = known(gain) and known(baseline["low"]) and baseline["low"] > 0
    return gain / baseline["estimate"] if is_sound else None


def personalising(result: Result) -> tuple[str, str]:
    """An answer in a word or two, and the evidence."""
    constants = [x for x in result.get("comparisons", ()) if x["name"].startswith("always:")]
    shares, drivers = result["actions"]["policy"], result["drivers"]
    is_blind = bool(drivers) and not any(driver["importance"] for driver in drivers)
    if is_blind or any(known(share) and share > 0.9999 for share in shares):
        return "Not used", "It treats everyone alike."
    if (untargeted := result.get("untargeted")) is not None:
        answer = {"better": "Pays", "worse": "Does harm", "unclear": "Unproven"}
        evidence = _against(untargeted, "the same shares of actions, given at random")
        return answer[untargeted["verdict"]], evidence
    judged = [each for each in constants if known(each["difference"]["low"])]
    if not judged:
        return "Not known", "No single action could be judged."
    rival = _beaten_by(result) or min(judged, key=lambda each: _improvement(each, result))
    which = "the best single action"
    if many := result["diagnostics"].get("actions"):
        which = f"the best of {len(constants)} single actions compared, out of {many:,}"
    evidence = _against(rival, f"{which}, “{rival['name'].partition(':')[2]}”")
    if rival["verdict"] == "worse":
        return "Does not pay", evidence
    return "Pays" if all(x["verdict"] == "better" for x in constants) else "Unproven", evidence


def _beaten_by(result: Result) -> Result | None:
    worse = [x for x in result.get("comparisons", ()) if x["verdict"] == "worse"]
    constants = [each for each in worse if each["name"].startswith("always:")]
    return min(constants, key=lambda each: _improvement(each, result), default=None)


def _improvement(comparison: Result, result: Result) -> float:
    return float(comparison["difference"]["estimate"] * (-1 if result.get("minimise") else 1))


def _against(comparison: Result, rival: str) -> str:
    gain = comparison["difference"]
    return f"{estimate(gain, True)} ({span(gain, True)}) against {rival}"
