"""What a server counts, for Prometheus."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector

_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5)


class Metrics:
    def __init__(self, episodes: Callable[[], float]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"backtrail_{name}", text, labels, registry=registry)

        self.decisions = counter("decisions", "Decisions answered.", "version")
        self.rewards = counter("rewards", "Rewards taken, without retries.")
        self.unseen = counter("unseen_categories", "Values that training never saw.", "feature")
        self.afresh = counter("episodes_started", "Keyed rows decided without any history.")
        self.dropped = counter("histories_dropped", "Histories dropped for their number or age.")
        self.failed_loads = counter("policy_load_failures", "Policies or tables that did not load.")
        self.policy = Info("backtrail_policy", "The policy that answers.", registry=registry)
        histories = Gauge("backtrail_histories", "Episodes with a history.", registry=registry)
        histories.set_function(episodes)
        self._requests = counter("requests", "Requests answered.", "route", "status")
        self._seconds = Histogram(
            "backtrail_request_seconds",
            "Time to answer.",
            ["route"],
            registry=registry,
            buckets=_SECONDS,
        )
        # Looking up labels costs more than counting.
        self._by_outcome: dict[tuple[str, int], tuple[Counter, Histogram]] = {}

    def request(self, route: str, status: int, seconds: float) -> None:
        if (route, status) not in self._by_outcome:
            labelled = self._requests.labels(route, status), self._seconds.labels(route)
            self._by_outcome[route, status] = labelled
        count, durations = self._by_outcome[route, status]
        count.inc()
        durations.observe(seconds)
