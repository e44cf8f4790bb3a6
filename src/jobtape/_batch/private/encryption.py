"""The user's key file, and the encryption of one job's private objects.

The key file is outside every store, and has a key on each line. New jobs use the first, and the others were
added from other machines. A job's key is derived from a user's key, the job's name and the batch's id. So a
launch that is given it can read no other job, and a removed job's objects mean nothing to a new one of that name.
"""

import contextlib
import hmac
import os
import re
import time

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from jobtape._base.errors import Refused, describe
from jobtape._base.settings import config_folder, default_spool
from jobtape._base.units import MIB
from jobtape._store.backends.folder import link_if_absent, new_private_file, open_private

KEY_VARIABLE = "JOBTAPE_ENCRYPTION_KEY"
"""Carries a job's key to its launches."""

_KEY_FILE_VARIABLE = "JOBTAPE_KEY_FILE"
_SALT_BYTES = _TAG_BYTES = 16
_CHUNK_BYTES = 16 * MIB
_WAIT_FOR_KEY_S = 5.0


class Cipher:
    """Encrypts with one job's key. Any thread may use it.

    An object is a random salt and then chunks of AES-256-GCM, under a key that is derived from the salt and the
    object's place. Each nonce holds the chunk's number and whether it is the last, so none can be moved or cut off.
    """

    def __init__(self, key: bytes) -> None:
        self.key = key
        self.id = _derive(key, "id")[:8].hex()

    @classmethod
    def from_environment(cls) -> "Cipher":
        """Takes the key out of the environment, so that child processes do not inherit it."""
        if not (text := os.environ.pop(KEY_VARIABLE, "")):
            raise Refused(f"the launch did not get {KEY_VARIABLE}; the scheduler must pass on the driver's variables")
        return cls(bytes.fromhex(text))

    def encrypt(self, place: str, data: bytes) -> list[bytes]:
        salt = os.urandom(_SALT_BYTES)
        aes = AESGCM(_derive(self.key, "object", salt.hex(), place))
        return [salt, *(aes.encrypt(nonce, chunk, None) for nonce, chunk in _chunks(memoryview(data), _CHUNK_BYTES))]

    def decrypt(self, place: str, data: bytes | None) -> bytes | None:
        """Returns None unless `data` is exactly what this job's key encrypted for that place."""
        if data is None:
            return None
        aes = AESGCM(_derive(self.key, "object", data[:_SALT_BYTES].hex(), place))
        chunks = _chunks(memoryview(data)[_SALT_BYTES:], _CHUNK_BYTES + _TAG_BYTES)
        try:
            return b"".join(aes.decrypt(nonce, chunk, None) for nonce, chunk in chunks)
        except InvalidTag:
            return None


class KeyFile:
    """The user's keys. The file is made on first use, and of several processes that race to make it, one wins."""

    def __init__(self) -> None:
        try:
            self.path = _find_or_create()
            self._keys = _read_keys(self.path)
        except OSError as error:
            advice = f"set {_KEY_FILE_VARIABLE} to a path that only you can use"
            raise Refused(f"cannot use the key file {error.filename or ''}: {describe(error)}; {advice}") from None

    def ciphers(self, job_key: str, batch_id: str) -> list[Cipher]:
        """Returns a job's cipher under each of the user's keys."""
        return [Cipher(_derive(key, "job", job_key, batch_id)) for key in self._keys]

    def digest(self, text: str) -> str:
        """Returns a short hash from which only the key's owner could guess the text."""
        return _derive(self._keys[0], "digest", text)[:8].hex()

    def note_job(self, store_url: str, job_key: str) -> None:
        """Remembers, where no writer of the store can undo it, that this job has objects under our key."""
        with contextlib.suppress(OSError), open(f"{self.path}.jobs", "a", opener=open_private) as file:
            file.write(self.digest(f"{store_url} {job_key}") + "\n")

    def has_noted(self, store_url: str, job_key: str) -> bool:
        with contextlib.suppress(FileNotFoundError), open(f"{self.path}.jobs", "rb") as file:
            return self.digest(f"{store_url} {job_key}").encode() in file.read()
        return False


def _derive(key: bytes, *words: str) -> bytes:
    return hmac.digest(key, "\0".join(words).encode(errors="surrogatepass"), "sha256")


def _chunks(data: memoryview, size: int) -> list[tuple[bytes, memoryview]]:
    """Splits data into chunks, each with its nonce. Empty data has one empty chunk."""
    starts = range(0, len(data) or 1, size)
    return [(number.to_bytes(11) + bytes([at == starts[-1]]), data[at : at + size]) for number, at in enumerate(starts)]


def _find_or_create() -> str:
    if named := os.environ.get(_KEY_FILE_VARIABLE):
        return _create_if_absent(os.path.abspath(os.path.expanduser(named)))
    in_home = os.path.join(config_folder(), "key")
    try:
        return _create_if_absent(in_home)
    except OSError:
        if os.path.lexists(in_home):
            raise
    from jobtape._spool.folder import Spool  # Each call's runner imports this module, and never needs the spool.

    # There is no home that can be written. The default spool is refused unless it is this user's own.
    Spool(default_spool()).prepare()
    return _create_if_absent(os.path.join(default_spool(), "key"))


def _create_if_absent(path: str) -> str:
    if not os.path.exists(path):
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        with new_private_file(path, link_if_absent) as file:
            file.write(f"{os.urandom(32).hex()}\n".encode())
    return path


def _read_keys(path: str) -> list[bytes]:
    """Reads the keys. Where there are no hard links, it waits while another process fills the new, empty file."""
    deadline = time.monotonic() + _WAIT_FOR_KEY_S
    while not os.path.getsize(path) and time.monotonic() < deadline:
        time.sleep(0.05)
    with open(path, errors="replace") as file:
        lines = file.read().split()
        if os.fstat(file.fileno()).st_mode & 0o077:  # A copy takes its mode from the umask.
            with contextlib.suppress(OSError):
                os.fchmod(file.fileno(), 0o600)
    if not lines or not all(re.fullmatch("[0-9a-f]{64}", line) for line in lines):
        raise Refused(f"the key file {path} is damaged; restore it, or delete it to get a new key for new jobs")
    return [bytes.fromhex(line) for line in lines]
