"""What a batch runs and with what options, as its drivers and workers need it: unmasked, and for its owner alone."""

import itertools
import os
import re
import stat
from typing import Any

import msgspec

from jobtape._base.text import storable
from jobtape._batch.commands.template import VALUE, Command, Template, TemplateValues
from jobtape._format.batches import Submission
from jobtape._format.launches import Resources
from jobtape._runner.plan import Destination
from jobtape._schedulers.interface import ArrayShape
from jobtape._secrets.detection import MASK, mask_command, mask_filled, mask_source, mask_table, secrets_in_setup
from jobtape._system.host import Process

RUNNER = "jobtape._batch.calls.runner"


class InputFile(msgspec.Struct, frozen=True):
    """The standard input of `run --on`. Its size and time tell it from another file. A pipe has no `path`."""

    path: bytes | None = None
    offset: int = 0
    size: int = 0
    modified_s: int = 0


class ValuesFile(msgspec.Struct, frozen=True):
    """The file of --table or --each-line, with its size and time when `map` read it."""

    path: bytes
    size: int
    modified_ns: int

    @classmethod
    def at(cls, path: bytes) -> "ValuesFile | None":
        """Describes a file as it is now. Returns None if there is none, or if it is a pipe or a descriptor."""
        try:
            found, path = os.stat(path), os.path.join(os.getcwdb(), path) if path[:1] != b"/" else path
        except OSError:
            return None
        is_lasting = stat.S_ISREG(found.st_mode) and not path.startswith((b"/dev/stdin", b"/dev/fd/", b"/proc/"))
        return cls(path, found.st_size, found.st_mtime_ns) if is_lasting else None


class OwnCommand(msgspec.Struct, frozen=True):
    """What one task of a fed batch runs, with the variables that it needs and the patterns of the files it watches."""

    words: list[bytes]
    watch: list[bytes] = []
    variables: dict[str, str] = {}


class Manifest(msgspec.Struct, frozen=True):
    """What a batch runs. `shown_words` are masked, and `columns` is None if the tasks have no values.

    `options` are the recording options that were given. `has_escapes` says that `{{word}}` gives `{word}`. It is
    stored, so that a batch which was made without that rule keeps its commands. `secrets` are what masking took out of
    the command that was typed, and must be masked in the tasks' output too. In a batch that `is_fed` by a
    workflow manager, each task has an `OwnCommand`, and `words` are only for show. `edition` is the round that
    brought the manifest and its values. `map_line` is the masked command that would read `values_file` again.
    """

    job: str
    words: list[bytes]
    shown_words: list[str]
    folder: bytes
    options: dict[str, Any]
    is_shell: bool = False
    columns: list[str] | None = None
    array: ArrayShape | None = None
    has_escapes: bool = False
    secrets: list[bytes] = []
    input_file: InputFile | None = None
    is_fed: bool = False
    is_grid: bool = False
    edition: int = 1
    values_file: ValuesFile | None = None
    map_line: list[str] = []

    @property
    def sources(self) -> list[str]:
        """The batch's inputs, each as `NAME=SOURCE`."""
        return [*self.options.get("input", ()), *self.options.get("archive", ())]

    @property
    def runs_calls(self) -> bool:
        """Whether its tasks are an Executor's, which need the job's key to read their calls."""
        return any(f"import {RUNNER} ".encode() in word for word in self.words)

    @property
    def has_secret(self) -> bool:
        """Whether masking changes its command, its inputs or another option. Calls and fed tasks count as secret."""
        texts = [text for one in self.options.values() for text in (one if isinstance(one, list) else [one])]
        texts = [text for text in texts if isinstance(text, str)]
        return (
            self.runs_calls
            or self.is_fed
            or self.shown_words != [storable(os.fsdecode(word)) for word in self.words]
            or mask_command(texts, os.environ) != list(map(storable, texts))
            or any(mask_source(source) != source for source in self.sources)
        )

    @property
    def shown_columns(self) -> list[str]:
        return [] if self.columns is None else [storable(name) for name in self.columns or [VALUE]]

    def command(self) -> Command:
        inputs = [source.partition("=")[0] for source in self.sources]
        words = [os.fsdecode(word) for word in self.words]
        return Command(words, self.is_shell, self.columns, inputs, self.has_escapes, self.is_grid)

    def shown_command(self) -> Command:
        return Command(self.shown_words, self.is_shell, self.columns, (), self.has_escapes, self.is_grid)

    def template(self, text: str) -> Template:
        """Returns the template of an input's source or a task's name."""
        return Template(text, self.columns or (), (), self.has_escapes, self.is_grid)

    def masked_rows(self, rows: list[list[str]]) -> tuple[list[list[str]], bool]:
        """Returns the rows as anyone may see them, and whether that hides anything."""
        if self.columns is None:
            return rows, False
        shown = mask_table(self.shown_columns, self.without_logins(rows), self._hidden_columns(), os.environ)
        templates, prefix = self.shown_command().templates, ["-c"] * self.is_shell
        commands = ([*prefix, *(one.fill(TemplateValues(0, row)) for one in templates)] for row in shown)
        shown = mask_filled(commands, shown)
        return shown, shown != rows and shown != [list(map(storable, row)) for row in rows]

    def _hidden_columns(self) -> set[int]:
        """Returns the columns that the command uses as a secret, as in `--token {}` or `--token "$1"`."""
        words, marks = list(map(os.fsdecode, self.words)), [f"\1{place}\1" for place in range(len(self.shown_columns))]
        typed, shown = (
            " ".join(self.template(word).fill(TemplateValues(0, marks)) for word in some)
            for some in (words, self.shown_words)
        )
        for place, mark in enumerate(marks) if self.is_shell else ():
            typed, shown = (re.sub(rf"\$\{{?(?:{place + 1}(?!\d)|[@*])", mark, text) for text in (typed, shown))
        return {place for place, mark in enumerate(marks) if typed.count(mark) > shown.count(mark)}

    def without_logins(self, rows: list[list[str]]) -> list[list[str]]:
        """Masks each value that makes up a source's user, password or query."""
        sources = [self.template(source) for source in self.sources]
        if not (sources := [source for source in sources if source.columns_used]):
            return rows
        masked = [list(row) for row in rows]
        for source, (row, shown) in itertools.product(sources, zip(rows, masked, strict=True)):
            visible = mask_source(source.fill(TemplateValues(0, row)))
            for place in source.columns_used if MASK in visible else ():
                if (value := row[place]) not in visible:
                    shown[place] = mask_source(value) if "://" in value else MASK
        return masked


class BatchOptions(msgspec.Struct, frozen=True):
    """A round's engine options. `resources` are for each task, and `overrides` replace the manifest's options."""

    engine: str = "local"
    retries: int = 0
    max_fails: int | None = None
    at_once: int | None = None
    chunk: int | None = None
    setup: str | None = None
    resources: Resources = Resources()
    overrides: dict[str, Any] = {}

    def __hash__(self) -> int:
        """Leaves out `overrides`, since a dict has no hash."""
        return hash((self.engine, self.resources))

    @property
    def secrets(self) -> list[bytes]:
        """The secrets that are typed in `setup`."""
        return secrets_in_setup(self.setup) if self.setup else []

    @property
    def may_hold_secret(self) -> bool:
        """Whether there is a `--setup` or an `--engine-arg`, which are free text and can also run commands."""
        return bool(self.setup or self.resources.arguments)


class Caller(msgspec.Struct, frozen=True):
    """The process that waits in `run --on`, and whose input and output its task is to have."""

    process: Process
    destination: Destination
    echo_bytes: int | None


class Assignment(msgspec.Struct, frozen=True):
    """All that the workers of one submission are told.

    `resources` are what each launch asks for, and `time_s` is each task's limit. A launch that is not `patient`
    hands back its tasks when the first few fail, in case the fault is its host's. A local launch inherits copies
    of the driver's descriptors, and `fds` has each under the number that tasks are to know it by.
    """

    manifest: Manifest
    options: BatchOptions = msgspec.field(name="terms")
    submission: Submission
    resources: Resources
    time_s: float | None
    is_patient: bool
    caller: Caller | None = None
    fds: dict[int, int] = {}
