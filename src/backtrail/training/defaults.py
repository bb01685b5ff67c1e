"""What holds where the user has set nothing. It follows from the log's shape."""

from typing import Any

from backtrail.algorithms import Algorithm
from backtrail.algorithms.rebrac import ReBRAC
from backtrail.spec import Actions, LogSpec, TrainOptions
from backtrail.training.shape import FEW_DIMENSIONS, dimensions
from backtrail.training.statistics import LogStatistics

LONG_HORIZON = 10
"""Beyond this many steps, a temporal-difference loss says little about the policy."""
_LONG_EPISODES = 30
_HELD_OUT_ROWS = 1000

# Over long episodes, a weaker penalty lets the actor drift from a narrow log on some seeds.
_FEW_DIMENSIONS = {"rebrac": {"actor_penalty": 0.3}}
# Critics need many updates to learn which way each of many joints should move. Until then the
# actor must lean on cloning, as it does with the papers' scale of values.
_MANY_DIMENSIONS: dict[str, dict[str, Any]] = {
    "td3bc": {"centred": False},
    "rebrac": {"centred": False, "actor_penalty": 0.05},
}
# Weighting by advantage improves on the logger in small steps, which a weak penalty would undo.
# The weights also make each step noisier, which a longer average smooths.
_WEIGHTED = {"actor_penalty": 5, "averaging": 1000}


def default_settings(algorithm: Algorithm, spec: LogSpec, log: LogStatistics) -> dict[str, Any]:
    """Keys of `--set`, and `hidden` and `updates`, where the usual ones do not suit this log."""
    if spec.actions.kind != "continuous" or log.mean_length < _LONG_EPISODES:
        return {}
    if spec.actions.size == 1 or dimensions(spec) <= FEW_DIMENSIONS:
        return dict(_FEW_DIMENSIONS.get(algorithm.name, {}))
    settings = {"hidden": (256, 256), "updates": 20_000} | _MANY_DIMENSIONS.get(algorithm.name, {})
    if isinstance(algorithm, ReBRAC) and algorithm.temperature:
        settings |= _WEIGHTED
    return settings


def stopping_settings(
    algorithm: Algorithm, options: TrainOptions, log: LogStatistics
) -> dict[str, Any]:
    """Stopping needs enough held-out rows to go by, so a small log gives up to a fifth."""
    stops = algorithm.earliest_stop is not None and horizon(algorithm, log) <= LONG_HORIZON
    in_effect = stops and options.updates is None and log.mean_length < _LONG_EPISODES
    share = min(max(_HELD_OUT_ROWS / log.rows, 0.05), 0.2) if in_effect else 0.05
    return {"early_stopping": stops, "held_out": round(share, 2)}


def horizon(algorithm: Algorithm, log: LogStatistics) -> float:
    """The steps that this algorithm's values look ahead."""
    return log.horizon if algorithm.bootstraps and log.has_future else 1


def default_hidden(inputs: int, actions: Actions, rows: int) -> tuple[int, int]:
    """Wide layers cost up to sixteen times as much, and pay only with many inputs and many rows."""
    width = inputs + (actions.size if actions.kind != "discrete" else 0)
    if width > 24 and rows >= 100_000:
        return (256, 256)
    return (128, 128) if width > 24 else (64, 64)


def default_updates(algorithm: Algorithm, log: LogStatistics, recurrent: bool) -> int:
    """Enough to see each row some 20 times, and for values to travel along the horizon.

    A target network that moves 1% per update carries them about one step in 100 updates.
    """
    steps = 1 if algorithm.whole_returns else horizon(algorithm, log)
    updates = max(log.rows / 12, 100 * steps)
    most = 10_000 if recurrent else 50_000
    return int(round(min(max(updates, 3_000), most), -3))
