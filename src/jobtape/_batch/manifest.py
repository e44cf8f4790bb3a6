"""What a batch runs and on what terms, as its drivers and workers need it: unmasked, and for its owner alone."""

import itertools
import os
from typing import Any

import msgspec

from jobtape._base.secrets import MASK, mask_source
from jobtape._batch.template import Command, Filling, Template
from jobtape._tape.batches import Submission
from jobtape._tape.launches import Resources


class Manifest(msgspec.Struct, frozen=True):
    """`shown_words` are masked. `columns` is None if the tasks have no values.

    `options` are the recording options that were given. `has_escapes` says that `{{word}}` gives `{word}`. It is
    stored, so that a batch which was made without that rule keeps its commands.
    """

    job: str
    words: list[bytes]
    shown_words: list[str]
    folder: bytes
    options: dict[str, Any]
    is_shell: bool = False
    columns: list[str] | None = None
    has_escapes: bool = False

    @property
    def sources(self) -> list[str]:
        """Each input, as `NAME=SOURCE`."""
        return [*self.options.get("input", ()), *self.options.get("archive", ())]

    def command(self) -> Command:
        inputs = [source.partition("=")[0] for source in self.sources]
        words = [os.fsdecode(word) for word in self.words]
        return Command(words, self.is_shell, self.columns, inputs, self.has_escapes)

    def shown_command(self) -> Command:
        return Command(self.shown_words, self.is_shell, self.columns, has_escapes=self.has_escapes)

    def template(self, text: str) -> Template:
        """For an input's source or a task's name."""
        return Template(text, self.columns or (), has_escapes=self.has_escapes)

    def without_logins(self, rows: list[list[str]]) -> list[list[str]]:
        """Masks each value that makes up a source's user, password or query."""
        sources = [self.template(source) for source in self.sources]
        if not (sources := [source for source in sources if source.columns_used]):
            return rows
        masked = [list(row) for row in rows]
        for source, (row, shown) in itertools.product(sources, zip(rows, masked, strict=True)):
            visible = mask_source(source.fill(Filling(0, row)))
            for place in source.columns_used if MASK in visible else ():
                if (value := row[place]) not in visible:
                    shown[place] = mask_source(value) if "://" in value else MASK
        return masked


class Terms(msgspec.Struct, frozen=True):
    """A round's engine options. `resources` are for each task."""

    engine: str = "local"
    retries: int = 0
    max_fails: int | None = None
    at_once: int | None = None
    chunk: int | None = None
    setup: str | None = None
    resources: Resources = Resources()


class Assignment(msgspec.Struct, frozen=True):
    """All that the workers of one submission are told.

    `resources` are what each launch asks for, and `time_s` is each task's limit. A launch that is not `patient`
    hands back its tasks when the first few fail, in case the fault is its host's. `stdout_fd` is inherited.
    """

    manifest: Manifest
    terms: Terms
    submission: Submission
    resources: Resources
    time_s: float | None
    is_patient: bool
    stdout_fd: int | None = None
