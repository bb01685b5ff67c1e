"""The actor that runs Ray Train for one job, and passes messages between workers and driver.

Ray Train blocks its caller and takes over Ctrl-C, so it runs here and the driver stays free.
"""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Any, Literal

import ray

RESTARTS = 3
"""How often a job resumes after losing a worker before it gives up."""

ENVIRONMENT = {
    "RAY_TRAIN_V2_ENABLED": "1",
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # Nothing here acts on notices; it costs a process.
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
}


@dataclass(frozen=True)
class Message:
    kind: Literal["start", "text", "callback", "result", "error", "end"]
    value: Any = None
    """Large or JAX-laden values travel serialised, so that the coordinator need not import them."""
    question: int | None = None


class Coordinator:
    def __init__(self) -> None:
        self._messages: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._answers: dict[int, Future[Any]] = {}
        self._questions = count()
        self._controller: Future[Any] = Future()
        self._undecided = threading.Lock()
        """Taken by whichever comes first: the start of training, or `abort`."""

    def train(self, work: bytes, job: list[Any], workers: int, gpus: int, storage: str) -> None:
        """Call the serialised function on every worker, with the job and this actor as arguments.

        The job's reference comes in a list, or Ray would fetch it here.
        """
        try:
            from ray.train import FailureConfig, RunConfig, ScalingConfig
            from ray.train.v2.jax import JaxConfig, JaxTrainer

            me = ray.get_runtime_context().current_actor
            failures = FailureConfig(max_failures=RESTARTS, controller_failure_limit=RESTARTS)
            run = RunConfig(
                name="run", storage_path=storage, failure_config=failures, callbacks=[_reporter(me)]
            )
            scale = ScalingConfig(
                num_workers=workers, use_gpu=bool(gpus), placement_strategy="SPREAD"
            )
            # With an empty config Ray leaves JAX alone. Its own set-up would show every worker of
            # a node the same GPU, and not the one that it was given.
            trainer = JaxTrainer(
                _calling(work, *job, me),
                jax_config=JaxConfig(),
                scaling_config=scale,
                run_config=run,
            )
            if self._undecided.acquire(blocking=False):
                trainer.fit()
        except Exception as error:
            self.tell("end", str(error))
        else:
            self.tell("end")

    def meet(self, controller: Any) -> None:
        self._controller.set_result(controller)

    def abort(self) -> None:
        """Ray Train frees its CPUs and helpers if asked. If killed, it needs the dashboard for that."""
        if not self._undecided.acquire(blocking=False):
            with suppress(
                ray.exceptions.RayActorError
            ):  # The controller exits instead of answering.
                ray.get(self._controller.result().abort.remote())

    def tell(self, kind: Any, value: Any = None) -> None:
        self._messages.put(Message(kind, value))

    def ask(self, kind: Any, value: Any) -> Any:
        question = next(self._questions)
        answer = self._answers[question] = Future()
        self._messages.put(Message(kind, value, question))
        return answer.result()

    def answer(self, question: int, value: Any) -> None:
        self._answers.pop(question).set_result(value)

    def listen(self, seconds: float) -> Message | None:
        try:
            return self._messages.get(timeout=seconds)
        except queue.Empty:
            return None


def _calling(work: bytes, *arguments: Any) -> Callable[[], None]:
    def call() -> None:
        ray.cloudpickle.loads(work)(*arguments)

    return call


def _reporter(coordinator: Any) -> Any:
    from ray.train.v2._internal.execution.callback import ControllerCallback

    class Reporter(ControllerCallback):  # type: ignore[misc]
        def after_controller_start(self, train_run_context: Any) -> None:
            coordinator.meet.remote(ray.get_runtime_context().current_actor)

    return Reporter()
