"""A job's private folder: what passes between a batch's drivers and its workers.

ID/NAME                    an object that is encrypted with the job's key, where ID tells one key from another
manifest, values.*, terms.*  clear copies of those that hold no secret, for a machine that lacks the key
receipt.*, runs.*          numbers of tasks and of runs, in clear, which any driver must be able to read

The manifest and the values of a later edition have its number at the end of their names.
"""

import os
from collections.abc import Container, Iterable, Sequence
from typing import TypeVar

import msgspec

from jobtape._base.errors import Refused
from jobtape._batch.private.encryption import Cipher, KeyFile
from jobtape._batch.private.manifest import Assignment, BatchOptions, Manifest, OwnCommand
from jobtape._format import keys
from jobtape._format.batches import LaunchId, WorkerReceipt
from jobtape._store.backends.folder import FolderBackend
from jobtape._store.backends.interface import Backend

T = TypeVar("T")

ROWS_PER_PART = 10_000


class PrivateFolder:
    """A job's private objects. It writes with `cipher`, also reads with `other_ciphers`, and is thread-safe."""

    def __init__(self, backend: Backend, job_key: str, cipher: Cipher, other_ciphers: Sequence[Cipher] = ()) -> None:
        self.backend, self.job_key, self.cipher = backend, job_key, cipher
        self._ciphers = [cipher, *other_ciphers]

    def put(self, name: str, data: bytes) -> None:
        """Encrypts an object and stores it. Its name, which may have slashes, and its size are not hidden."""
        self.backend.put(self.key_of(name), self.cipher.encrypt(name, data))

    def get(self, name: str) -> bytes | None:
        """Returns None if the object is missing, or is not what was put under that name in this job."""
        found = (cipher.decrypt(name, self.backend.get(self.key_of(name, cipher))) for cipher in self._ciphers)
        return next((data for data in found if data is not None), None)

    def names(self, prefix: str) -> list[str]:
        """Lists the objects under a prefix that ends in a slash."""
        return [entry.key.removeprefix(self.key_of("")) for entry in self.backend.walk(self.key_of(prefix))]

    def delete(self, names: Iterable[str]) -> None:
        self.backend.delete([self.key_of(name) for name in names])

    def key_of(self, name: str, cipher: Cipher | None = None) -> str:
        return self.clear_key_of(f"{(cipher or self.cipher).id}/{name}")

    def clear_key_of(self, name: str) -> str:
        return keys.private(self.job_key, name)

    def clear_copy(self, name: str, kind: type[T]) -> T | None:
        """Reads an unencrypted copy. In a folder it must be this user's file, but in a bucket it may be anyone's."""
        read = self.backend.get_own if isinstance(self.backend, FolderBackend) else self.backend.get
        return _decode(read(self.clear_key_of(name)), kind)

    def manifest(self, edition: int = 1) -> Manifest:
        return self._need(manifest_name(edition), Manifest)

    def put_manifest(self, manifest: Manifest, has_secret: bool) -> None:
        in_clear = msgspec.structs.replace(manifest, map_line=[])  # It has free text, such as --setup.
        self._put_with_copy(manifest_name(manifest.edition), manifest, has_secret, in_clear)

    def discard_editions(self, but: Container[int]) -> None:
        """Deletes the manifests and values of the other editions, under every key and in clear."""
        listed = (entry.key for entry in self.backend.walk(self.clear_key_of("")))
        found = (key for key in listed if key.rpartition("/")[2].startswith(("manifest", "values.")))
        self.backend.delete([key for key in found if keys.edition_in(key) not in but])

    def options(self, round_number: int) -> BatchOptions:
        """Reads a round's options. One begun on another machine has only a clear copy, used if it holds no commands."""
        name = f"terms.{round_number}"
        if options := _decode(self.get(name), BatchOptions):
            return options
        if (options := self.clear_copy(name, BatchOptions)) and not options.may_hold_secret:
            return options
        raise lacks_key("the job's --setup or --engine-arg")

    def put_options(self, round_number: int, options: BatchOptions) -> None:
        self._put_with_copy(f"terms.{round_number}", options, options.may_hold_secret)

    def rows(self, first_task: int, edition: int = 1) -> list[list[str]]:
        """Reads the part of the tasks' values that begins at `first_task`."""
        return unpack_rows(self._need(values_name(first_task, edition), list[bytes]))

    def put_rows(self, first_task: int, edition: int, rows: Iterable[Sequence[str]], has_secret: bool) -> None:
        self._put_with_copy(values_name(first_task, edition), [os.fsencode("\0".join(row)) for row in rows], has_secret)

    def own_command(self, task: int, round_number: int) -> OwnCommand:
        return self._need(f"commands/{task}.{round_number}", OwnCommand)

    def put_own_command(self, task: int, round_number: int, command: OwnCommand) -> None:
        self.put(f"commands/{task}.{round_number}", msgspec.msgpack.encode(command))

    def assignment(self, submission: int) -> Assignment | None:
        return _decode(self.get(f"assignment.{submission}"), Assignment)

    def put_assignment(self, assignment: Assignment) -> None:
        self.put(f"assignment.{assignment.submission.number}", msgspec.msgpack.encode(assignment))

    def receipt(self, launch: LaunchId) -> WorkerReceipt | None:
        return _decode(self.backend.get(self.clear_key_of(_name("receipt", launch))), WorkerReceipt)

    def put_receipt(self, launch: LaunchId, receipt: WorkerReceipt) -> None:
        self.backend.put(self.clear_key_of(_name("receipt", launch)), [msgspec.msgpack.encode(receipt)])

    def secrets_of(self, launch: LaunchId) -> list[bytes]:
        """Reads the secrets that a launch's worker found in its environment after `--setup`."""
        return _decode(self.get(_name("secrets", launch)), list[bytes]) or []

    def put_secrets(self, launch: LaunchId, values: Sequence[bytes]) -> None:
        self.put(_name("secrets", launch), msgspec.msgpack.encode(values))

    def count_run(self, launch: LaunchId) -> int:
        """Counts a run of this launch, and returns how many came before. Not every scheduler says."""
        key = self.clear_key_of(_name("runs", launch))
        runs = _decode(self.backend.get(key), int) or 0
        self.backend.put(key, [msgspec.msgpack.encode(runs + 1)])
        return runs

    def discard(self, launches: Sequence[LaunchId], submissions: Iterable[int] = ()) -> None:
        assignments = (self.key_of(f"assignment.{number}") for number in submissions)
        secrets = (self.key_of(_name("secrets", launch)) for launch in launches)
        clear = (self.clear_key_of(_name(kind, launch)) for kind in ("receipt", "runs") for launch in launches)
        self.backend.delete([*clear, *assignments, *secrets])

    def _put_with_copy(self, name: str, value: object, has_secret: bool, in_clear: object = None) -> None:
        self.put(name, data := msgspec.msgpack.encode(value))
        if not has_secret:
            self.backend.put(self.clear_key_of(name), [msgspec.msgpack.encode(in_clear) if in_clear else data])

    def _need(self, name: str, kind: type[T]) -> T:
        if (found := _decode(self.get(name), kind)) is None:
            raise Refused(f"the job cannot be run: {self.key_of(name)} is missing, damaged or forged")
        return found


def manifest_name(edition: int) -> str:
    return keys.in_edition("manifest", edition)


def values_name(first_task: int, edition: int) -> str:
    return keys.in_edition(f"values.{first_task}", edition)


def _name(kind: str, launch: LaunchId) -> str:
    return f"{kind}.{launch[0]}.{launch[1]}"


def lacks_key(what: str) -> Refused:
    return Refused(
        f"{what} is encrypted with a key that this machine lacks, or is damaged; append the key file of the machine "
        f"that ran it (usually ~/.config/jobtape/key) to {KeyFile().path}, or carry on there"
    )


def unpack_rows(packed: list[bytes]) -> list[list[str]]:
    return [os.fsdecode(row).split("\0") for row in packed]


def _decode(data: bytes | None, kind: type[T]) -> T | None:
    try:
        return None if data is None else msgspec.msgpack.decode(data, type=kind)
    except msgspec.DecodeError:
        return None
