"""The model in a few lines, printed before training."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax

from backtrail.algorithms import Trained
from backtrail.models.model import count_parameters
from backtrail.training.setup import PolicySetup


def describe(setups: Mapping[str, PolicySetup]) -> str:
    lines = []
    for name, setup in setups.items():
        task, acting = setup.model.task, count_parameters(setup.model.average)
        parts = jax.tree.leaves(setup.model.state, is_leaf=lambda part: isinstance(part, Trained))
        trained = count_parameters([part.network for part in parts if isinstance(part, Trained)])
        outputs = f"{task.actions.size} {task.actions.kind} action{'s' * (task.actions.size > 1)}"
        stages = [*_stages(task.encoder), *map(str, task.layers.hidden), outputs]
        counts = f"{acting.trainable:,} parameters act"
        counts += f", {trained.trainable:,} are trained" * (trained.trainable > acting.trainable)
        counts += f", {acting.fixed:,} are fixed" * bool(acting.fixed)
        title = "Model" if len(setups) == 1 else f"Model {name!r}"
        lines.append(f"{title}: {' -> '.join(stages)} ({counts})")
    return "\n".join(lines)


def _stages(encoder: Any) -> Iterator[str]:
    if hasattr(encoder, "tokens"):
        yield from _stages(encoder.tokens)
    if encoder.kind == "combiner":
        yield f"{encoder.latent} inputs"
    elif encoder.kind == "mlp":
        yield from map(str, encoder.layers.hidden)
    else:
        yield f"{encoder.kind} {encoder.latent}"
