"""The reading half of Ray's Jobs protocol. Any job can be asked for, by its name or its Ray submission id."""

import codecs
import contextlib
import functools
import itertools
from collections.abc import AsyncGenerator
from datetime import datetime
from typing import Any

import msgspec
from starlette.websockets import WebSocket, WebSocketDisconnect

from jobtape._base.errors import Error, NotFound
from jobtape._base.text import message_line
from jobtape._base.units import KIB, to_us
from jobtape._format.names import default_job
from jobtape._format.records import CANCELLED, FAILED, LOST, PENDING, RUNNING, SUCCEEDED, Placement
from jobtape._jobs import summaries
from jobtape._jobs.refs import Ref, Selection
from jobtape._reading.merged_reader import Window
from jobtape._reading.printer import Printer, print_so_far, print_to_the_end
from jobtape._web import limits
from jobtape._web.shared_store import JobSnapshot, SharedStore
from jobtape._web.streaming import Write, from_thread, while_connected

# Clients only compare these with the least that each of their features needs.
VERSION = {"version": "4", "ray_version": "2.49.0", "ray_commit": "", "session_name": "jobtape"}

_STATUS = {PENDING: "PENDING", RUNNING: "RUNNING", SUCCEEDED: "SUCCEEDED", CANCELLED: "STOPPED"}
_URL_ESCAPES = str.maketrans({"#": "%23", "%": "%25", "?": "%3F"})  # Clients put an id into a URL as it is.
_FRAME_CHARS = 256 * KIB  # A client refuses a message of 4 MiB.


def find(store: SharedStore, name: str) -> JobSnapshot:
    """Finds a job by its name or its Ray id. A Ray job that is not named `ray-ID` is looked for among the newest."""
    for candidate in (name, default_job("", Placement("ray", name))):
        with contextlib.suppress(NotFound):
            return store.whole(candidate)
    for summary in _newest(store):
        if summary["ray_submission_id"] == name:
            return store.whole(summary["job"])
    raise NotFound(f"Job {name} does not exist")


def list_details(store: SharedStore) -> list[dict[str, object]]:
    return list(map(_details, _newest(store)))


def details(store: SharedStore, name: str) -> dict[str, object]:
    snapshot = find(store, name)
    ended = [tape for tape in snapshot.job.newest if tape.outcome]
    tape = next((tape for tape in ended if tape.state != SUCCEEDED), ended[0] if ended else None)
    found = _details(snapshot.summary)
    if tape and tape.outcome and snapshot.summary["end_time"]:
        found["driver_exit_code"] = -tape.outcome.signal if tape.outcome.signal else tape.outcome.exit_code
        if tape.state != SUCCEEDED:
            found["message"] = f"{found['message']}; {tape.ref}: {summaries.ending(tape)}"
    return found


def select(store: SharedStore, name: str) -> Selection:
    return store.select(Ref(find(store, name).job.name))


async def logs(selection: Selection) -> AsyncGenerator[bytes]:
    """Yields the output as one JSON string, which is never whole in our memory."""
    yield b'{"logs":"'
    async with contextlib.aclosing(_text_of(selection, is_following=False)) as texts:
        async for text in texts:
            yield msgspec.json.encode(text)[1:-1]
    yield b'"}'


async def tail(socket: WebSocket, selection: Selection, store: SharedStore) -> None:
    async def send_all() -> None:
        try:
            async with contextlib.aclosing(_text_of(selection, is_following=True)) as texts:
                async for text in texts:
                    for start in range(0, len(text), _FRAME_CHARS):
                        await socket.send_text(text[start : start + _FRAME_CHARS])
        except Error as error:
            await socket.send_text(message_line(str(error)).decode())
        store.forget(selection.job.key)  # The client asks for the status next, and only once.
        await socket.close()

    await socket.accept()
    with contextlib.suppress(WebSocketDisconnect):
        await while_connected(send_all(), socket.receive)


async def _text_of(selection: Selection, is_following: bool) -> AsyncGenerator[str]:
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    async with contextlib.aclosing(from_thread(functools.partial(_print, selection, is_following))) as parts:
        async for part in parts:
            yield decoder.decode(part)
    yield decoder.decode(b"", final=True)


def _print(selection: Selection, is_following: bool, write: Write) -> None:
    """Prints as `jobtape logs` does. There is only one channel, so notices of gaps and new attempts go into it too."""
    printer = Printer(
        with_tasks=len(selection.job.tasks) > 1,
        with_times=False,
        plain=False,
        write=write,
        notify=lambda message: write(message_line(message)),
    )
    (print_to_the_end if is_following else print_so_far)(selection, Window(), printer)
    printer.flush()


def _newest(store: SharedStore) -> list[dict[str, Any]]:
    return [summary for _, summary in itertools.islice(store.summaries(), limits.JOBS_PER_PAGE) if summary]


def _details(summary: dict[str, Any]) -> dict[str, object]:
    state = summary["state"]
    doubt = "" if summary["confirmed"] else f"; not confirmed, since {summary['reason']}"
    return {
        "type": "SUBMISSION",
        "submission_id": (summary["ray_submission_id"] or summary["job"]).translate(_URL_ESCAPES),
        "status": _STATUS.get(state, "FAILED"),
        "entrypoint": summary["command"],
        "message": ", ".join(f"{count} {state}" for state, count in summary["counts"].items()) + doubt,
        "error_type": {FAILED: "JOB_ENTRYPOINT_COMMAND_ERROR", LOST: "JOB_SUPERVISOR_ACTOR_DIED"}.get(state),
        "start_time": _milliseconds(summary["start_time"]),
        "end_time": summary["end_time"] and _milliseconds(summary["end_time"]),
        "metadata": {"jobtape_job": summary["job"], "user": summary["user"]},
        "runtime_env": {},
    }


def _milliseconds(time: str) -> int:
    return to_us(datetime.fromisoformat(time)) // 1000
