"""Ray Train's workers joined into one JAX mesh."""

import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import jax
import numpy as np
import ray
import ray.train
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh
from ray.train.collective import broadcast_from_rank_zero

from backtrail.replay.devices import AXIS
from backtrail.training.parallel import ProcessGroup

_SHORT_MESSAGE = 248


@contextmanager
def joined_processes() -> Iterator[ProcessGroup]:
    """Every worker must enter this before JAX first computes."""
    context = ray.train.get_context()
    rank, size = context.get_world_rank(), context.get_world_size()
    if size == 1:
        yield ProcessGroup()
        return
    if not ray.get_gpu_ids():
        stop_preempting()
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
    # Its handler would swallow the SIGTERM with which Ray stops a worker.
    jax.config.update("jax_enable_preemption_service", False)
    address = broadcast_from_rank_zero(_free_address() if rank == 0 else None)
    jax.distributed.initialize(address, size, rank, cluster_detection_method="deactivate")
    processes = ProcessGroup(rank, size, Mesh(np.array(jax.devices()), (AXIS,)), _gather)
    processes.gather(
        None
    )  # Connects now: later, one worker may be too far behind for the handshake.
    yield processes
    jax.distributed.shutdown()


def stop_preempting() -> None:
    """Gloo's thread spins on a lock, for a whole time slice if it has preempted the lock's holder.

    Under this policy, which the threads started later inherit, a thread that wakes waits its turn.
    """
    if sys.platform == "linux":
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _free_address() -> str:
    host = ray.util.get_node_ip_address()
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as trial:
        trial.bind((host, 0))
        port = trial.getsockname()[1]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _gather(value: Any) -> list[Any]:
    """Short values take one exchange. Lengths are rounded up, so that few shapes are compiled."""
    message = ray.cloudpickle.dumps(value)
    heads = _exchange(len(message).to_bytes(8) + message[:_SHORT_MESSAGE], 8 + _SHORT_MESSAGE)
    longest = max(int.from_bytes(head[:8]) for head in heads)
    if longest <= _SHORT_MESSAGE:
        return [ray.cloudpickle.loads(head[8:]) for head in heads]
    return [ray.cloudpickle.loads(one) for one in _exchange(message, 1 << longest.bit_length())]


def _exchange(message: bytes, length: int) -> list[bytes]:
    padded = np.frombuffer(message.ljust(length, b"\0"), np.uint8)
    return [row.tobytes() for row in np.asarray(process_allgather(padded))]
