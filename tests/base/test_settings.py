"""Settings, and the stores and spools that are refused."""

import os
import pwd
import stat

import pytest
from support import needs_root, sh
from tapes import record

import jobtape
from jobtape._base.settings import Limits, Settings


@pytest.fixture
def config(jt):
    path = jt.folder / "config" / "jobtape" / "config.toml"
    path.parent.mkdir(parents=True)
    return path


def snapshot(folder):
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in [folder, *folder.rglob("*")]
    }


def test_a_flag_beats_the_environment_which_beats_the_config_file(jt, config, monkeypatch):
    config.write_text('store = "~/from-config"\n')
    jt("run", "--store", "from-flag", "--", "true")
    jt("run", "--", "true")
    monkeypatch.delenv("JOBTAPE_STORE")
    jt("run", "--", "true")
    config.unlink()
    jt("run", "--", "true")
    for store in ("from-flag", "store", "home/from-config", "data/jobtape"):
        assert len(jobtape.Store(store).jobs()) == 1


def test_every_limit_can_be_set_in_the_config_file_as_windows_saves_it(config):
    config.write_bytes(b'\xef\xbb\xbfkeep = "all"\r\nspool-size = "1 GB"\r\nship_every = 2\r\nsegment_size = 4096\r\n')
    assert Settings().limits() == Limits(4096, None, 1 << 30, 2)


def test_an_object_store_is_shipped_to_less_often():
    assert [Settings(store=store).limits().ship_every_s for store in ("folder", "s3://bucket")] == [5, 15]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('kepp = "1G"', "did you mean 'keep'"),
        ('KEEP = "1G"', "did you mean 'keep'"),
        ("segment_size = 1023", "at least 1"),
        ('keep = "lots"', "keep in"),
        ("keep = ", "line 1"),
        ("ship_every = [3]", "type"),
    ],
)
def test_a_wrong_config_file_names_itself_and_the_fault(jt, config, text, said):
    config.write_text(text + "\n")
    line = jt.error("run", "--", "true")
    assert said in line and str(config) in line


def test_a_user_with_no_home_must_name_a_store(monkeypatch):
    for name in ("HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "JOBTAPE_STORE"):
        monkeypatch.delenv(name)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    for store in (None, "~/store"):
        with pytest.raises(jobtape.InvalidArgument, match="no home folder"):
            Settings(store=store).location()
    assert Settings(store="/store").location().url == "/store"


@pytest.mark.parametrize(("words", "kind"), [("-- cat a", "file"), ("--store a", "file"), ("--spool a", "dir")])
def test_the_shell_completes_paths(jt, words, kind):
    asked = {"COMP_WORDS": f"jobtape run {words}", "COMP_CWORD": str(len(words.split()) + 1)}
    assert jt(env=os.environ | asked | {"_JOBTAPE_COMPLETE": "bash_complete"}).stdout == f"{kind},a\n".encode()


def test_a_wrong_variable_names_itself(jt, monkeypatch):
    monkeypatch.setenv("JOBTAPE_SHIP_EVERY", "4:00")
    assert "JOBTAPE_SHIP_EVERY" in jt.error("run", "--", "true")


def test_a_new_store_is_announced_once_and_is_private_as_is_the_spool(jt):
    listing = sh('echo x; find "$JOBTAPE_SPOOL" -perm /077 >open')
    assert b"created a store" in jt("run", "--", *listing, umask=0).stderr
    assert jt("run", "--", *listing, umask=0).stderr == b""
    assert (jt.folder / "open").read_text() == ""
    assert {path.stat().st_mode & 0o077 for path in [jt.store, *jt.store.rglob("*")]} == {0}


@needs_root
def test_an_existing_folders_group_and_mode_are_inherited(jt):
    jt.store.mkdir()
    os.chown(jt.store, -1, 4242)
    jt.store.chmod(0o770)
    jt("run", "--", "echo", "x", umask=0o077)
    found = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode), path.stat().st_gid) for path in jt.store.rglob("*")}
    assert found == {(True, 0o770, 4242), (False, 0o660, 4242)}


@needs_root
@pytest.mark.parametrize("is_link", [False, True])
def test_a_spool_that_another_user_owns_is_refused_before_the_command_starts(jt, is_link):
    jt.spool.symlink_to(jt.folder) if is_link else jt.spool.mkdir()
    os.lchown(jt.spool, 4242, 4242)
    assert "owned by another user" in jt.error("run", "--", "touch", "ran", status=125)
    assert [path.name for path in jt.folder.iterdir()] == ["spool"]


@pytest.mark.slow
def test_a_store_of_a_newer_format_is_refused_untouched(jt):
    record()
    (jt.store / "jobtape.json").write_text('{"format": 99}')
    before = snapshot(jt.store)
    assert "format 99" in jt.error("run", "--", "touch", "ran", status=125)
    assert "format 99" in jt.error("run", "-d", "--", "touch", "ran", status=125)
    for command in (["ls"], ["logs", "j"], ["rm", "j"], ["gc"], ["mark", "j", "m"], ["wait", "j"]):
        assert "upgrade jobtape" in jt.error(*command)
    for call in (jobtape.Store, lambda: jobtape.run(["touch", "ran"])):
        with pytest.raises(jobtape.Refused):
            call()
    assert snapshot(jt.store) == before and not (jt.folder / "ran").exists() and not list(jt.spool.iterdir())


def test_reading_creates_no_store_and_only_the_default_one_may_be_missing(jt, monkeypatch):
    assert "cannot read the store" in jt.error("ls")
    monkeypatch.delenv("JOBTAPE_STORE")
    assert jt.json("ls") == []
    assert "no such job" in jt.error("logs", "last")
    assert not list(jt.folder.iterdir())
