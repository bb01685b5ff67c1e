"""`backtrail rollout`."""

import contextlib
import os
import sys
from typing import Annotated, Any

import typer

from backtrail.cli.output import JsonFlag, show, show_json, show_table
from backtrail.spec import OptionError
from backtrail.spec.units import split_pairs


def _option(panel: str, text: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(
        *names, help=text, metavar=metavar, rich_help_panel=panel, show_default=False
    )


def rollout(
    policy: Annotated[
        str,
        typer.Argument(
            help="A policy's folder, 'uniform' (or 'random'), or 'always:ACTION'.", metavar="POLICY"
        ),
    ],
    env: Annotated[
        str, typer.Option(metavar="ID", help="A Gymnasium or PettingZoo id, or module:Id.")
    ],
    env_option: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="An argument of the environment.")
    ] = None,
    episodes: Annotated[int | None, typer.Option(help="Whole episodes. Default: 10.")] = None,
    steps: Annotated[int | None, typer.Option(help="A fixed number of steps instead.")] = None,
    seed: Annotated[int, typer.Option(help="Episode i starts from this seed plus i.")] = 0,
    rescale: Annotated[
        bool, _option("Acting", "Map actions in -1..1 onto the environment's bounds.", "--rescale")
    ] = False,
    sample: Annotated[
        bool | None,
        _option(
            "Acting", "Draw from the network's distribution, or take its best.", "--sample/--greedy"
        ),
    ] = None,
    explore: Annotated[
        float | None, _option("Acting", "Share of uniform choice, or size of the noise.")
    ] = None,
    noise_correlation: Annotated[
        float, _option("Acting", "How closely each random choice follows the last, in 0..1.")
    ] = 0.0,
    record: Annotated[
        str | None, _option("Recording", "Write the steps to this folder.", metavar="PATH")
    ] = None,
    append: Annotated[
        bool, _option("Recording", "Add to an earlier recording.", "--append")
    ] = False,
    compression: Annotated[
        str, _option("Recording", "none, snappy (the default), zstd or gzip.")
    ] = "snappy",
    file_rows: Annotated[
        int, _option("Recording", "Start a new file after this many rows.")
    ] = 100_000,
    video: Annotated[
        str | None, _option("Recording", "Save the first episode as a GIF.", metavar="FILE")
    ] = None,
    copies: Annotated[
        int | None, _option("Speed", "Environments that share a forward pass. Default: 16.")
    ] = None,
    ray: Annotated[
        str | None,
        _option("Speed", "Run on the Ray cluster at ADDRESS, or 'local'.", metavar="ADDRESS"),
    ] = None,
    workers: Annotated[int | None, _option("Speed", "Workers on that cluster.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Run a policy in an environment, and record it if asked."""
    from backtrail import cluster, rollouts
    from backtrail.rollouts.environments import parse_options

    try:
        options = parse_options(split_pairs(env_option or []))
    except OptionError as error:
        raise OptionError(f"--env-option: {error}") from None
    if video:  # Frames need no display, and pygame would complain where there is none.
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    # Whatever an environment prints must not get into the result.
    with contextlib.redirect_stdout(sys.stderr), cluster.optional(ray, workers) as machines:
        result = rollouts.rollout(
            policy,
            env,
            episodes=episodes,
            steps=steps,
            seed=seed,
            rescale=rescale,
            sample=sample,
            explore=explore,
            noise_correlation=noise_correlation,
            env_options=options,
            copies=copies,
            record=record,
            append=append,
            compression=compression,
            file_rows=file_rows,
            keep=False,
            video=video,
            executor=machines.executor,
            workers=machines.workers,
            progress=True,
        ).to_dict()
    if as_json:
        show_json(result | {"video": video})
    else:
        _show_result(result, video)


def _show_result(result: dict[str, Any], video: str | None) -> None:
    error = result["standard_error"]
    spread = "" if error is None else f" ± {error:.3g} (standard error)"
    show(f"Mean return {result['mean_return']:.6g}{spread}")
    show(
        f"Episodes: {result['episodes']:,}. Steps: {result['steps']:,}. "
        f"Returns from {result['min_return']:.6g} to {result['max_return']:.6g}."
    )
    if result["unfinished"]:
        finished = result["mean_finished_return"]
        without = "" if finished is None else f" Without them the mean is {finished:.6g}."
        show(f"Left open by the limit on steps: {result['unfinished']:,}.{without}")
    if result["agents"]:
        rows = [(agent, f"{mean:.6g}") for agent, mean in result["agents"].items()]
        show_table(["agent", "mean return"], rows)
    if result["record"]:
        show(f"Recorded in {result['record']}")
    if video:
        show(f"Video in {video}")
