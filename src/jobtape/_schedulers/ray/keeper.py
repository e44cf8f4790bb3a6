"""The actor that owns one request's tasks. It travels by value, so the head node needs no jobtape.

Ray ends a task when its owner dies, and forgets it. So the owner is a detached actor on the head node, named as the
request is, which any later driver can find. It speaks in plain data: a report is the fields of a Report.
"""

import asyncio
import contextlib
import os
import re
import time
from typing import Any

import ray
from ray import exceptions

from jobtape._format.launches import (
    ACTIVE,
    CANCELLED,
    COMPLETED,
    ENDED,
    EXITED,
    LAUNCH_FAILURE,
    NODE_FAILURE,
    OUT_OF_MEMORY,
    QUEUED,
    TIME_LIMIT,
)
from jobtape._schedulers.launch_output import code_or_signal, ending_words
from jobtape._schedulers.ray.nodes import host_names
from jobtape._schedulers.ray.task import run_launch

_REMEMBER_S = 3600
_WAIT_FOR_NODES_DEATH_S = 3


class Keeper:
    def __init__(self, order: dict[str, Any], size: int, at_once: int, options: dict[str, Any]) -> None:
        self._order, self._task = order, ray.remote(**options)(run_launch)
        queued = {"phase": QUEUED, "text": "queued", "reason": "its turn", "submit_us": _now_us()}
        self._reports = [dict(queued) for _ in range(size)]
        self._is_over = [asyncio.Event() for _ in range(size)]
        self._outputs: dict[int, bytes] = {}
        self._results: dict[int, Any] = {}
        self._node_ids: dict[int, str] = {}
        self._hosts: dict[str, str] = {}
        self._turns = asyncio.Semaphore(at_once)
        self._work = asyncio.create_task(self._run(ray.get_runtime_context().current_actor))

    async def reports(self) -> list[dict[str, Any]]:
        return self._reports

    async def output(self, index: int) -> bytes | None:
        return self._outputs.get(index)

    async def cancel(self, indices: list[int]) -> None:
        for index in indices:
            self._is_over[index].set()
            if self._reports[index]["phase"] == QUEUED:
                self._end(index, CANCELLED, "cancelled before it began")
                if index in self._results:
                    ray.cancel(self._results[index])

    async def begin(self, index: int, node_id: str) -> str | None:
        """A task calls this before it starts. It returns the host's name, or None if the task was cancelled."""
        if self._reports[index]["phase"] != QUEUED:
            return None
        if node_id not in self._hosts:
            self._hosts = host_names(list_nodes())
        self._node_ids[index], host = node_id, self._hosts[node_id]
        self._reports[index].update(phase=ACTIVE, text="running", reason=None, host=host, start_us=_now_us())
        return host

    async def note_output(self, index: int, output: bytes) -> None:
        if self._reports[index]["phase"] == ACTIVE:
            self._outputs[index] = output

    async def cancellation(self, index: int) -> None:
        """Returns when a task is to end its script, or has ended."""
        await self._is_over[index].wait()

    async def _run(self, own_handle: Any) -> None:
        await asyncio.gather(*(self._run_task(own_handle, index) for index in range(len(self._reports))))
        await asyncio.sleep(_REMEMBER_S)
        os._exit(0)  # No driver came to discard it.

    async def _run_task(self, own_handle: Any, index: int) -> None:
        async with self._turns:
            if self._reports[index]["phase"] == ENDED:
                return
            self._reports[index]["reason"] = "resources"
            try:
                self._results[index] = self._task.remote(own_handle, index, self._order)
                if result := await self._results[index]:
                    status, is_late, self._outputs[index] = result
                    self._end_with_status(index, status, is_late)
            except Exception as error:
                await self._end_with_error(index, error)
            self._results.pop(index, None)

    def _end_with_status(self, index: int, status: int, is_late: bool) -> None:
        code, number = code_or_signal(128 - status if status < 0 else status)
        own = COMPLETED if code == 0 else EXITED
        verdict = CANCELLED if self._is_over[index].is_set() else TIME_LIMIT if is_late else own
        how = {CANCELLED: "cancelled", TIME_LIMIT: "reached its time limit, and ended"}.get(verdict, "ended")
        self._end(index, verdict, f"{how} with {ending_words(code, number)}", exit_code=code, signal=number)

    async def _end_with_error(self, index: int, error: Exception) -> None:
        lines = re.sub(r"\x1b\[\d*m", "", str(error)).strip().splitlines() or [""]
        is_traceback = isinstance(error, exceptions.RayTaskError | exceptions.RuntimeEnvSetupError)
        text = f"{type(error).__name__}: {lines[-1 if is_traceback else 0][:500]}"
        if isinstance(error, exceptions.TaskCancelledError):
            verdict = CANCELLED
        elif isinstance(error, exceptions.OutOfMemoryError):
            verdict = OUT_OF_MEMORY
        elif isinstance(error, exceptions.NodeDiedError) or await self._has_lost_node(index):
            verdict = NODE_FAILURE
        else:
            verdict = EXITED if index in self._outputs else LAUNCH_FAILURE
            self._outputs[index] = self._outputs.get(index, b"") + f"{text}\n".encode(errors="replace")
        self._end(index, verdict, text)

    async def _has_lost_node(self, index: int) -> bool:
        """Waits a little to see whether the node died, since Ray may notice its worker's death first."""
        for _ in range(_WAIT_FOR_NODES_DEATH_S if index in self._node_ids else 0):
            await asyncio.sleep(1)
            with contextlib.suppress(exceptions.RayError):
                if self._node_ids[index] not in (node["NodeID"] for node in list_nodes() if node["Alive"]):
                    return True
        return False

    def _end(self, index: int, verdict: str, text: str, **more: int | None) -> None:
        if self._reports[index]["phase"] != ENDED:
            self._reports[index].update(more, phase=ENDED, verdict=verdict, text=text, reason=None, end_us=_now_us())
            self._is_over[index].set()


def list_nodes() -> list[dict[str, Any]]:
    return list(ray.nodes())  # type: ignore[no-untyped-call]


def _now_us() -> int:
    return time.time_ns() // 1000
