"""A real Ray cluster of two nodes on this machine. Start it only under `scripts/loopback-only`."""

import ctypes
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ADDRESS = "127.0.0.1:6379"
_CLONE_NEWNS = 0x20000


class TwoNodes:
    """The nodes end with the namespace. To the second one, the folder `hidden` looks empty."""

    def __init__(self, folder, processors=2, object_store=300_000_000):
        from ray.cluster_utils import Cluster

        os.environ["RAY_TMPDIR"] = str(folder)
        self.hidden = folder / "head-only"
        self.hidden.mkdir(exist_ok=True)
        size = {"num_cpus": processors, "object_store_memory": object_store}
        self._cluster = Cluster(shutdown_at_exit=False)
        self._cluster.add_node(gcs_server_port=6379, include_dashboard=False, **size)
        # A mount namespace can belong to one thread, and passes to the processes that it starts.
        self._thread = ThreadPoolExecutor(1)
        self._thread.submit(self._hide).result()
        self._second = self._thread.submit(self._cluster.add_node, **size).result()

    def _hide(self):
        if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNS):
            raise OSError(ctypes.get_errno(), "cannot make a mount namespace")
        subprocess.run(["mount", "-t", "tmpfs", "none", self.hidden], check=True)

    def lose_second_node(self):
        self._cluster.remove_node(self._second, allow_graceful=False)


def processes(title):
    """The ids of live processes whose title starts so. The namespace holds only ours."""
    found = []
    for entry in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            if (line := entry.read_text()) and line.startswith(title):
                found.append(int(entry.parent.name))
        except OSError:
            continue
    return found


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.2)
