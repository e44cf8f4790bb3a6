"""What a store's other readers cannot learn, and what its other writers cannot get run."""

import os
import pickle
import shutil
import stat
import struct
import subprocess
from pathlib import Path

import msgspec
import pytest
from support import needs_root, python, sh, wait_for

import jobtape
from jobtape._base.settings import Settings
from jobtape._batch.private import encryption
from jobtape._batch.private.encryption import Cipher, KeyFile
from jobtape._batch.private.folder import PrivateFolder
from jobtape._batch.private.manifest import BatchOptions, Manifest
from jobtape._format import keys, records
from jobtape._format.batches import DriverRecord
from jobtape._store.backends.connect import backend_for
from jobtape._store.backends.folder import FolderBackend

SECRET = "opensesame123"
UNTIL_MENDED = sh("test -e mended")
KEY_FILE = Path("config/jobtape/key")
PRIVATE = keys.private(keys.key_of("j"), "")


class Trap:
    """Leaves a file if it is unpickled."""

    def __reduce__(self):
        return os.mkdir, (os.path.abspath("sprung"),)


def backend():
    return backend_for(Settings().location())


def stored(prefix=""):
    store = backend()
    return {entry.key: store.get(entry.key) for entry in store.walk(prefix)}


def elsewhere():
    """The environment of a machine with another home."""
    return os.environ | {"XDG_CONFIG_HOME": os.path.abspath("other")}


def failed_batch(jt, *words):
    jt("map", "--job", "j", *words, status=1)
    Path("mended").touch()


def bundle(*members):
    offsets = [8 * (len(members) + 1) + sum(map(len, members[:at])) for at in range(len(members) + 1)]
    return [struct.pack(f"<{len(offsets)}Q", *offsets), *members]


def results(*numbers):
    with jobtape.Executor(job="j", resume=True) as pool:
        return list(pool.map(abs, numbers))


class TestEncryption:
    @pytest.mark.parametrize("size", [0, 1, 8, 16, 17])
    def test_an_object_opens_only_whole_and_in_its_own_place(self, monkeypatch, size):
        monkeypatch.setattr(encryption, "_CHUNK_BYTES", 8)
        cipher, data = Cipher(bytes(32)), os.urandom(size)
        whole = b"".join(cipher.encrypt("a", data))
        assert cipher.decrypt("a", whole) == data
        assert cipher.decrypt("b", whole) is None and Cipher(b"x" * 32).decrypt("a", whole) is None
        flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(len(whole))]
        cut = [whole[:at] for at in range(len(whole))]
        assert {cipher.decrypt("a", one) for one in [*flipped, *cut, whole + b"x", whole + whole]} == {None}

    def test_each_job_and_each_use_of_its_name_has_its_own_key(self, tmp_path):
        ciphers = [KeyFile().ciphers(*one)[0] for one in [("j", "1"), ("j", "2"), ("k", "1")]]
        first, *others = (PrivateFolder(FolderBackend(str(tmp_path)), "j", cipher) for cipher in ciphers)
        first.put("a/b", b"text")
        assert (first.get("a/b"), first.get("a/c"), first.names("a/")) == (b"text", None, ["a/b"])
        for other in others:
            other.backend.put(other.key_of("a/b"), [first.backend.get(first.key_of("a/b"))])
            assert other.get("a/b") is None

    def test_racers_agree_on_one_private_key(self):
        code = (
            "from jobtape._batch.private.encryption import *; print(flush=True); input(); print(KeyFile().digest(''))"
        )
        pipe = subprocess.PIPE
        racers = [subprocess.Popen(python(code), stdin=pipe, stdout=pipe, bufsize=0, umask=0) for _ in range(4)]
        assert [racer.stdout.readline() for racer in racers] == [b"\n"] * 4
        assert [racer.stdin.write(b"\n") for racer in racers] == [1] * 4
        assert len({racer.communicate()[0] for racer in racers}) == 1
        assert os.listdir(KEY_FILE.parent) == ["key"] and stat.S_IMODE(KEY_FILE.stat().st_mode) == 0o600

    def test_a_user_with_no_home_keeps_the_key_on_the_node(self, monkeypatch, tmp_path):
        monkeypatch.setattr(encryption, "config_folder", lambda: os.devnull)
        monkeypatch.setattr(encryption, "default_spool", lambda: str(tmp_path / "node"))
        assert KeyFile().path == str(tmp_path / "node/key")
        monkeypatch.setenv("JOBTAPE_KEY_FILE", "mounted")
        assert KeyFile().path == str(tmp_path / "mounted")

    def test_a_damaged_key_file_is_refused_and_kept(self, jt):
        KEY_FILE.parent.mkdir(parents=True)
        KEY_FILE.write_text("oops")
        assert "is damaged" in jt.error("map", "--", "true", ":::", "a") and KEY_FILE.read_text() == "oops"

    def test_a_plain_run_needs_neither_the_key_nor_the_library(self, jt):
        result = jt("run", "--", "true", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
        assert b"jobtape" in result.stderr and b"cryptography" not in result.stderr and not KEY_FILE.exists()


class TestReaders:
    @pytest.mark.parametrize(
        "words",
        [
            ("--", *UNTIL_MENDED, "--api-key", SECRET, ":::", "a"),
            ("--", *UNTIL_MENDED, "--token", "{}", ":::", SECRET),
            ("--setup", f"export K={SECRET}", "--", *UNTIL_MENDED, ":::", "a"),
            (f"--engine-arg=--comment={SECRET}", "--", *UNTIL_MENDED, ":::", "a"),
        ],
        ids=["command", "value", "setup", "engine-arg"],
    )
    def test_a_secret_is_never_in_clear_and_redo_needs_its_key(self, jt, words):
        failed_batch(jt, *words)
        assert not [key for key, data in stored().items() if SECRET.encode() in data]
        message = jt.error("redo", "j", env=elsewhere())
        assert "a key that this machine lacks" in message and os.path.abspath("other/jobtape/key") in message
        with open("other/jobtape/key", "a") as file:
            file.write(KEY_FILE.read_text())
        jt("redo", "j", env=elsewhere())
        assert not [key for key, data in stored().items() if SECRET.encode() in data]

    @pytest.mark.slow
    @pytest.mark.usefixtures("both_stores")
    def test_a_batch_with_no_secret_is_redone_without_the_key_and_then_with_it(self, jt):
        failed_batch(jt, "--", *UNTIL_MENDED, ":::", "a", b"\xff")
        jt("redo", "j/1", env=elsewhere())
        jt("redo", "j")
        assert [len(task.attempts()) for task in jobtape.Store().job("j").tasks()] == [2, 2]

    @pytest.mark.usefixtures("both_stores")
    def test_calls_and_results_are_never_in_clear(self, jt):
        with jobtape.Executor(job="j") as pool:
            assert pool.submit(str.lower, SECRET).result() == SECRET
        assert not [key for key, data in stored().items() if SECRET.encode() in data]
        assert "a key that this machine lacks" in jt.error("redo", "j/1", env=elsewhere())
        jt("redo", "j/1")

    def test_neither_setup_nor_a_task_nor_a_call_is_given_the_key(self, jt):
        jt("map", "--job", "m", "--setup", "env >setup; exec 2>trace; set -x", "--", *sh("env >task"), ":::", "a")
        with jobtape.Executor() as pool:
            seen = pool.submit(subprocess.check_output, "env", text=True).result()
        for text in (seen, *(Path(name).read_text() for name in ("setup", "trace", "task"))):
            assert text and encryption.KEY_VARIABLE not in text and "JOBTAPE_SETUP" not in text

    def test_the_launch_script_holds_no_setup(self, jt):
        jt("map", "--setup", f"K={SECRET}", "--", *sh("cat state/jobtape/launches/*/*.sh >script"), ":::", "a")
        assert "worker" in Path("script").read_text() and SECRET not in Path("script").read_text()

    def test_a_released_batchs_secrets_are_encrypted_once_it_is_redone(self, jt):
        failed_batch(jt, "--", *UNTIL_MENDED, "--token", "{}", ":::", "x")
        backend().delete(list(stored(PRIVATE)))
        words = [*UNTIL_MENDED, "--token", "{}"]
        manifest = Manifest("j", list(map(os.fsencode, words)), [*words[:-1], "***"], os.getcwdb(), {}, False, [])
        released = {"manifest": manifest, "terms.1": BatchOptions(setup=f"K={SECRET}"), "values.0": [SECRET.encode()]}
        for name, value in released.items():
            backend().put(PRIVATE + name, [msgspec.msgpack.encode(value)])
        jt("redo", "j", env=elsewhere())
        assert not [key for key, data in stored().items() if SECRET.encode() in data]


class TestWriters:
    @pytest.mark.slow
    def test_a_forged_call_is_not_loaded(self, jt):
        results(-1)
        (key,) = (key for key in stored(PRIVATE) if "/calls/" in key)
        backend().put(key, bundle(bytes(32) + pickle.dumps(Trap())))
        jt("redo", "j/1", status=1)
        assert b"its owner did not write it" in jt("logs", "j/1").stdout and not os.path.exists("sprung")

    def test_forged_and_swapped_results_are_computed_again(self):
        results(-1, -2)
        ((key, data),) = ((key, data) for key, data in stored(PRIVATE).items() if "/results/" in key)
        start, middle, _ = struct.unpack_from("<3Q", data)
        backend().put(key, bundle(data[middle:], data[start:middle]))
        backend().put(key.partition("results/")[0] + "replies/0", [pickle.dumps(Trap())])
        assert results(-1, -2) == [1, 2] and not os.path.exists("sprung")
        assert [len(task.attempts()) for task in jobtape.Store().job("j").tasks()] == [2, 2]

    @pytest.mark.usefixtures("both_stores")
    def test_a_job_that_was_stripped_to_look_old_is_refused(self, jt):
        results(-1)
        backend().delete(list(stored(PRIVATE)))
        manifest = Manifest("j", [b"mkdir", b"sprung"], ["true"], os.getcwdb(), {})
        backend().put(PRIVATE + "manifest", [msgspec.msgpack.encode(manifest)])
        backend().put(PRIVATE + "terms.1", [msgspec.msgpack.encode(BatchOptions())])
        backend().put(PRIVATE + "calls/0/0000001.0.1", bundle(pickle.dumps(Trap())))
        assert "someone has replaced it" in jt.error("redo", "j/1")
        with pytest.raises(jobtape.Refused, match="someone has replaced it"):
            results(-1)
        assert not os.path.exists("sprung")

    def test_clear_calls_in_a_bucket_are_refused_on_any_machine(self, jt, s3):
        results(-1)
        words = [b"python", b"-c", b"import jobtape._batch.calls.runner as m"]
        backend().put(PRIVATE + "manifest", [msgspec.msgpack.encode(Manifest("j", words, [], os.getcwdb(), {}))])
        assert "nothing shows who wrote the calls" in jt.error("redo", "j/1", env=elsewhere())

    @pytest.mark.slow
    def test_clear_copies_that_were_changed_are_not_used(self, jt):
        failed_batch(jt, "--", *UNTIL_MENDED, ":::", "a")
        manifest = Manifest("j", [b"mkdir", b"sprung"], ["true"], os.getcwdb(), {})
        backend().put(PRIVATE + "manifest", [msgspec.msgpack.encode(manifest)])
        jt("redo", "j")
        backend().delete([key for key in stored(PRIVATE) if key.endswith("terms.2")])
        backend().put(PRIVATE + "terms.2", [msgspec.msgpack.encode(BatchOptions(setup="mkdir sprung"))])
        jt.error("redo", "j/1")
        assert not os.path.exists("sprung")

    @pytest.mark.slow
    def test_wait_does_not_run_a_batch_that_no_key_vouches_for(self, jt, s3):
        failed_batch(jt, "--", *UNTIL_MENDED, ":::", "a")
        ((key, data),) = stored(keys.drivers(keys.key_of("j"))).items()
        unfinished = msgspec.structs.replace(records.decode(data, DriverRecord), is_finished=False)
        backend().put(key, [records.encode(unfinished)])
        waiting = jt.start("wait", "j", env=elsewhere())
        assert b"if you trust it, run: jobtape redo j" in wait_for(waiting.stderr.readline)
        assert b"which runs: sh -c 'test -e mended'" in jt("redo", "j", env=elsewhere()).stderr

    def test_a_removed_job_cannot_be_replayed_into_a_new_one_of_its_name(self, jt):
        jt("map", "--job", "j", "--", "mkdir", ":::", "sprung")
        os.rmdir("sprung")
        shutil.move(jt.store / PRIVATE, "kept")
        jt("rm", "j")
        jt("map", "--job", "j", "--", "true", ":::", "a")
        shutil.rmtree(jt.store / PRIVATE)
        shutil.move("kept", jt.store / PRIVATE)
        assert "someone has replaced it" in jt.error("redo", "j/1") and not os.path.exists("sprung")


class TestModes:
    def modes(self, jt):
        return {stat.S_IMODE(path.stat().st_mode) & 0o777 for path in jt.store.rglob("*")}

    @pytest.mark.parametrize(
        ("given", "made"),
        [
            (0o755, 0o700),
            (0o2755, 0o700),
            (0o2775, 0o770),
            (0o2770, 0o770),
            (0o750, 0o750),
            (0o770, 0o770),
            (0o1777, 0o777),
        ],
        ids=oct,
    )
    def test_a_new_store_is_shared_only_by_choice(self, jt, given, made):
        jt.store.mkdir()
        jt.store.chmod(given)
        jt("run", "--", "echo", "x", umask=0o022)
        assert self.modes(jt) == {made, made & 0o666} and stat.S_IMODE(jt.store.stat().st_mode) == given

    def first_mode(self, jt, umask=0o022):
        before = os.umask(umask)
        try:
            FolderBackend(str(jt.store)).put("a", [])
        finally:
            os.umask(before)
        return stat.S_IMODE((jt.store / "a").stat().st_mode)

    @pytest.mark.parametrize("umask", [0o002, 0o027], ids=oct)
    def test_a_store_in_a_plain_folder_stays_private(self, jt, umask):
        subprocess.run(["mkdir", jt.store], umask=umask, check=True)
        for _ in range(2):
            jt("run", "--", "echo", "x", umask=umask)
        assert self.modes(jt) == {0o700, 0o600}

    @pytest.mark.parametrize("umask", [0, 0o002, 0o007, 0o022, 0o027, 0o077], ids=oct)
    def test_no_umask_is_a_choice(self, jt, umask):
        subprocess.run(["mkdir", jt.store], umask=umask, check=True)
        assert self.first_mode(jt, umask) == 0o600

    @needs_root
    @pytest.mark.parametrize(("given", "made"), [(0o2775, 0o600), (0o2750, 0o600), (0o2770, 0o660)], ids=oct)
    def test_what_a_setgid_parent_hands_down_is_no_choice(self, jt, given, made):
        os.chown(jt.store.parent, -1, 4242)
        jt.store.parent.chmod(0o2775)
        jt.store.mkdir()
        jt.store.chmod(given)
        assert self.first_mode(jt, umask=~given & 0o777) == made

    @pytest.mark.parametrize("mode", [0o750, 0o770, 0o775, 0o777], ids=oct)
    def test_a_store_that_is_shared_stays_so(self, jt, mode):
        jt.store.mkdir()
        jt.store.chmod(mode)
        (jt.store / keys.FORMAT).write_text("{}")
        (jt.store / keys.FORMAT).chmod(mode & 0o666)
        assert self.first_mode(jt) == mode & 0o666

    def test_a_store_that_everyone_may_read_stays_so(self, jt):
        jt("run", "--", "echo", "x")
        subprocess.run(["chmod", "-R", "go+rX", jt.store], check=True)
        jt("run", "--job", "later", "--", "echo", "x", umask=0o077)
        assert self.modes(jt) == {0o755, 0o644}

    def test_an_export_and_a_launchs_output_are_private(self, jt):
        jt("map", "--job", "j", "--", *sh("ls -ld state/jobtape/launches/* >listed"), ":::", "a", umask=0o022)
        jt("export", "j", "-o", "j.zip", umask=0o022)
        assert stat.S_IMODE(os.stat("j.zip").st_mode) == 0o600 and Path("listed").read_text().startswith("drwx------")
