"""The same jobs on a Ray cluster. Ray is imported only once one is asked for."""

from backtrail.cluster.session import Cluster, OneMachine, connect, optional

__all__ = ["Cluster", "OneMachine", "connect", "optional"]
