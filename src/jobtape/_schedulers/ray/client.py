"""The process that joins a Ray cluster for the engine, and answers its calls. See bridge.py."""

import contextlib
import logging
import os
import pickle
import queue
import sys
import threading
from typing import Any, NoReturn

import ray
from ray import cloudpickle
from ray.exceptions import ActorDiedError

from jobtape._base.escapes import without_colours
from jobtape._schedulers import launch_output
from jobtape._schedulers.interface import Rejected, Unanswered
from jobtape._schedulers.ray import keeper, nodes, task
from jobtape._system import descriptors
from jobtape._system.own_processes import prepare_own_process

_NAMESPACE = "jobtape"
_KEEPERS_OPTIONS: dict[str, Any] = {
    "lifetime": "detached",
    "num_cpus": 0,
    "resources": {"node:__internal_head__": 0.0001},
    "max_concurrency": 1 << 20,  # Each running task keeps a call open.
}


class Client:
    def __init__(self) -> None:
        self._keepers: dict[str, Any] = {}
        self._discarded: set[str] = set()  # A kill takes a while.

    def join(self, address: str) -> None:
        """Joins a cluster. Given an address, even `auto`, Ray never starts one."""
        ray.init(address, namespace=_NAMESPACE, log_to_driver=False, logging_level=logging.ERROR)
        for module in (launch_output, keeper, nodes, task):
            cloudpickle.register_pickle_by_value(module)  # type: ignore[no-untyped-call]

    def nodes(self) -> list[dict[str, Any]]:
        return keeper.list_nodes()

    def submit(self, name: str, order: dict[str, Any], size: int, at_once: int, options: dict[str, Any]) -> None:
        actor = ray.remote(keeper.Keeper).options(name=name, **_KEEPERS_OPTIONS)
        try:
            ray.remote(**options)(task.run_launch)  # Checks the options while there is someone to tell.
            self._keepers[name] = actor.remote(order, size, at_once, options)
            ray.get(self._keepers[name].reports.remote())
        except (ValueError, ActorDiedError) as error:
            raise Rejected(f"Ray refused it: {_one_line(error)}") from None

    def knows(self, name: str) -> bool:
        with contextlib.suppress(ValueError):
            self._keepers[name] = self._keepers.get(name) or ray.get_actor(name)
        return name in self._keepers and name not in self._discarded

    def ask(self, names: list[str], method: str, *arguments: Any) -> dict[str, Any]:
        """Calls a method on the keepers of these requests, and leaves out those that are gone."""
        asked = {name: getattr(self._keepers[name], method).remote(*arguments) for name in filter(self.knows, names)}
        answers = {}
        for name, answer in asked.items():
            try:
                answers[name] = ray.get(answer)
            except ActorDiedError:
                del self._keepers[name]
        return answers

    def discard(self, name: str) -> None:
        if self.knows(name):
            ray.kill(self._keepers[name])
            self._discarded.add(name)


def main() -> NoReturn:
    prepare_own_process("jobtape-ray")
    answers, client = os.fdopen(os.dup(1), "wb"), Client()
    descriptors.point_at_null(1)
    calls: queue.SimpleQueue[tuple[str, tuple[Any, ...]]] = queue.SimpleQueue()

    def listen() -> None:
        """Reads calls on a thread, so that one which hangs does not keep this process after its driver has gone."""
        with contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
            while True:
                calls.put(pickle.load(sys.stdin.buffer))
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        method, arguments = calls.get()
        try:
            answer = getattr(client, method)(*arguments)
        except Rejected as error:
            answer = error
        except Exception as error:
            answer = Unanswered(_one_line(error))
        pickle.dump(answer, answers)
        answers.flush()


def _one_line(error: Exception) -> str:
    return without_colours(" ".join(str(error).split()))[:300].rstrip(".") or type(error).__name__
