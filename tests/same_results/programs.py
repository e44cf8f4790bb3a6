"""Small real programs, each with the shell that calls it. None may be able to tell that jobtape is there."""

import shlex
import sys
from typing import NamedTuple

APART = ">../out 2>../err"
TOGETHER = ">../out 2>&1"
PIPED = "2>../err | cat >../out"
PIPED_TOGETHER = "2>&1 | cat >../out"


class Program(NamedTuple):
    """`before` runs in the calling shell, and `redirect` says where that sends the output.

    `traits` name what only some ways of running offer: `input`, a `reader` that sees the output live, a `terminal`,
    the caller's `process` state, such as descriptors and ignored signals.
    """

    command: str
    before: str = ""
    redirect: str = APART
    traits: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()
    files: dict[str, str] = {}  # noqa: RUF012


def bash(script, **rest):
    return Program(shlex.join(["bash", "-c", script]), **rest)


def python(code, **rest):
    return Program(f"{sys.executable} job.py", files={"job.py": code} | rest.pop("files", {}), **rest)


def c(code, **rest):
    head = "".join(f"#include <{name}.h>\n" for name in ("signal", "stdio", "stdlib", "unistd", "sys/wait"))
    return Program("../job", before="gcc -o ../job job.c", files={"job.c": head + code}, needs=("gcc",), **rest)


def r(code, **rest):
    return Program(shlex.join(["Rscript", "-e", code]), needs=("Rscript",), **rest)


# It leaves out jobtape's own variables and PYTHONPATH entry, and what a scheduler sets for any job.
SHOW_ENVIRONMENT = Program(
    shlex.join(
        [
            "perl",
            "-e",
            r"""$ENV{PYTHONPATH} =~ s,^[^:]*/python_path:?,,; delete $ENV{PYTHONPATH} unless $ENV{PYTHONPATH};
            print "$_=$ENV{$_}\n" for grep !/^(JOBTAPE_|_\z|SLURM(?!_ARRAY)|ENVIRONMENT|HOSTNAME|TMPDIR)/,
                sort keys %ENV""",
        ]
    ),
    needs=("perl",),
)

BIG_WRITE_UNDER_SIGNALS = """
import signal
signal.signal(signal.SIGALRM, lambda *_: None)
signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
print("x" * 10_000_000)
signal.setitimer(signal.ITIMER_REAL, 0)
"""
ALTERNATE = "for i in $(seq 200); do echo $i >&$((1 + i % 2)); done"
# The job's shell is gone once `kill -0` fails, and half a second is longer than jobtape waits for its children.
LATER = "while kill -0 $$ 2>/dev/null; do sleep 0.02; done; sleep 0.5"

PROGRAMS = {
    # Bytes
    "text": bash("seq 1000; seq 500 >&2"),
    "nothing": Program("true"),
    "no-last-newline": bash("printf 'a\\r\\nb'; printf '\\033[31mc' >&2"),
    "every-byte": python("import sys; sys.stdout.buffer.write(bytes(range(256)) * 4000)"),
    "gzip": bash("seq 300000 | gzip -cn", redirect=PIPED),
    "bulk-data": bash("seq 4000000", traits=("reader",)),
    "appended": bash("echo new", before="echo old >../out", redirect=">>../out 2>../err", traits=("reader",)),
    "in-order-to-a-file": bash(ALTERNATE, redirect=TOGETHER, traits=("reader",)),
    "in-order-to-a-pipe": bash(ALTERNATE, redirect=PIPED_TOGETHER, traits=("reader",)),
    "a-secret": bash(
        'echo "$A_TOKEN"; echo "$A_TOKEN" >file', before="export A_TOKEN=s3cr3t-v4lue", traits=("reader",)
    ),
    "reopens-stderr": bash("echo one >>/dev/stderr; echo two | tee -a /dev/stderr"),
    # Statuses and signals
    "exit-3": bash("echo failing >&2; exit 3"),
    "exit-125": bash("exit 125"),
    "exit-255": python("raise SystemExit(255)"),
    "traceback": python("print('before'); raise ValueError('bad')"),
    "terminated": bash("echo going; kill -TERM $$"),
    "segfault": c('int main() { fputs("going\\n", stderr); raise(SIGSEGV); }'),
    "traps-a-signal": bash("trap 'echo caught' USR1; kill -USR1 $$; echo after"),
    "stops-and-continues": bash("(sleep 0.2; kill -CONT $$) & kill -STOP $$; wait; echo continued"),
    "sigpipe-in-a-pipeline": bash("yes | head -3; echo ${PIPESTATUS[*]}"),
    "reader-goes-away": Program("yes", redirect="2>../err | head -2 >../out", traits=("reader",)),
    "ignored-signals": Program(  # Signals 32 and 33 are glibc's own, and any posix_spawn leaves them ignored.
        """awk '/^Sig(Ign|Blk)/ { print substr($2, 10) }' /proc/self/status""",
        before="trap '' HUP INT USR1",
        traits=("process",),
    ),
    "waits-for-all-children": c(
        'int main() { if (!fork()) exit(0); int n = 0; while (wait(0) > 0) n++; printf("%d\\n", n); }'
    ),
    # Buffering
    "python-big-write": python(BIG_WRITE_UNDER_SIGNALS),
    "python-big-write-in-a-pipeline": bash(
        f"{sys.executable} job.py | gzip -n | gunzip | wc -c", files={"job.py": BIG_WRITE_UNDER_SIGNALS}
    ),
    "python-in-parallel": bash(
        f"seq 8 | xargs -P8 -n1 {sys.executable} -S job.py | sort",
        files={"job.py": "import sys\nfor n in range(20): print(sys.argv[1], n, 'end')"},
    ),
    "python-to-its-own-file": bash(
        f"{sys.executable} job.py >file", files={"job.py": "import os; print('first'); os.system('echo second')"}
    ),
    "python-sees-the-same-path": python("import sys; print(sys.path, 'sitecustomize' in sys.modules)"),
    "python-has-its-own-sitecustomize": python(
        "import sitecustomize, sys; print(sitecustomize.MINE, sys.path)",
        before="export PYTHONPATH=$PWD/mine PYTHONDONTWRITEBYTECODE=1",
        files={"mine/sitecustomize.py": "MINE = 'mine'"},
    ),
    "python-pool": python(
        "import multiprocessing\nwith multiprocessing.get_context('fork').Pool(2) as p: print(p.map(abs, [-1]))"
    ),
    "c-buffers": c('int main() { printf("buffered\\n"); write(1, "direct\\n", 7); }'),
    "fortran-to-its-own-file": bash(
        "../job >file; cat file",
        before="gfortran -o ../job job.f90",
        files={
            "job.f90": "print '(a)', 'first'\ncall execute_command_line('echo second')\nprint '(a)', 'third'\nend\n"
        },
        needs=("gfortran",),
    ),
    "r-prints": r('print(summary(1:10)); message("note"); write.csv(data.frame(a = 1:3), "table.csv")'),
    "r-fails": r('cat("before\\n"); stop("bad")'),
    # Children
    "late-file": bash(f"seq 9 | tee >({LATER}; gzip -n >z.gz)"),
    "late-output": bash(f"exec > >({LATER}; cat); seq 1000", redirect=PIPED),
    "late-output-on-both": bash(f"({LATER}; {ALTERNATE}) &", redirect=TOGETHER, traits=("reader",)),
    "late-daemon": bash("setsid -f bash -c 'sleep 0.7; echo late >&2; touch done' >/dev/null"),
    "late-after-a-failure": bash(f"({LATER}; echo late; touch done) & exit 4"),
    "late-writer-loses-its-reader": bash(
        f"({LATER}; yes; echo $? >status) &", redirect="2>../err | head -2 >../out", traits=("reader", "same-host")
    ),
    "closes-stdout-early": bash(
        "exec >&-; until [ -e ../seen ]; do sleep 0.02; done; rm ../seen",
        redirect="2>../err | { cat >../out; touch ../seen; }",
        traits=("reader", "process", "sole-writer"),
    ),
    # What it inherits
    "environment": SHOW_ENVIRONMENT,
    "odd-environment": SHOW_ENVIRONMENT._replace(
        before="""greet() { echo "hi $1"; }; export -f greet; export IFS=: OPTIND=7 PS1=x node=n EMPTY= SQUEUE_FORMAT=%i
        export LINES=$'a\\nb' BYTES=$'\\xff'; cd .; through=(env a.b=1 a-b=2 9x=3 'é=4')"""
    ),
    "c-locale": SHOW_ENVIRONMENT._replace(before="unset LANG LC_ALL LC_CTYPE"),
    "own-buffering": SHOW_ENVIRONMENT._replace(before="export PYTHONUNBUFFERED=1 PYTHONPATH=/a::b"),
    "exported-function": bash("greet you", before='greet() { echo "hi $1"; }; export -f greet'),
    "folder-by-a-link": bash("echo $PWD; pwd -P", before="mkdir real; ln -s real link; cd link"),
    "umask": bash("touch file; mkdir folder; umask", before="umask 027"),
    "limits": bash("ulimit -S -cdflnstuvx; ulimit -Hn", before="ulimit -Sn 300 -Sc 0 -Ss 4000"),
    "huge-stack-limit": bash("ulimit -sv", before="ulimit -s 4000000 -v 4000000", traits=("process",)),
    "descriptors": bash("echo to-five >&5; ls /proc/$$/fd; :", before="exec 5>five", traits=("descriptors",)),
    "process-substitution": Program("cat <(echo substituted)", traits=("descriptors",)),
    "closed-stdout": bash("echo lost", redirect=">&- 2>../err", traits=("reader", "process", "sole-writer")),
    "odd-arguments": Program("printf '%s|' '' 'a b' '*' -- -q $'\\xff' $'a\\nb' '$HOME'"),
    "script-without-a-first-line": Program(
        "./plain", before="chmod +x plain", files={"plain": "echo ran"}, traits=("shell",)
    ),
    # Input and terminals
    "input-from-a-file": Program("sort -r", before="seq 100 >in", redirect=f"<in {APART}", traits=("input",)),
    "input-from-a-pipe": Program("wc -l", redirect=f"< <(seq 100000) {APART}", traits=("input", "process")),
    "terminal": bash("[ -t 1 ] && [ -t 2 ] && echo on a terminal; stty size <&1", redirect="", traits=("terminal",)),
    "colours-for-a-terminal": Program("ls --color=auto -d /", redirect="", traits=("terminal",)),
}
