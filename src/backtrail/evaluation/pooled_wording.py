"""What a pooled estimate rests on, in plain words."""

from backtrail.evaluation.comparison import Comparison
from backtrail.evaluation.judgement import Judgement
from backtrail.evaluation.overlap import effective_rows

_WORTH_SAYING = 0.005


def pooling_notes(judgement: Judgement) -> list[str]:
    """How the two estimates compare, and how far actions that were never logged are judged."""
    comparison, plain = judgement.comparison, judgement.plain
    if not comparison.is_pooled or comparison.withheld:
        return []
    rows = min(effective_rows(side, plain.headline.weighting) for side in plain.judged)
    text = "Each action is rare, so the estimate pools similar actions."
    if plain.withheld:
        text += (
            " The verdict rests on that: the plain doubly robust estimate has no interval, since "
            f"{f'only about {rows:,.0f}' if rows >= 1.5 else 'hardly any'} logged decisions match "
            "the policy."
        )
    else:
        gain = judgement.signed(plain.shown()[2])
        if plain.verdict != comparison.verdict:
            text += " The verdict rests on that."
        text += f" The plain doubly robust difference is {gain}."
    found = [text]
    if comparison.contrast.is_disputed:
        found.append(
            "An estimate that pools less disagrees, so the features of actions may miss what "
            "matters here. The interval covers both."
        )
    for side in comparison.judged:
        pooled = side.policy.pooled
        if pooled is not None and pooled.new + side.policy.unlogged > _WORTH_SAYING:
            text = (
                f"{pooled.new + side.policy.unlogged:.0%} of the choices of {side.policy.name} are "
                "actions that were never logged. They are judged only by logged actions with "
                "similar features, and the interval is widened for that."
            )
            if side.policy.unlogged > _WORTH_SAYING:
                text += f" For {side.policy.unlogged:.0%} of its choices, the log has none such."
            found.append(text)
    return found


def pooling_assumptions(comparison: Comparison) -> list[str]:
    pools = [side.policy.pooled for side in comparison.judged if side.policy.pooled is not None]
    if not pools:
        return []
    found = [
        "Similar actions are pooled: which users an action suits follows from its features in the "
        "action table, as far as the policy's choices go. The plain doubly robust estimate does "
        "not assume this."
    ]
    if max(each.borrowed for each in pools) > 0.05:
        found.append(
            "Where an action has too few rows of its own, it is within three standard deviations "
            "of what its features predict, going by the other actions."
        )
    if max(each.new for each in pools) > _WORTH_SAYING:
        found.append(
            "Actions that were never logged are like logged ones with similar features. The "
            "interval allows for as much difference as such logged actions show among themselves."
        )
        if "cost" in comparison.models.steps.episodes.outcomes and (
            comparison.models.by_label("cost") is not None
        ):
            found.append("Each of them counts as costing as much as the dearest logged action.")
    return found
