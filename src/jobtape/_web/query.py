"""A request's parameters, checked."""

from collections.abc import Collection

from starlette.datastructures import QueryParams

from jobtape._base.errors import InvalidArgument, did_you_mean
from jobtape._format.names import STDOUT
from jobtape._format.records import STATES
from jobtape._reading.search.pattern import ViewerPattern
from jobtape._store.tape import StoredTape
from jobtape._web import limits

_MAX_NUMBER = 1 << 62


class Query:
    def __init__(self, parameters: QueryParams, known: Collection[str]) -> None:
        self._parameters = parameters
        for name in parameters:
            if name not in known:
                raise InvalidArgument(f"there is no parameter {name!r} here{did_you_mean(name, known)}")

    def text(self, name: str) -> str | None:
        if len(self._parameters.getlist(name)) > 1:
            raise InvalidArgument(f"the parameter {name} can be given only once here")
        return self._parameters.get(name) or None

    def required(self, name: str) -> str:
        if (text := self.text(name)) is None:
            raise InvalidArgument(f"the parameter {name} is missing")
        return text

    def number(self, name: str) -> int | None:
        return None if (text := self.text(name)) is None else whole_number(name, text)

    def limit(self, usual: int, most: int, name: str = "limit") -> int:
        number = self.number(name)
        if number is not None and not 1 <= number <= most:
            raise InvalidArgument(f"{name} must be from 1 to {most}, not {number}")
        return number or usual

    def flag(self, name: str) -> bool:
        if (text := self.text(name)) not in (None, "0", "1", "false", "true"):
            raise InvalidArgument(f"{name} must be true or false, not {text!r}")
        return text in ("1", "true")

    def states(self) -> Collection[str]:
        """Returns the states that were asked for, or none if any will do."""
        states = self._parameters.getlist("state")
        for state in states:
            if state not in STATES:
                raise InvalidArgument(f"there is no state {state!r}; there are {', '.join(STATES)}")
        return states

    def stream(self, tape: StoredTape) -> str:
        tape.check_stream(name := self.text("stream") or STDOUT)
        return name

    def streams(self, tape: StoredTape) -> list[str]:
        names = list(dict.fromkeys(self._parameters.getlist("stream")))
        for name in names:
            tape.check_stream(name)
        return names or tape.stream_names()

    def position(self, name: str, streams: Collection[str]) -> list[int] | None:
        if (text := self.text(name)) is None:
            return None
        cursors = [whole_number(name, part) for part in text.split(",")]
        if len(cursors) != len(streams):
            raise InvalidArgument(f"{name} must have a cursor for each of {', '.join(streams)}, with commas between")
        return cursors

    def pattern(self, text: str) -> ViewerPattern:
        if len(text) > limits.PATTERN_CHARS:
            raise InvalidArgument(f"a pattern can have {limits.PATTERN_CHARS} characters, not {len(text)}")
        return ViewerPattern(text, self.flag("regex"))


def whole_number(name: str, text: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 20 and int(text) <= _MAX_NUMBER):
        raise InvalidArgument(f"{name} must be a whole number, not {text[:40]!r}")
    return int(text)
