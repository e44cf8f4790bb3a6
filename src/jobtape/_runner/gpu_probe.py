"""The process that asks NVIDIA's driver about the GPUs, and prints a line of JSON for each reading.

It is a process of its own because a call to a failing driver can hang for good or crash, and the job must outlive that.
It ends when its standard input is closed, or its parent has gone.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import msgspec

from jobtape._system.own_processes import prepare_own_process

T = TypeVar("T")

_FAULTS_EVERY_S = 0.25
_READ_EVERY_S = 1.0
_SHARE_OF_A_CORE = 0.001
_MOST_FAULTS_AT_ONCE = 64
_FALLEN_OFF_THE_BUS = 79


class GpuReading(msgspec.Struct, frozen=True):
    """The state of one GPU. `processes` has the memory of each that uses it, and `xids` are its new faults."""

    index: int
    uuid: str
    name: str
    percent: int | None = None
    memory_bytes: int | None = None
    used_bytes: int | None = None
    processes: dict[int, int | None] = {}
    xids: list[int] = []


class _Device:
    def __init__(self, nvml: Any, index: int, events: Any) -> None:
        self.xids: list[int] = []
        self._nvml, self._handle = nvml, nvml.nvmlDeviceGetHandleByIndex(index)
        self._is_lost = False
        self.uuid: str = nvml.nvmlDeviceGetUUID(self._handle)
        self._identity = index, self.uuid, self._ask(nvml.nvmlDeviceGetName) or ""
        self.address = _address_of(self._handle)
        if events:
            self._ask(lambda handle: nvml.nvmlDeviceRegisterEvents(handle, nvml.nvmlEventTypeXidCriticalError, events))

    def read(self) -> GpuReading:
        nvml = self._nvml
        rates, memory = self._ask(nvml.nvmlDeviceGetUtilizationRates), self._ask(nvml.nvmlDeviceGetMemoryInfo)
        users = self._ask(nvml.nvmlDeviceGetComputeRunningProcesses) or []
        processes = {user.pid: user.usedGpuMemory for user in users}
        xids, self.xids = self.xids, []
        figures = rates and rates.gpu, memory and memory.total, memory and memory.used
        return GpuReading(*self._identity, *figures, processes, xids)

    def _ask(self, question: Callable[[Any], T]) -> T | None:
        """Returns None if the driver cannot answer. A partitioned GPU, for one, does not tell its use."""
        try:
            return question(self._handle)
        except self._nvml.NVMLError as error:
            if error.value == self._nvml.NVML_ERROR_GPU_IS_LOST and not self._is_lost:
                self._is_lost = True
                self.xids.append(_FALLEN_OFF_THE_BUS)
            return None


def _address_of(handle: Any) -> int | None:
    import ctypes

    return ctypes.cast(handle, ctypes.c_void_p).value


def _watch(nvml: Any) -> None:
    parent, events, devices = os.getppid(), None, []
    nvml.nvmlInit()
    with contextlib.suppress(nvml.NVMLError):
        events = nvml.nvmlEventSetCreate()
    for index in range(nvml.nvmlDeviceGetCount()):
        with contextlib.suppress(nvml.NVMLError):  # We may not be allowed to see this one.
            devices.append(_Device(nvml, index, events))
    read_at = 0.0
    while devices and os.getppid() == parent:
        with contextlib.suppress(nvml.NVMLError):  # A time-out says that there are no more.
            for _ in range(_MOST_FAULTS_AT_ONCE if events else 0):
                event = nvml.nvmlEventSetWait(events, 0)
                for device in devices:
                    if device.address == _address_of(event.device) and event.eventData not in device.xids:
                        device.xids.append(event.eventData)
        if time.monotonic() >= read_at or any(device.xids for device in devices):
            began_s = time.process_time()
            os.write(1, msgspec.json.encode([device.read() for device in devices]) + b"\n")
            read_at = time.monotonic() + max(_READ_EVERY_S, (time.process_time() - began_s) / _SHARE_OF_A_CORE)
        time.sleep(_FAULTS_EVERY_S)


def _end_with_input() -> NoReturn:
    os.read(0, 1)
    os._exit(0)


def main() -> NoReturn:
    import resource

    prepare_own_process("jobtape-gpu")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A crash must leave no core file among the job's.
    try:
        threading.Thread(target=_end_with_input, daemon=True).start()  # The main thread may be stuck in the driver.
        import pynvml

        _watch(pynvml)
    finally:
        os._exit(0)
