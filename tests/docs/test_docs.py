"""The docs' examples run, and their links lead somewhere.

A page with examples has a test named after it, `test_PAGE`, which supplies what they name. Any example that the test
does not run itself is run after it, and must succeed. Those that need a cluster or another server fall to
`test_PAGE_with_servers`, which is slow.
"""

import ast
import functools
import importlib.util
import json
import os
import re
import shlex
import subprocess
import tarfile
import tomllib
from pathlib import Path

import cli_reference
import click
import pytest
from origin import Origin
from pages import PAGES, ROOT, Reader, blocks_of, examples_of, prose_of
from stores import set_variables
from support import JOBTAPE, needs, needs_linux, python, sh, wait_for
from webhook import Hook

import jobtape
from jobtape._cli.main import commands

pytest_plugins = ["ray_fixtures"]
slow = pytest.mark.slow

NEEDS_SERVERS = re.compile(r"""--on (slurm|lsf|ray)|on="slurm"|\b(sbatch|srun|bsub|ray job)\b|(slurm|lsf):\d|s3://""")

# What cannot run here is only parsed.
NOT_RUN = {
    "viewer": {"ssh -N": "it needs a second machine"},
    "stores": {"TEST_STORE": "it needs a real cloud"},
    "benchmarks": {"": "they take an hour"},
}


@pytest.fixture
def page(request, jt, monkeypatch):
    """A reader of the test's page. The programs in `bin` come first on PATH."""
    monkeypatch.setenv("PATH", f"{jt.folder}/bin:{os.path.dirname(JOBTAPE)}:{os.environ['PATH']}")
    monkeypatch.setenv("JOBTAPE_SHIP_EVERY", "0.2s")
    extras = "|".join(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"])
    program("bin/pip", rf'echo "$*" | grep -Eqx "install \.(\[(({extras}),?)+\])?"')  # See .ci/check-installs.
    Path("train.py").write_text("print('step 1 loss 0.5')\n")
    test = request.node.originalname
    name = test.removeprefix("test_").removesuffix("_with_servers")
    return Reader(name, [block for block in runnable(name) if owner_of(name, block) == test])


def follows_its_page(test):
    """Runs the examples that the test has left, while its fixtures still stand."""

    @functools.wraps(test)
    def whole(**fixtures):
        test(**fixtures)
        fixtures["page"].run_the_rest()

    return whole


def runnable(name):
    return [block for block in examples_of(name) if not any(part in block.text for part in NOT_RUN.get(name, ()))]


def owner_of(name, block):
    is_quick = f"test_{name}" in globals() and not NEEDS_SERVERS.search(re.sub(" #.*", "", block.text))
    return f"test_{name}" if is_quick else f"test_{name}_with_servers"


def program(path, script):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(f"#!/bin/sh\n{script}\n")
    Path(path).chmod(0o755)


def sweep(jt):
    """The job `sweep`, whose task 7 fails."""
    script = """echo "step 1200"; echo "--rank $0"; [ $0 != 7 ] && exit
        echo "loss is nan"
        printf 'Traceback (most recent call last):\\nOSError: No space left on device\\n' >&2; exit 1"""
    jt("map", "--job", "sweep", "--array", "6-7", "--", *sh(script), "{}", status=1)


def samples(cluster):
    """Reads to align, on a cluster where only n2 lacks samtools. The others wait until it has had its share."""
    Path("data").mkdir()
    for number in range(12):
        Path(f"data/{number}.fq").write_text("ACGT\n")
    program("align.sh", 'echo "aligning $1"; [ $(hostname) != n2 ] || echo >> on-n2; samtools')
    Path("on-n2").touch()
    cluster.install("samtools", "until [ $(wc -l < on-n2) -gt 1 ]; do sleep 0.1; done", ["n1", "n3"])


def submit(page, slurm, script, *options):
    """Runs a batch script to its end. Its id stands for 4711 from then on."""
    script = script if script.startswith("#!") else f"#!/bin/bash\n{script}"
    page.means["4711"] = job = slurm.run("sbatch", "--parsable", *options, input=script).strip()
    wait_for(lambda: not slurm.run("squeue", "-h"), 90)
    return job


# Every page


@pytest.mark.parametrize("name", PAGES)
def test_every_example_has_a_test_and_every_block_parses(name):
    for test in {owner_of(name, block) for block in runnable(name)}:
        assert hasattr(globals().get(test), "__wrapped__"), f"write {test}, with @follows_its_page"
    assert not re.search(r"\n\n {4,}\S", prose_of(name)), "fence this block, and name its language"
    for language, text in blocks_of(name):
        if language == "sh":
            subprocess.run(["bash", "-n"], input=text, text=True, check=True)
            for line in re.findall(
                r"(?<![\w/.-])jobtape ((?:'[^'\n]*'|[^|>&)'\n])+)", re.sub(r"\\\n|(?<!\S)#.*", "", text)
            ):
                command, context, rest = find_command(shlex.split(line))
                command.make_context(context.info_name, rest)
        elif language in ("", "text"):
            assert not re.search(r"(?m)^\W*(jobtape [a-z]|import )", text), "name this example's language"
        elif language not in ("r", "yaml", "groovy"):  # Their pages' tests give these to R, Dagster and bash.
            {"python": ast.parse, "toml": tomllib.loads, "json": json.loads}[language](text)


def find_command(words):
    command, context = commands, click.Context(commands)
    while isinstance(command, click.Group) and words and words[0].isalpha() and words[0].islower():
        command, words = command.get_command(context, words[0]), words[1:]
    return command, context, words


@pytest.mark.parametrize("name", PAGES)
def test_commands_in_the_prose_have_the_flags_that_they_are_given(name):
    names = "|".join(set(commands.list_commands(None)) - {"grep"})  # A bare grep may be GNU's.
    for span in re.findall(r"`([^`]+)`", prose_of(name)):
        if found := re.fullmatch(rf"jobtape (\w.*)|((?:{names}) .*)", span, re.S):
            command, context, words = find_command((found[1] or found[2]).partition(" -- ")[0].split())
            flags = {flag for one in command.get_params(context) for flag in (*one.opts, *one.secondary_opts)}
            assert {word.partition("=")[0] for word in words if re.match("--?[a-zA-Z]", word)} <= flags, span


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_to_files_and_headings(name):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", re.sub(r"`[^`]*`", "", prose_of(name))):
        path, _, anchor = link.partition("#")
        target = PAGES[name].parent / path if path else PAGES[name]
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", prose_of(target.stem.lower()))
            assert anchor in [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings], link


def test_the_readme_lists_every_page():
    assert {f"docs/{path.name}" for path in ROOT.glob("docs/*.md")} <= set(re.findall(r"\((.*?)\)", prose_of("readme")))


def test_guides_open_with_commands_and_end_with_their_limits():
    tables = prose_of("readme").partition("## Docs")[2].partition("### Reference")[0]
    for name in re.findall(r"\(docs/(\w+)\.md\)", tables):
        assert "```" in "".join(PAGES[name].read_text().splitlines()[:12]), name
        assert re.findall(r"(?m)^#+ (.*)", prose_of(name))[-1] == "Limits", name


def test_the_reference_is_what_the_commands_offer():
    assert cli_reference.PAGE.read_text() == cli_reference.page(), "run: python tests/helpers/cli_reference.py"


def test_the_python_page_has_every_public_name():
    assert [
        name for name in jobtape.__all__ if not re.search(rf"`(jobtape\.|with jobtape\.)?{name}\b", prose_of("python"))
    ] == []


# Page by page


@follows_its_page
def test_tutorial(jt, page):
    """The lesson runs from top to bottom, and prints every line that the page says it will."""
    Path(os.environ["HOME"]).mkdir()
    # jobtape is installed already, so the lesson's new environment can stay empty.
    no_venv = 'python3() { [ "$1 $2" = "-m venv" ] && mkdir -p "$3/bin" && touch "$3/bin/activate"; }'
    shown = page.run_in_one_shell(before=no_venv, fails=["1 jobtape map"])

    def lines_of(text):
        return {" ".join(line.split()) for line in re.sub(r"\b[\d.]+s\b", "0s", text).splitlines()}

    promised = "".join(text for language, text in blocks_of("tutorial") if language == "text")
    assert lines_of(promised.replace("laptop", jobtape.run(["true"]).host)) <= lines_of(shown)
    assert "step 3\n" in shown and "/?token=" in shown and not Path("home/jobtape-lesson").exists()


@follows_its_page
def test_tables(jt, page):
    Path("samples.csv").write_text(page.block("Sample ID,bam"))
    program("call.sh", 'echo "$@"')
    assert "./call.sh data/liver.bam liver.vcf\n" in page.run("--dry-run")
    assert jt("logs", "last/lung").stdout == b"data/lung.bam lung.vcf\n"


@slow
@follows_its_page
def test_recording(jt, page):
    program("bin/make", "echo built")
    program("serve", "exec sleep 600")
    program("solver", "[ -t 1 ]")
    program("bin/bwa", "echo @HD")
    assert page.run("jobtape run -d").endswith("step 1 loss 0.5\nserver\n")
    assert jt("logs", "nightly/build").stdout == b"built\n"


@follows_its_page
def test_secrets(jt, page):
    assert f"not-a-real-token-123\n{'*' * 20}\n" in page.run("export HF_TOKEN")


@slow
@follows_its_page
def test_reading(jt, page):
    for number in range(3):
        options = ("--job", "bench", "--task", f"server-{number}", "--ready", "up")
        jt("run", "-d", *options, "--", *sh("echo up; exec sleep 600"))
    sweep(jt)
    jt("wait", "bench", "--ready", "--count", 3)
    assert page.run("mark bench warmup-end").count("] up\n") == 3
    page.run("jobtape wait", fails=["1 jobtape wait sweep"])
    assert "[7] loss is nan" in page.run("logs last -f")
    assert Path("exact-copy").read_text() == "step 1200\n--rank 7\nloss is nan\n"
    assert page.run("jobtape ls").endswith("sweep/7:loss is nan\n")


@slow
@follows_its_page
def test_why(jt, page):
    sweep(jt)
    Path("slurm-4711.out").write_text(
        "slurmstepd: error: *** JOB 4711 ON n2 CANCELLED AT 2026-03-10T09:47:00 DUE TO TIME LIMIT ***\n"
    )
    Path("logs").mkdir()
    Path("logs/a.log").write_text("ERROR: no seats left for cfd\nERROR: telemetry is off\n")
    program("bin/kubectl", "echo 'torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB'")
    (rules := jt.folder / "config/jobtape/rules").mkdir(parents=True)
    (rules / "mine.toml").write_text(page.block("[[rule]]"))
    causes = re.findall(r"(?m)^(?!jobtape)([a-z-]+): ", page.run("why last"))
    assert causes == ["disk-full", "disk-full", "time-limit", "licence", "gpu-out-of-memory"]


@slow
@follows_its_page
def test_usage(jt, page):
    Path("train.py").write_text("import time; time.sleep(0.5)")  # That is long enough to be measured.
    shown = page.run("jobtape usage")
    assert "idle cores: 3 of the 4" in shown and "Next time: --mem " in shown


@slow
@needs_linux
@follows_its_page
def test_hangs(jt, page):
    Path("train.py").write_text("import queue\ndef load_batch():\n    queue.Queue().get()\nload_batch()\n")
    page.means["2m"] = "0.1s"
    assert "> load_batch (" in page.run("jobtape stacks")
    wait_for(lambda: b"hang: python waits in load_batch (train.py:3)" in jt("why", "train").stdout)


@follows_its_page
def test_comparing(jt, page, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    shown = page.run("fit.sh", fails=["1 OMP_NUM_THREADS=64 jobtape run"])
    assert page.block("Compared with") in shown and "> the loss went to 1e30" in shown


@slow
@follows_its_page
def test_batches(jt, page):
    for name in ("align.sh", "fit", "call.sh"):
        program(name, "true")
    program("data/a.fq", "")
    page.run("hg19")
    assert [task["task"] for task in jt.json("ls", "last")][:4] == ["0.1-1", "0.1-2", "0.1-3", "0.01-1"]
    Path("samples.csv").write_text("sample,bam\nS1,one.bam\n")
    page.run("--job calls")


@slow
@follows_its_page
def test_results(jt, page):
    assert re.findall(r"lr=.*", page.run("--pick")) == re.findall(r"lr=.*", page.block("VALUES"))
    assert page.run("import jobtape") == "5 9 0.95\n"


@slow
@follows_its_page
def test_grep(jt, page):
    sweep(jt)
    shown = page.run("jobtape grep")
    assert "sweep/7:loss is nan\nsweep/7\n" in shown and shown.endswith("\n--rank 7\n")


@slow
@needs_linux
@follows_its_page
def test_watching(jt, page):
    page.means["/scratch"] = jt.folder
    program("server", "mkdir -p logs/a; echo served > logs/a/b.log")
    for name in ("a.log", "b.log", "slurm-4711.out", "huge.log"):
        Path(name).write_text(f"in {name}\n")
    # `watch` goes on until it is stopped.
    until_seen = """jobtape() {
        [[ $1 = watch && $2 != --once ]] || { command jobtape "$@"; return; }
        command jobtape "$@" &
        until command jobtape grep "in $(basename "${!#}")" &> /dev/null; do sleep 0.1; done
        kill $!; wait $!
    }"""
    page.run("jobtape watch", before=until_seen)
    assert jt("grep", "-l", "served|^in ").stdout.count(b"\n") == 5


@slow
@follows_its_page
def test_housekeeping(jt, page):
    sweep(jt)
    jobtape.run(["true"], job="old-run", task="7", quiet=True)
    assert "loss is nan" in page.run("jobtape report") and "loss is nan" in Path("sweep.html").read_text()
    assert "loss is nan" in page.run("jobtape export")
    assert "old-run" in page.run("jobtape du")
    page.run("jobtape rm")
    assert jobtape.Store().jobs() == []


@follows_its_page
def test_catchup(jt, page):
    sweep(jt)
    assert page.run("--since 3d").count("disk-full") == 2


@slow
@follows_its_page
def test_notifications_with_servers(jt, page, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    sweep(jt)
    with Hook() as hook:
        page.means["ntfy://my-topic"] = hook.url
        page.run("jobtape doctor")
    assert [title.split()[-1] for title in hook.titles] == ["message", "failed"]


@follows_its_page
def test_settings(jt, page, monkeypatch):
    page.means["/shared/me"] = jt.folder
    (jt.folder / "config/jobtape").mkdir(parents=True)
    (jt.folder / "config/jobtape/config.toml").write_text(page.block("store ="))
    monkeypatch.delenv("JOBTAPE_STORE")
    assert f"created a store at {jt.folder}/jobtape" in jt("run", "--", "true").stderr.decode()


@follows_its_page
def test_stores(jt, page):
    page.means |= {"/lab": jt.folder, "/shared/me": jt.folder, "chgrp lab": f"chgrp {os.getgid()}"}
    page.run("chgrp")
    jt("run", "--store", "tapes", "--", "true")
    assert Path("tapes/jobs").stat().st_mode & 0o7777 == 0o2770


@follows_its_page
def test_python(page):
    program("bin/make", "echo 'no rule' >&2; exit 2")
    assert "no rule\n\nrecorded, and so is" in page.run("import jobtape")


@follows_its_page
def test_viewer(jt, page):
    jt("run", "--", "true")
    assert re.search(r"(?m)^http://127.0.0.1:\d+/\?token=", page.run("jobtape serve"))


@slow
@needs("curl", "openssl")
@follows_its_page
def test_http(jt, page):
    sweep(jt)
    shown = page.run("curl", before="export no_proxy=localhost")
    assert '"job":"sweep"' in shown and '"cause":"disk-full"' in shown
    assert Path("7.log").read_text().endswith("No space left on device\n")


@follows_its_page
def test_readme(jt, page):
    Path("fit.py").write_text("import os, sys\nos.path.exists('tried') or 1 / float(sys.argv[2])\n")
    mend = 'jobtape() { [ $1 != redo ] || touch tried; command jobtape "$@"; }'
    shown = page.run("jobtape run", before=mend, fails=["1 "])
    assert shown.count("step 1 loss 0.5\n") == 2 and "exception: ZeroDivisionError" in shown
    assert [len(task["attempts"]) for task in jt.json("show", "last")["tasks"]] == [1, 1, 2]


# With a cluster, an object store, Dagster or R


@slow
@follows_its_page
def test_readme_with_servers(jt, page, slurm):
    page.means["/shared/me/jobtape"] = jt.store
    samples(slurm)
    Path("slurm-4711.out").write_text("Segmentation fault (core dumped)\n")
    shown = page.run("--on slurm", fails=["1 jobtape map"])
    assert "all on n2" in shown and "crash: " in shown and jt.json("ls")[0]["state"] == "succeeded"


@slow
@follows_its_page
def test_batches_with_servers(jt, page, slurm):
    samples(slurm)
    assert "all on n2" in page.run("jobtape map", fails=["1 jobtape map"])
    assert {task["host"] for task in jt.json("ls", "last")} <= {"n1", "n3"}


@slow
@follows_its_page
def test_allocations_with_servers(jt, page, slurm):
    program("simulate", "true")
    page.run("sbatch")
    wait_for(lambda: not slurm.run("squeue", "-h"), 90)
    assert jt.json("show", "sims")["counts"] == {"succeeded": 60}


@slow
@follows_its_page
def test_clusters_with_servers(jt, page, slurm):
    page.means["/shared/me/jobtape"] = jt.store
    assert "can read and write the store" in page.run("doctor")

    submit(page, slurm, '[ "$SLURM_ARRAY_TASK_ID" != 3 ] || no-such-program', "--array=1-3")
    assert page.run("why slurm:4711").count("missing-executable: ") == 2
    assert "mailed: look at slurm-" in page.run("| mail", before='mail() { echo "mailed: $(cat)"; }')

    samples(slurm)
    jt("map", "--on", "slurm", "--", "./align.sh", ":::", *Path("data").iterdir(), status=1)
    program("job.sbatch", "hostname")
    assert jt("nodes", "--bad").stdout == b"n2\n"
    page.run("--forgive")
    assert jt("nodes", "--bad").stdout == b"\n"


@slow
@follows_its_page
def test_slurm_with_servers(jt, page, slurm):
    program("bin/samtools", 'echo "$1 of $2 on $SLURM_CPUS_PER_TASK CPUs"; [ "$SLURM_ARRAY_TASK_ID" != 2 ] || exit 3')
    Path("align.sbatch").write_text(page.take("env -S") + "echo done\n")
    # A reader sees the id, and waits for the job to start.
    submit_and_wait = 'sbatch() { id=$(command sbatch --parsable "$@"); jobtape wait slurm-$id --timeout 90; }'
    page.means["4711"] = "$id"
    shown = page.run("sbatch align.sbatch", before=submit_and_wait)
    assert "aligning liver.bam\nindex of liver.bam on 2 CPUs\ndone\n" in shown
    assert [task["task"] for task in jt.json("ls", "last")] == ["align.sbatch"]

    job = submit(page, slurm, Path("align.sbatch").read_text(), "--array=1-2", "/dev/stdin", "a b.bam")
    assert {task["task"]: task["state"] for task in jt.json("ls", f"slurm-{job}")} == {
        "stdin.a1": "succeeded",
        "stdin.a2": "failed",
    }
    assert "ExitCode=3:0" in slurm.run("scontrol", "show", "job", f"{job}_2")
    assert Path(f"slurm-{job}_1.out").read_text() == "aligning a b.bam\nindex of a b.bam on 2 CPUs\ndone\n"

    program("sweep.sbatch", 'exec jobtape run -- test -e mended -o "$SLURM_ARRAY_TASK_ID" = 1')
    submit(page, slurm, "", "--array=1-2", "sweep.sbatch")
    Path("mended").touch()
    assert "--array=2 sweep.sbatch" in page.run("redo 4711")

    program("bin/apptainer", 'shift 2; exec "$@"')
    program("bin/torchrun", 'until [ "$1" = --no-python ]; do shift; done; shift; RANK=$SLURM_PROCID exec "$@"')
    for part, nodes in {"torchrun": 2, "apptainer": 1, "#SBATCH": 3}.items():
        job = submit(page, slurm, page.take(part), f"--nodes={nodes}")
        assert [task["state"] for task in jt.json("ls", f"slurm-{job}")] == ["succeeded"] * nodes
    assert jt("logs", f"slurm-{job}").stdout.count(b"] step 1 loss 0.5\n") == 3


@slow
@follows_its_page
def test_arrays_with_servers(jt, page, slurm):
    program("sweep.sbatch", '[ "$SLURM_ARRAY_TASK_ID" != 13 ] || [ -e tried ] || ! touch tried')
    # A reader sees the id, and waits for the job to end.
    submit_and_wait = 'sbatch() { id=$(command sbatch --parsable "$@"); while [ "$(squeue -h)" ]; do sleep 0.2; done; }'
    page.means |= {"4711": "${id}", "1-100": "12-13"}
    jt("run", "--", "true")
    assert "--array=13 sweep.sbatch liver" in page.run("--dry-run", before=submit_and_wait)
    page.means["4711"] = jt.json("ls")[0]["job"]


@slow
@follows_its_page
def test_lsf_with_servers(jt, page, lsf):
    Path("examples").symlink_to(ROOT / "examples")
    # A reader sees the id, and waits for the job to end.
    submit_and_wait = """bsub() {
        id=$(command bsub "$@" | grep -o '[0-9]*' | head -1)
        while bjobs -a $id | grep -Eq 'PEND|RUN'; do sleep 0.2; done
    }"""
    page.means |= {"lsf:88": "lsf:$id", "lsf-88": "lsf-$id"}
    assert page.run("why lsf:88", before=submit_and_wait).endswith("\n2-3\n")
    page.means["redo 88"] = f"redo {jt.json('ls')[0]['job']}"
    Path("array.bsub").symlink_to("examples/lsf/array.bsub")
    assert "-J 'samples[2-3]'" in page.run("redo 88", fails=["1 jobtape redo"])


@slow
@follows_its_page
def test_sge_with_servers(jt, page, sge):
    program("align", 'echo "aligning $1"; case $1 in sample[23].fastq) [ -e mended ];; esac')
    page.means |= {"/shared/me/jobtape": jt.store, "/shared/me/bin": os.path.dirname(JOBTAPE)}
    isolation = "#$ -v HOME,XDG_CONFIG_HOME,JOBTAPE_SPOOL,TEST_OWNER\n"
    Path("align.sh").write_text(isolation + page.take("#$ -S"))
    # A reader sees the id, and waits for the job to end.
    submit_and_wait = """qsub() {
        id=$(command qsub -terse "$@" | cut -d . -f 1)
        while [ "$(qstat)" ]; do sleep 0.2; done
    }"""
    page.means |= {"sge:88": "sge:$id", "sge-88": "sge-$id"}
    shown = page.run("why sge:88", before=submit_and_wait)
    assert shown.startswith("aligning sample3.fastq\n") and shown.endswith("\n2-3\n")
    page.means["redo 88"] = f"redo {jt.json('ls')[0]['job']}"
    Path("mended").touch()
    assert "-t 2-3 align.sh" in page.run("redo 88")
    Path("a.fastq").touch()
    page.means["--mem 8G"] = "--mem 100M"


@slow
@follows_its_page
def test_executor_with_servers(jt, page, slurm):
    page.means['"8G"'] = '"500M"'  # The nodes are small.
    before = "import jobtape\nsamples = range(8)\ndef fit(sample): print('fitting', sample)"
    page.run("retries=1", before)
    assert "fitting 6" in page.run("jobtape ls")
    page.run("resume=True", before)
    assert {len(task["attempts"]) for task in jt.json("show", "fit")["tasks"]} == {1}
    crash = "import jobtape, os\nfuture = jobtape.Executor().submit(os.abort)"
    assert page.run("TaskFailed", crash).startswith("crash ")


@slow
@pytest.mark.skipif(not all(map(importlib.util.find_spec, ("snakemake", "submitit"))), reason="needs both managers")
@follows_its_page
def test_workflows_with_servers(jt, page, slurm):
    program("bin/snakemake", f'exec {shlex.join(python("import snakemake.cli as cli; cli.main()"))} "$@"')
    Path("Snakefile").write_text("""
rule all:
    input: "S1.bam"
rule align:
    output: "{sample}.bam"
    log: "{sample}.log"
    threads: 2
    resources: mem_mb=lambda wildcards, attempt: 400 + attempt, runtime=5, slurm_extra="'--comment=mine --nice=0'"
    shell: "exec &> {log}; scontrol show job $SLURM_JOB_ID; [ $SLURM_MEM_PER_NODE = 402 ] || samtoolz; touch {output}"
""")
    page.means["--jobs 50"] = "--jobs 50 --retries 1"
    shown = page.run("--executor jobtape")
    assert "missing-executable: command not found: samtoolz. More: jobtape why rnaseq/align.S1" in shown
    assert all(asked in shown for asked in ("CPUs/Task=2", "MinMemoryNode=402M", "Comment=mine"))
    job = jt.json("show", "rnaseq")
    first, second = next(task["attempts"] for task in job["tasks"] if task["task"] == "align.S1")
    assert (job["state"], first["state"], second["state"]) == ("succeeded", "failed", "succeeded")
    assert first["host"] != second["host"] and Path("S1.bam").exists()
    assert "missing-executable (recovered)" in page.run("jobtape why .")

    assert "[1024, 9]" in page.run("submitit.AutoExecutor")
    wait_for(lambda: not slurm.run("squeue", "-h"))
    job = jt.json("show", "last")
    assert job["job"].startswith("slurm-") and [task["state"] for task in job["tasks"]] == ["succeeded"] * 2


def test_the_nextflow_recipe_records_what_a_wrapper_launches(jt):
    """The wrapper is cut down to the parts that the recipe relies on."""
    (recipe,) = (text.split('"""')[1] for language, text in blocks_of("workflows") if language == "groovy")
    recipe = re.sub(r"\$\{task.*\}", "ALIGN (S1)", recipe.replace("${workflow.runName}", "run")).replace("\\$", "$")
    Path(".command.run").write_text(f"""set -eu
nxf_launch() {{ bash -c 'pwd; exit 3'; }}
nxf_main() {{
{recipe}
mkdir scratch; cd scratch; nxf_launch
}}
${{1:-nxf_main}}
""")
    path = f"{os.path.dirname(JOBTAPE)}:{os.environ['PATH']}"
    ran = subprocess.run(["bash", ".command.run"], capture_output=True, env=os.environ | {"PATH": path})
    assert (ran.returncode, ran.stdout) == (3, f"{jt.folder}/scratch\n".encode())
    assert jt("logs", "run/ALIGN (S1)").stdout == ran.stdout


@slow
@follows_its_page
def test_inputs_with_servers(jt, page, server, metadata, slurm, monkeypatch):
    import obstore.store

    samples(slurm)
    program("bin/align", 'cat "$@"')
    for name in ("hg38.fa", "genome.fa", "index"):
        Path(name).write_text(f"in {name}\n")
    with tarfile.open("both.tar.gz", "w:gz") as archive:
        archive.add("genome.fa")
        archive.add("index")
    set_variables(monkeypatch, **server.environment())
    bucket = server.make_bucket()
    for name in ("db.tar.gz", "ref.tar.gz"):
        obstore.store.from_url(bucket, client_options={"allow_http": True}).put(name, Path("both.tar.gz"))
    with Origin() as origin:
        origin.add("hg38.fa", b"in hg38.fa\n")
        page.means |= {"https://example.org": origin.url, "s3://bucket": bucket, "/nfs": jt.folder}
        assert "in hg38.fa\nin index\n" in page.run("jobtape run")
    assert page.run("jobtape.stage", "def align(path): print(path.read_text())") == "in genome.fa\n\n"
    assert "db.tar.gz" in page.run("cache ls") and jt.json("cache", "ls") == []


@slow
@pytest.mark.timeout(240)
@follows_its_page
def test_ray_with_servers(jt, page, ray, monkeypatch):
    monkeypatch.setenv("RAY_API_SERVER_ADDRESS", ray.dashboard)
    page.means |= {"/shared/me/jobtape": jt.store, "--gpus 1": "--cpus 1"}  # The nodes have no GPU.
    Path("data").mkdir()
    Path("data/a.fq").touch()
    program("align.sh", 'echo "aligning $1"')
    page.run("ray job submit")
    assert jt("logs", "ray-train-7").stdout == b"step 1 loss 0.5\n"
    assert page.run("--on ray").endswith("step 1 loss 0.5\n")


@slow
@follows_its_page
def test_http_with_servers(jt, page, ray, monkeypatch):
    """Of the cluster it needs only the network, which keeps Ray's client on loopback."""
    monkeypatch.setenv("JOBTAPE_TOKEN", "token")
    Path(os.environ["HOME"]).mkdir()
    sweep(jt)
    assert "[7] loss is nan" in page.run("ray job logs", before="serve")


@slow
@pytest.mark.skipif(not importlib.util.find_spec("dagster"), reason="needs Dagster")
@follows_its_page
def test_dagster_with_servers(jt, page, s3, monkeypatch):
    page.means["s3://bucket/logs"] = os.environ["JOBTAPE_STORE"]
    Path("dagster.yaml").write_text(page.block("compute_logs:") + "telemetry: {enabled: false}\n")
    pipeline = """if True:
        from dagster import DagsterInstance, job, op
        @op
        def load(): print("no timeout")
        @job
        def etl(): load()
        etl.execute_in_process(instance=DagsterInstance.get())
    """
    subprocess.run(python(pipeline), check=True, env=os.environ | {"DAGSTER_HOME": str(jt.folder), "JOBTAPE_STORE": ""})
    page.means["RUN_ID"] = jt.json("ls")[0]["job"]
    assert page.run("jobtape ls").count("no timeout\n") == 2


@slow
@needs("Rscript")
@pytest.mark.timeout(240)
@follows_its_page
def test_biocparallel_with_servers(jt, page, slurm, monkeypatch):
    if subprocess.call(["Rscript", "-e", 'find.package(c("BiocParallel", "batchtools"))']):
        pytest.skip("needs BiocParallel and batchtools")
    monkeypatch.setenv("USER", "root")
    Path("batchtools.conf.R").write_text("sleep = 0.5\n")
    program("bin/module", "true")
    page.run("jobtape template")
    assert "2.44949" in page.run("bplapply(1:6")
    assert jt.json("ls")[0]["counts"] == {"succeeded": 4}
    shown = page.run("BPREDO")
    assert "non-numeric argument" in shown and "[1] 1 2 3" in shown
    assert [job["counts"] for job in jt.json("ls")[:2]] == [{"succeeded": 2}, {"succeeded": 3, "failed": 1}]
