"""`backtrail demo`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from backtrail.cli.output import JsonFlag, say, show, show_json, show_table

_POLICIES = {
    "short_sighted": "short-sighted: whatever earns most today",
    "logging": "logging: what the shop did",
    "learned": "learned: from the log alone",
    "best": "best possible",
}


def demo(
    out: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Where to write. Default: backtrail-demo.")
    ] = None,
    episodes: Annotated[int, typer.Option(min=100, help="Customers in the log.")] = 10_000,
    updates: Annotated[
        int | None, typer.Option(min=0, help="Gradient updates. Default: by the size of the log.")
    ] = None,
    seed: Annotated[
        int, typer.Option(min=0, max=2**32 - 1, help="Fixes every source of chance.")
    ] = 0,
    as_json: JsonFlag = False,
) -> None:
    """The whole job on built-in data, in a minute or so."""
    from backtrail.demo.tour import free_folder, take_tour

    options: dict[str, Any] = {} if updates is None else {"updates": updates}
    result = take_tour(free_folder(out), episodes, options | ({"seed": seed} if seed else {}), say)
    if as_json:
        show_json(result)
    else:
        _show(result)


def _show(result: dict[str, Any]) -> None:
    from backtrail.reports.numbers import number, percent, span

    truth, estimated = result["true_values"], result["evaluation"]["difference"]
    show()
    rows = [(name, f"{truth[key]:.1f}") for key, name in _POLICIES.items()]
    show_table(["policy", "true value (discounted spend per customer)"], rows)
    show(f"\nThe learned policy takes {percent(result['share_of_gain'])} of the possible gain.")
    show(f"\nVerdict, from held-out logs alone: {result['verdict']}")
    show(f"  estimated gain  {number(estimated['estimate'], True)} ({span(estimated, True)})")
    show(f"  true gain       {number(truth['learned'] - truth['logging'], True)}")
    if result["verdict"] != "better":
        show("\n".join(f"  {reason}" for reason in result["evaluation"]["reasons"]))
    show(f"\nThe report: {result['report']}\n\nTo repeat each step, here or on your own logs:")
    show("\n".join(f"  {command}" for command in result["commands"]))
