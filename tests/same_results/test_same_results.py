"""Each program leaves the same files, output and exit status under each way of running it as it does bare."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from programs import PROGRAMS
from support import JOBTAPE, wait_for

import jobtape


class Way(NamedTuple):
    """`wrapped` and `bare` come before the command. A way that lacks a `reader` has its output read from the tape."""

    wrapped: str
    offers: str
    bare: str = ""
    is_slow: bool = True


def from_python(statement):
    code = f"import jobtape, os, subprocess, sys; command = sys.argv[1:]\n{statement}\n"
    return shlex.join([sys.executable, "-c", code + "os._exit(128 - status if status < 0 else status)"])


BY_PYTHON = from_python("status = subprocess.call(command)")
FROM_TAPE = "status = -tape.signal if tape.signal else tape.exit_code"
WAYS = {
    "run": Way(
        f"{JOBTAPE} run --job j --",
        "reader input terminal process descriptors same-host sole-writer shell",
        is_slow=False,
    ),
    "map": Way(f"{JOBTAPE} map --job j -- {{}}", "descriptors shell", is_slow=False),
    "run-on-local": Way(f"{JOBTAPE} run --job j --on local --", "reader input terminal descriptors same-host shell"),
    "python-run": Way(
        from_python(f"tape = jobtape.run(command, job='j'); {FROM_TAPE}"), "reader input terminal same-host", BY_PYTHON
    ),
    "python-run-on-local": Way(
        from_python(f"tape = jobtape.run(command, job='j', on='local'); {FROM_TAPE}"),
        "reader input same-host",
        BY_PYTHON,
    ),
    "capture": Way(
        from_python("with jobtape.capture(job='j'): status = subprocess.call(command)"),
        "reader input terminal same-host",
        BY_PYTHON,
    ),
    "executor": Way(
        from_python("with jobtape.Executor(job='j') as pool: status = pool.submit(subprocess.call, command).result()"),
        "",
        BY_PYTHON,
    ),
    "map-on-slurm": Way(f"{JOBTAPE} map --job j --on slurm -- {{}}", "shell"),
    "run-on-slurm": Way(f"{JOBTAPE} run --job j --on slurm --", "reader input shell"),
}


def cases():
    """Each slow way runs every third program, each way a different third. `EVERY_PAIR=1` has it run them all."""
    for way_number, (way_name, way) in enumerate(WAYS.items()):
        for number, (name, program) in enumerate(PROGRAMS.items(), way_number):
            is_chosen = not way.is_slow or number % 3 == 0 or os.environ.get("EVERY_PAIR")
            if is_chosen and set(program.traits) <= set(way.offers.split()):
                missing = [one for one in program.needs if not shutil.which(one)]
                marks = [pytest.mark.slow] * (way.is_slow or "Rscript" in program.needs)
                marks += [pytest.mark.skip(f"needs {one}") for one in missing]
                yield pytest.param(way_name, program, id=f"{name}-{way_name}", marks=marks)


@pytest.mark.parametrize(("way_name", "program"), list(cases()))
def test_same_results(jt, request, way_name, program):
    way = WAYS[way_name]
    if "slurm" in way_name:
        request.getfixturevalue("slurm")
    jt.store.mkdir(0o700)  # Or the line that tells of a new store would be in stderr.
    (jt.store / "jobtape.json").write_text('{"format": 2}')
    bare = results_of(jt, program, f"{way.bare} {program.command}")
    first, _, rest = program.command.partition(" ")
    is_map = way_name.startswith("map")  # Its one value is the program's name.
    wrapped = results_of(jt, program, f"{way.wrapped} {f'{rest} ::: {first}' if is_map else program.command}")
    tape = jobtape.Store().job("j").tasks()[0].attempts()[-1]
    if "reader" not in way.offers:
        wrapped |= {"out": whole(tape, "stdout"), "err": whole(tape, "stderr")}
    if is_map:
        wrapped["status"] = b"%d\n" % (128 + tape.signal if tape.signal else tape.exit_code)
    if wrapped["status"] != b"0\n":  # jobtape says why a job failed.
        for name in ("out", "err"):
            wrapped[name] = re.sub(rb"(?m)^jobtape: .*\n", b"", wrapped[name])
    assert wrapped == bare
    assert tape.complete and tape.state in ("succeeded", "failed")


def results_of(jt, program, line):
    """Runs it in a fresh folder, and waits for all that it started."""
    root = jt.folder / "case"
    shutil.rmtree(root, ignore_errors=True)
    (root / "work").mkdir(parents=True)
    for name, text in program.files.items():
        (root / "work" / name).parent.mkdir(exist_ok=True)
        (root / "work" / name).write_text(text)
    (root / "out").touch()
    (root / "err").touch()
    redirect = program.redirect.replace("../", f"{root}/")
    Path(root / "call").write_text(
        f'ulimit -Sc 0\n{program.before}\n"${{through[@]}}" {line} {redirect}\necho ${{PIPESTATUS[0]}} >{root}/status\n'
    )
    call, is_on_terminal = ["bash", str(root / "call")], "terminal" in program.traits
    with open(root / "out" if is_on_terminal else os.devnull, "wb") as screen:
        subprocess.run(
            ["script", "-qec", f"stty rows 30 cols 100; {shlex.join(call)}", os.devnull] if is_on_terminal else call,
            cwd=root / "work",
            stdin=subprocess.DEVNULL,
            stdout=screen,
            stderr=subprocess.DEVNULL,
            timeout=90,
        )
    # One scan can miss a process that forks or execs meanwhile, since its environment then reads as empty.
    wait_for(lambda: not any(jt.processes() for _ in range(5)))
    files = {
        str(path.relative_to(root)): (path.stat().st_mode, path.is_file() and path.read_bytes())
        for path in (root / "work").rglob("*")
    }
    return files | {name: (root / name).read_bytes() for name in ("out", "err", "status")}


def whole(tape, stream):
    return b"".join(chunk.data for chunk in tape.follow(stream))
