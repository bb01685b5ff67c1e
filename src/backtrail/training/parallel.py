"""The devices, in one process or several, that share each batch."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import equinox as eqx
import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from backtrail.replay.devices import AXIS
from backtrail.spec import OptionError

Value = TypeVar("Value")


def _alone(value: Value) -> list[Value]:
    return [value]


@dataclass(frozen=True)
class ProcessGroup:
    """Each device holds all the weights, and samples its share of a batch from its own table."""

    rank: int = 0
    size: int = 1
    """The number of processes."""
    mesh: Mesh | None = None
    """Every process's devices in order of rank, along `AXIS`; None for a single device."""
    gather: Callable[[Any], list[Any]] = _alone
    """From one value in each process to the list of them all, in order of rank."""

    @classmethod
    def local(cls, devices: int) -> "ProcessGroup":
        if devices == 1:
            return cls()
        # The processor counts as several devices only if asked before JAX first computes.
        with suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", devices)
        if len(found := jax.local_devices()) < devices:
            raise OptionError(
                f"{devices} devices were asked for, and JAX has {len(found)}. To split a "
                f"processor, set JAX_NUM_CPU_DEVICES={devices} before JAX starts."
            )
        return cls(mesh=Mesh(np.array(found[:devices]), (AXIS,)))

    @property
    def devices(self) -> int:
        return 1 if self.mesh is None else self.mesh.size

    @property
    def own_devices(self) -> int:
        return self.devices // self.size

    def replicate(self, tree: Value) -> Value:
        """Put the same host arrays on every device."""
        if self.mesh is None:
            return _map_arrays(jax.device_put, tree)
        everywhere = NamedSharding(self.mesh, PartitionSpec())
        return _map_arrays(
            lambda x: jax.make_array_from_callback(x.shape, everywhere, lambda _: np.asarray(x)),
            tree,
        )

    def spread(self, trees: list[Value]) -> Value:
        """One tree for each of this process's devices, as arrays with a leading axis of devices."""
        if self.mesh is None:
            return _map_arrays(lambda x: jax.device_put(np.asarray(x)[None]), trees[0])
        split, own = NamedSharding(self.mesh, PartitionSpec(AXIS)), self.mesh.local_devices

        def join(*parts: Any) -> Any:
            placed = [
                jax.device_put(np.asarray(x)[None], d) for x, d in zip(parts, own, strict=True)
            ]
            shape = (self.devices, *np.shape(parts[0]))
            return jax.make_array_from_single_device_arrays(shape, split, placed)

        joined: Value = jax.tree.map(join, *trees)
        return joined

    def fetch(self, tree: Value) -> Value:
        """Host copies of replicated arrays."""
        return _map_arrays(lambda x: np.asarray(x.addressable_data(0)), tree)

    def collect(self, tree: Value) -> list[Value]:
        """The inverse of `spread`, for the devices of every process. All processes must call it."""

        def own(device: int) -> Value:
            return _map_arrays(lambda x: np.asarray(x.addressable_data(device))[0, ...], tree)

        return [
            one for part in self.gather(list(map(own, range(self.own_devices)))) for one in part
        ]


def _map_arrays(function: Callable[[Any], Any], tree: Value) -> Value:
    mapped: Value = jax.tree.map(lambda leaf: function(leaf) if eqx.is_array(leaf) else leaf, tree)
    return mapped
