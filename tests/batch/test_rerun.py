"""A `map` that is run again under its job's name."""

import itertools
import os
import shlex
import shutil
import signal
from pathlib import Path

import pytest
from msgspec.structs import replace
from stores import kill_all
from support import sh, wait_for

from jobtape._base.errors import Refused
from jobtape._base.settings import Settings
from jobtape._batch.commands import values
from jobtape._batch.commands.values import Values
from jobtape._batch.driver.creation import create, make_manifest, plan_again, run_again
from jobtape._batch.private.manifest import BatchOptions
from jobtape._batch.replanning import Request
from jobtape._format import keys, ranges
from jobtape._format.batches import LaunchEnd, Submission
from jobtape._format.launches import COMPLETED, ENDED, Report, Resources
from jobtape._format.records import Outcome, PlaceInBatch
from jobtape._jobs import catalog, removal
from jobtape._jobs.export import export
from jobtape._jobs.refs import Selection, parse_ref
from jobtape._jobs.summaries import task_rows
from jobtape._store.backends.folder import FolderBackend
from jobtape._store.packing import Packer, make_short_tape

KEY = keys.key_of("j")
SECRET = "opensesame123"


@pytest.fixture(autouse=True)
def no_syncing(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)


def opened(store=None):
    return catalog.Catalog(Settings(store=store).location())


def request(rows, command="go {}", name=None, columns=(), setup=None, **options):
    """Each word of `rows` is a task's values, with commas between."""
    manifest = make_manifest("j", command.split(), options, False, list(columns))
    manifest = replace(manifest, has_escapes=bool(columns))
    found = Values([row.split(",") for row in rows.split()], list(columns))
    found = found._replace(names=values.task_names(found, name and manifest.template(name)))
    return Request(manifest, BatchOptions(setup=setup), found, name)


def pretend(asked, fails=()):
    """Stores a request as `map` does, and makes up an attempt for each task that is due. Returns their commands."""
    if plan_again(opened(), asked):
        driver = run_again(opened(), asked, lambda _: None)
    else:
        driver = create(opened(), "map", asked.manifest, asked.options, asked.values, lambda _: None)
    driver.look()
    due, schedule = sorted(itertools.chain(*driver.task_states.due().values())), driver.schedule
    number, shares = max(schedule.submissions, default=0) + 1, [ranges.gather(due)]
    submission = Submission(number, schedule.last_round, "local", "", "", "/", 0, shares, 1, 1, Resources(), "7")
    starts = [driver.start_records.of(PlaceInBatch(task, number, 0, 0), "n1", driver.batch.time_us) for task in due]
    outcomes = [Outcome("failed", 1, 1) if one.task in fails else Outcome("succeeded", 1, 0) for one in starts]
    tapes = [make_short_tape(*one, {}, masker=None) for one in zip(starts, outcomes, strict=True)]
    Packer(driver.ledger.backend, KEY).add(tapes, is_last=True)
    driver._launcher.record([submission, LaunchEnd((number, 0), 0, Report(ENDED, verdict=COMPLETED))])
    driver.lease.leave(is_finished=True)
    return {start.task: " ".join(start.command) for start in starts}


def states(store=None):
    return {row.name: row.state for row in task_rows(opened(store).skimmed_job(KEY))}


def counts(asked):
    plan = plan_again(opened(), asked)
    return len(plan.new), len(plan.changed), len(plan.unsuccessful), plan.dropped


def stored(jt):
    return {path: path.read_bytes() for path in jt.store.rglob("*") if path.is_file()}


class TestWhatRuns:
    def test_tasks_are_known_by_their_values_and_keep_their_numbers(self):
        pretend(request("a b a c", "go {} {#}"), fails=["2"])
        assert pretend(request("d c a a b a", "go {} {#}")) == {"2": "go b 2", "5": "go d 5", "6": "go a 6"}
        assert counts(request("a a b c d", "go {} {#}")) == (0, 0, 0, 1)

    def test_a_named_task_changes_only_if_its_command_does(self):
        table = {"name": "{id}", "columns": ["id", "path", "note"]}
        pretend(request("x,a,1 y,b,1 z,c,1", "go {path}", **table))
        assert pretend(request("z,c,2 y,B,1 x,a,1", "go {path}", **table)) == {"y": "go B"}
        assert counts(request("B,y a,x", "go {file}", "{id}", ["file", "id"])) == (0, 0, 0, 1)
        assert counts(request("x,a,1 y,B,1", "go -v {path}", **table)) == (0, 2, 0, 1)

    def test_a_column_that_comes_or_goes_makes_no_new_task(self):
        pretend(request("a,1 b,2", "go {p}", columns=["p", "q"]))
        assert counts(request("x,2,b y,1,a", "go {p}", columns=["r", "q", "p"])) == (0, 0, 0, 0)
        assert counts(request("b a c", "go {p}", columns=["p"])) == (1, 0, 0, 0)

    @pytest.mark.parametrize(
        ("script", "changed"), [("go {p} | wc", 0), ('go {p} "$@"', 1), (". lib {p}", 1), ("go {p} {q}", 1)]
    )
    def test_a_script_is_not_changed_by_cells_that_it_does_not_read(self, script, changed):
        def asked(rows, columns):
            found = request(rows, script, "{id}", columns)
            return found._replace(manifest=replace(found.manifest, is_shell=True))

        pretend(asked("x,a$,1", ["id", "p", "q"]))
        assert counts(asked("new,x,a$,2", ["note", "id", "p", "q"])) == (0, changed, 0, 0)
        assert counts(asked("x,b$,1", ["id", "p", "q"])) == (0, 1, 0, 0)

    def test_the_setup_and_the_folder_are_part_of_a_task(self, monkeypatch):
        pretend(request("a", setup="module load R"))
        assert counts(request("a", setup="module load R")) == (0, 0, 0, 0)
        assert counts(request("a", setup="module load R/4")) == counts(request("a")) == (0, 1, 0, 0)
        monkeypatch.chdir("/")
        assert counts(request("a", setup="module load R")) == (0, 1, 0, 0)

    @pytest.mark.usefixtures("both_stores")
    def test_a_task_that_comes_back_is_compared_with_what_it_last_ran(self):
        pretend(request("a b"))
        pretend(request("a", "other {}"))
        pretend(request("a c", "other {}"))
        assert counts(request("b", "other {}")) == (0, 1, 0, 2)
        assert pretend(request("a b")) == {"1": "go a"} and states() == {"1": "succeeded", "2": "succeeded"}

    def test_a_new_tasks_name_is_no_other_tasks(self):
        pretend(request("2", name="{}"))
        assert pretend(request("2 b")) == {"2.2": "go b"}
        assert pretend(request("c b", name="{}-{#}")) == {"c-3": "go c"}

    def test_parts_of_the_values_are_found_in_each_edition(self, monkeypatch):
        for module in ("replanning", "driver.creation"):
            monkeypatch.setattr(f"jobtape._batch.{module}.ROWS_PER_PART", 2)
        pretend(request("a b c d e"))
        assert pretend(request("f e")) == {"6": "go f"}
        assert pretend(request("g d f a")) == {"7": "go g"} and list(states()) == ["1", "4", "6", "7"]


@pytest.mark.parametrize("fewest", [0, 1000], ids=["counted", "read"])
class TestReaders:
    @pytest.fixture(autouse=True)
    def way(self, monkeypatch, fewest):
        monkeypatch.setattr(catalog, "_FEWEST_TASKS_SKIMMED", fewest)

    def test_a_removed_task_does_not_count_and_can_still_be_read(self, jt):
        pretend(request("a b c"), fails=["2"])
        assert pretend(request("a c")) == {}
        assert opened().skimmed_job(KEY).status[:2] == ("succeeded", {"succeeded": 2}) and list(states()) == ["1", "3"]
        removed = Selection(opened(), parse_ref("j/2")).job
        assert removed.state == "failed" and Selection(opened(), parse_ref(f"@{removed.tapes[0].start.id}")).job.tasks
        export(opened(), opened().job("j"), b"", "j.zip")
        assert states("j.zip") == states() and len(opened("j.zip").job("j").all_tapes) == 3
        removal.remove(opened(), Selection(opened(), parse_ref("j/[1]")).job, is_whole_job=False)
        assert len(opened().job("j").all_tapes) == 2
        removal.remove(opened(), opened().job("j"))
        assert not [path for path in stored(jt) if KEY in str(path.parent)]

    def test_a_kept_task_has_the_new_sheets_cells_and_an_outdated_attempt_its_own(self):
        pretend(request("x,a,ctl y,b,ctl", "go {p}", "{id}", ["id", "p", "group"]))
        again = request("x,a,case,3 y,B,case,4", "go {p}", "{id}", ["id", "p", "group", "age"])
        run_again(opened(), again, lambda _: None).leave()
        cells = [",".join(row.values.values()) for row in task_rows(opened().skimmed_job(KEY))]
        assert cells == ["x,a,case,3", "y,b,ctl"]

    def test_a_success_under_an_older_command_is_never_the_tasks_state(self):
        pretend(request("a"))
        run_again(opened(), request("a", "other {}"), lambda _: None).leave()
        export(opened(), opened().job("j"), b"", "j.zip")
        assert (states(), states("j.zip")) == ({"1": "pending"}, {"1": "lost"})
        pretend(request("a", "other {}"), fails=["1"])
        removal.remove(opened(), Selection(opened(), parse_ref("j/1@2")).job, is_whole_job=False)
        assert states() == {"1": "lost"} and counts(request("a", "other {}")) == (0, 0, 1, 0)


def is_killed_at(step, act):
    """Acts in a child that dies before its `step`th change to the store."""
    if (pid := os.fork()) == 0:
        steps = itertools.count()

        def dying(method):
            return lambda *arguments: os._exit(9) if next(steps) == step else method(*arguments)

        try:
            for name in ("put", "create", "delete"):
                setattr(FolderBackend, name, dying(getattr(FolderBackend, name)))
            act()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status in (0, 9)
    return bool(status)


def test_a_kill_at_any_step_leaves_the_old_job_or_the_new(jt):
    table = {"command": "go {path}", "name": "{id}", "columns": ["id", "path"]}
    old, new = request("x,a y,b z,c", **table), request("w,d y,B x,a", **table)
    pretend(request("x,0 y,b z,c", **table))
    pretend(old)
    shutil.copytree(jt.store, "before")
    seen = set()
    for step in itertools.count():
        shutil.rmtree(jt.store)
        shutil.copytree("before", jt.store)
        if not is_killed_at(step, lambda: run_again(opened(), new, lambda _: None)):
            break
        seen.add(is_old := "z" in states())
        if is_old:
            assert states() == dict.fromkeys("xyz", "succeeded") and counts(old) == (0, 0, 0, 0)
        else:
            assert states() == {"x": "succeeded", "y": "pending", "w": "pending"} and counts(new) == (0, 0, 2, 0)
        assert pretend(request("y,B v,e x,a", **table)) == {"y": "go B", "v": "go e"}
    assert seen == {True, False}


def test_secrets_stay_hidden_and_old_editions_go(jt):
    pretend(request(f"{SECRET} {SECRET}2", "go --token {}"))
    assert list(pretend(request(f"{SECRET}3 {SECRET}", "go --token {}"))) == ["3"]
    for _ in range(3):
        pretend(request("a"))  # The removed tasks' values are no secret to this command.
    assert not [path for path, data in stored(jt).items() if SECRET.encode() in data]
    assert sorted(keys.edition_in(str(path)) for path in stored(jt) if path.parent.name == "roster") == [1, 2, 4, 5]


def test_another_machine_takes_up_the_newest_edition_and_the_first_does_not_run_an_older(jt, monkeypatch):
    pretend(request("a b"))
    pretend(request("a", "other {}"))
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("XDG_CONFIG_HOME", os.path.abspath("other"))
        before = stored(jt)
        assert counts(request("a b")) == (0, 1, 0, 0) and stored(jt) == before
        assert pretend(request("a b")) == {"1": "go a"}
    with pytest.raises(Refused, match="ran its `map` again there"):
        counts(request("a b"))


class TestForReal:
    @pytest.mark.slow
    def test_a_sheet_grows_and_a_corrected_path_reaches_redo(self, jt):
        def run(sheet, *more, status=0):
            Path("t.csv").write_text(f"id,path\n{sheet}")
            command = sh("echo {id} >> ran; cat {path}")
            return jt("map", "--job", "j", "--table", "t.csv", "--name", "{id}", *more, "--", *command, status=status)

        Path("a").touch()
        run("x,a\ny,typo\nz,none\n", status=1)
        said, before = b"j: 1 new, 1 changed, 0 not yet successful; 1 already succeeded, 1 removed", stored(jt)
        result = run("w,a\ny,b\nx,a\n", "--dry-run")
        assert result.stdout == b"sh -c 'echo w >> ran; cat a'\nsh -c 'echo y >> ran; cat b'\n"
        assert said in result.stderr and stored(jt) == before
        result = run("w,a\ny,b\nx,a\n", status=1)
        assert all(
            one in result.stderr for one in (said, b"contents of other files", b"3 tasks: 2 succeeded, 1 failed")
        )
        Path("b").touch()
        jt("redo", "j")
        assert "".join(sorted(Path("ran").read_text().split())) == "wxyyyz"
        assert states() == dict.fromkeys("xyw", "succeeded") and "left out" in jt.error("redo", "j/z")

    @pytest.mark.slow
    def test_staged_inputs_are_compared(self, jt):
        def run():
            return jt("map", "--job", "j", "--input", "in={}", "--", *sh("cat {in} >> ran"), ":::", *"abc").stderr

        for name in "abc":
            Path(name).write_text(name)
        run()
        Path("b").write_text("B")
        os.chmod("a", 0o600)
        os.remove("c")
        said = run()
        assert b"0 new, 1 changed" in said and b"the staged inputs of 1 task" in said
        assert sorted(Path("ran").read_text()) == sorted("abcB")

    @pytest.mark.slow
    def test_a_job_is_refused_while_it_runs_with_or_without_its_driver(self, jt):
        line = ["map", "--job", "j", "--", *sh("touch up; until [ -e go ]; do sleep 0.02; done"), ":::", "a"]
        driver = jt.start(*line)
        wait_for(lambda: os.path.exists("up") and states() == {"1": "running"})
        assert "still running" in jt.error(*line)
        driver.send_signal(signal.SIGKILL)
        driver.wait()
        assert "still running" in jt.error(*line) and "still running" in jt.error("map", "--dry-run", *line[1:])
        kill_all(jt.processes())
        Path("go").touch()
        assert b"1 not yet successful" in jt(*line).stderr
        jt("run", "--job", "k", "--", "true")
        assert "`map` did not make it" in jt.error("map", "--job", "k", "--", "true", ":::", "a")


@pytest.mark.slow
def test_redo_refuses_a_changed_table_and_prints_a_map_that_works(jt):
    Path("s.csv").write_text("sample,bam\na,s.csv\nb,t.csv\n")
    options = "--table", "s.csv", "--name", "{sample}", "--setup", "true tell-nobody", "-j", "2"
    jt("map", "--job", "j", *options, "--", "wc", "-c", "{bam}", status=1)
    before = stored(jt)
    assert not any(b"tell-nobody" in data for data in before.values())
    assert jt("redo", "j", "--dry-run").stdout == b"wc -c t.csv  # j/b\n"
    assert jt("redo", "j/a", "--dry-run").stdout == b"wc -c s.csv  # j/a\n"
    Path("s.csv").write_text("sample,bam\na,s.csv\nb,s.csv\n")
    refusal = jt.error("redo", "j")
    assert "s.csv has changed" in refusal and stored(jt) == before
    again = jt(*shlex.split(refusal.partition("again: jobtape ")[2])).stderr
    assert b"0 new, 1 changed, 0 not yet successful; 1 already succeeded" in again
    assert b"every task of j has succeeded" in jt("redo", "j").stderr


def test_redo_shows_no_secret_and_goes_on_if_the_list_is_gone(jt):
    Path("list").write_text("a\n")
    options = "--each-line", "list", "--setup", f"export API_TOKEN={SECRET}1"
    jt("map", "--job", "j", *options, "--", "false", "--token", SECRET, status=1)
    Path("list").write_text("a\nb\n")
    refusal = jt.error("redo", "j/1", cwd="/")
    assert f"masked put back: cd {Path.cwd()} && jobtape map --job j" in refusal and SECRET not in refusal
    Path("list").unlink()
    result = jt("redo", "j", "--dry-run")
    assert b"cannot be found here" in result.stderr and b"1 task would run again" in result.stderr
    assert result.stdout.startswith(b"false --token") and SECRET.encode() not in result.stdout
