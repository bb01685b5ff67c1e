"""The compiled loop: sampling, gathering, the update and averaging, many times per call.

Chance depends on the seed and the step alone, so results do not depend on where calls begin and end.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from backtrail.algorithms import Algorithm, Report
from backtrail.algorithms.optimising import Optimiser, move_towards, warmed_rate
from backtrail.models import Actor
from backtrail.replay.batch import Batch, gather_batch
from backtrail.replay.devices import AXIS, across_devices
from backtrail.replay.samplers import Sampler
from backtrail.replay.table import BatchLayout, Table

MOST_UPDATES_PER_CALL = 1000
_MOST_METRICS = 16

Metrics = dict[str, Array]


@dataclass(frozen=True)
class Program:
    """What is fixed in one policy's update. Equal programs share a compilation."""

    algorithm: Algorithm
    optimiser: Optimiser
    sampler: Sampler
    layout: BatchLayout
    items: int
    """Rows or sequences per update, on each device."""
    averaging: int
    born: int = 0
    """The step at which this algorithm's state was made; its warm-ups count from there."""


class Learning(NamedTuple):
    """All that one policy's training carries from update to update."""

    state: Any
    average: Actor
    """A moving average of the actor's weights. It is less noisy than they are, and is what is saved."""
    sampling: Any
    """The sampler's state on each device."""


class StepRange(NamedTuple):
    """Arrays, and not a scan's fixed length, so that one compilation serves any numbers."""

    first: Any
    count: Any
    """Of this call's updates."""
    run_first: Any
    run_last: Any


@eqx.filter_jit
def run_updates(
    programs: Mapping[str, Program],
    settings: Mapping[str, Mapping[str, ArrayLike]],
    learning: dict[str, Learning],
    tables: Mapping[str, Table],
    seed: ArrayLike,
    steps: StepRange,
    mesh: Mesh | None,
) -> tuple[dict[str, Learning], dict[str, Metrics], Array]:
    """Update every policy. Gives the sums of their metrics, and whether all is finite."""
    arrays, rest = eqx.partition(learning, eqx.is_array)

    def on_device(arrays: Any, tables: Any, settings: Any, seed: Any, steps: StepRange) -> Any:
        tables, numbers = _own(tables), steps.first + jnp.arange(MOST_UPDATES_PER_CALL)
        # Drawn for the whole call at once, which costs a small fraction of drawing them one by one.
        keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(seed), numbers)
        device = 0 if mesh is None else jax.lax.axis_index(AXIS)
        sampling_keys = jax.vmap(jax.random.fold_in, (0, None))(keys, 1000 + device)
        names: dict[str, list[str]] = {}

        def update_all(index: Array, carry: Any) -> Any:
            learning, sums = eqx.combine(carry[0], rest), dict(carry[1])
            moment = numbers[index], sampling_keys[index], keys[index]
            for name, program in programs.items():
                algorithm = _algorithm_at(program, settings[name], numbers[index], steps)
                learning[name], metrics = _update(
                    program, algorithm, learning[name], tables[name], *moment
                )
                names[name] = sorted(metrics)[:_MOST_METRICS]
                values = [metrics[key] for key in names[name]]
                sums[name] = [*map(jnp.add, sums[name], values), *sums[name][len(values) :]]
            return eqx.filter(learning, eqx.is_array), sums

        # Metrics' names are known only once the body is traced; the spare sums are compiled away.
        zeros = {name: [jnp.zeros(())] * _MOST_METRICS for name in programs}
        arrays, sums = jax.lax.fori_loop(0, steps.count, update_all, (arrays, zeros))
        metrics = across_devices({n: dict(zip(names[n], sums[n], strict=False)) for n in programs})
        checked = jax.tree.leaves(([one.average for one in arrays.values()], metrics))
        return arrays, metrics, jnp.isfinite(jnp.concatenate([x.ravel() for x in checked])).all()

    if mesh is not None:
        split, whole = PartitionSpec(AXIS), PartitionSpec()
        carried = {name: Learning(whole, whole, split) for name in programs}  # type: ignore[arg-type]
        on_device = jax.shard_map(
            on_device,
            mesh=mesh,
            in_specs=(carried, split, whole, whole, whole),
            out_specs=(carried, whole, whole),
            check_vma=False,
        )
    arrays, metrics, finite = on_device(arrays, tables, settings, seed, steps)
    return eqx.combine(arrays, rest), metrics, finite


def _algorithm_at(
    program: Program, settings: Mapping[str, ArrayLike], step: Array, steps: StepRange
) -> Algorithm:
    """With its traced settings, and this step's learning rate."""
    algorithm = program.algorithm.model_copy(update=settings)
    done, total = step - steps.run_first, steps.run_last - steps.run_first
    rate = program.optimiser.scheduled(algorithm.learning_rate, done, total)
    return algorithm.model_copy(update={"learning_rate": rate})


def _update(
    program: Program,
    algorithm: Algorithm,
    learning: Learning,
    table: Table,
    step: Array,
    sampling_key: PRNGKeyArray,
    key: PRNGKeyArray,
) -> tuple[Learning, Metrics]:
    sampler, count = program.sampler, jnp.maximum(table.valid, 1)
    sampling, items, weights = sampler.sample(
        _own(learning.sampling), count, program.items, step, sampling_key
    )
    weights = jnp.where(table.valid > 0, weights, 0.0)  # A filter can leave a block empty.
    batch = gather_batch(table, program.layout, items, weights)
    learning, report = _learn(program, algorithm, learning, batch, step, key)
    sampling = _as_share(sampler.observe(sampling, items, batch.per_item(report.errors)))
    return learning._replace(sampling=sampling), dict(report.metrics)


def _learn(
    program: Program,
    algorithm: Algorithm,
    learning: Learning,
    batch: Batch,
    step: Array,
    key: PRNGKeyArray,
) -> tuple[Learning, Report]:
    state, report = algorithm.update(learning.state, batch, step - program.born, key)
    rate = warmed_rate(1 / program.averaging, step)
    average = move_towards(learning.average, algorithm.actor(state), rate)
    return learning._replace(state=state, average=average), report


@eqx.filter_jit
def update_once(
    program: Program,
    settings: Mapping[str, ArrayLike],
    learning: Learning,
    table: Table,
    weights: Any,
    seed: ArrayLike,
    steps: StepRange,
) -> tuple[Learning, Report]:
    """One update on the table's first rows, one for each weight."""
    batch = gather_batch(table, program.layout, jnp.arange(len(weights)), weights)
    algorithm = _algorithm_at(program, settings, steps.first, steps)
    key = jax.random.fold_in(jax.random.key(seed), steps.first)
    return _learn(program, algorithm, learning, batch, steps.first, key)


def _own(shares: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[0], shares)


def _as_share(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], tree)


@eqx.filter_jit
def held_out_loss(
    program: Program,
    settings: Mapping[str, ArrayLike],
    state: Any,
    table: Table,
    items: Array,
    step: Any,
) -> Array:
    """The loss of an update on these items. The update itself is unused, so it is never computed."""
    batch = gather_batch(table, program.layout, items, jnp.ones(len(items)))
    algorithm = program.algorithm.model_copy(update=settings)
    return algorithm.update(state, batch, step - program.born, jax.random.key(0))[1].metrics["loss"]
