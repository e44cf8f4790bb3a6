"""Real programs, made to fail, so that the rules are held to what their runtimes print today."""

import subprocess
import sys
from pathlib import Path

import pytest
from support import needs

from jobtape._diagnosis import rules
from jobtape._diagnosis.findings import explain
from jobtape._diagnosis.log_files import attempts_in

RULEBOOK = rules.load_built_in()


def check(script, cause, quoted):
    """Runs it as a batch script, which is what reports a signal."""
    Path("job.sh").write_text(f"ulimit -c 0\n{script}\nexit $?\n")
    with open("job.out", "wb") as log:
        status = subprocess.run(["bash", "job.sh"], stdin=subprocess.DEVNULL, stdout=log, stderr=log).returncode
    for exit_code in (status, None):
        with attempts_in(["job.out"], exit_code) as attempts:
            (finding,) = explain(RULEBOOK, attempts, 1 << 30)
        assert (finding.cause, quoted in finding.evidence[0].text) == (cause, True), Path("job.out").read_text()


def cases(program, template, *rows, marks=()):
    return [pytest.param(template.format(code), *rest, marks=[needs(program), *marks]) for code, *rest in rows]


@pytest.mark.parametrize(
    ("script", "cause", "quoted"),
    [
        *cases(
            "bash",
            "{}",
            ("no-such-tool", "missing-executable", "no-such-tool"),
            ("/no/such/solver", "missing-executable", "/no/such/solver"),
            ("env no-such-tool", "missing-executable", "no-such-tool"),
            ("echo '#!/no/python' > a; chmod +x a; ./a", "missing-executable", "./a"),
            ("printf 'true\\r\\n' > a; bash a", "missing-executable", "true"),
            ("touch a; ./a", "permission-denied", "./a"),
            ("sort < reads.fq", "missing-input", "reads.fq"),
            ("cd /no/such", "missing-input", "/no/such"),
            ("ulimit -f 1; head -c 9999 /dev/zero > a", "disk-full", "File size limit"),
            ("set -u; echo $SAMPLE", "exception", "SAMPLE"),
            ("echo plain | gzip -d", "corrupt-input", "gzip"),
            ("sh -c 'kill -9 $$'", "unknown", "Killed"),
        ),
        *cases("sh", "sh -c '{}'", ("no-such-tool", "missing-executable", "no-such-tool")),
        *cases(
            "bash",
            f"{sys.executable} -S -c '{{}}'",
            ("import no_such_module", "missing-library", "no_such_module"),
            ('import subprocess; subprocess.run("no-such-tool")', "missing-executable", "no-such-tool"),
            ("bytearray(1 << 60)", "out-of-memory", "MemoryError"),
            ('print(1, file=open("/dev/full", "w"), flush=True)', "disk-full", "No space"),
            ("import ctypes; ctypes.string_at(0)", "crash", "Segmentation fault"),
            ('import ctypes; ctypes.CDLL("libnone.so")', "missing-library", "libnone.so"),
            ('raise type("Odd", (Exception,), {})("bad sample")', "exception", "bad sample"),
        ),
        *cases(
            "perl",
            "perl -e '{}'",
            ("use No::Such;", "missing-library", "No/Such.pm"),
            ('open(F, "in.txt") or die "in.txt: $!"', "missing-input", "in.txt"),
            ('die "bad sample"', "exception", "bad sample"),
        ),
        *cases(
            "Rscript",
            "Rscript --default-packages=NULL -e '{}'",
            ("library(nosuch)", "missing-library", "nosuch"),
            ("require(nosuch); nosuch_fit(1)", "missing-library", "nosuch"),
            ('source("helpers.R")', "missing-input", "helpers.R"),
            ('readRDS("fit.rds")', "missing-input", "fit.rds"),
            ('writeLines(rep("aaaa", 1e5), "/dev/full")', "disk-full", "No space"),
            ("numeric(1e15)", "out-of-memory", "cannot allocate"),
            ("stopifnot(1 == 2)", "exception", "is not TRUE"),
            marks=[pytest.mark.slow],
        ),
        *cases(
            "node",
            "node -e '{}'",
            ('require("no-such")', "missing-library", "no-such"),
            ('require("fs").readFileSync("in.txt")', "missing-input", "in.txt"),
            ("null.size", "exception", "TypeError"),
        ),
    ],
)
def test_scripts(script, cause, quoted):
    check(script, cause, quoted)


C = """#include <assert.h>
#include <stdlib.h>
int main(int count, char **words) {
    char *volatile block = malloc(9);
    if (*words[1] == '1') *(volatile int *)0 = 1;
    if (*words[1] == '2') { free(block); free(block); }
    assert(count > 9);
}"""
CPP = """#include <stdexcept>
int main(int, char **words) {
    if (*words[1] == '1') throw std::runtime_error("bad sample");
    return *new char[1UL << 60];
}"""
FORTRAN = """character :: how
integer :: three(3), at = 4
real, allocatable :: cells(:)
call get_command_argument(1, how)
if (how == '1') open(10, file='in.dat', status='old')
if (how == '2') allocate(cells(2_8**55))
three(at) = 1
end"""
RUST = """fn main() {
    match std::env::args().nth(1).unwrap().as_str() {
        "1" => drop(std::fs::read("in.txt").unwrap()),
        "2" => drop(std::hint::black_box(vec![1u8; 1 << 60])),
        _ => panic!("bad sample"),
    }
}"""
JAVA = """class A { public static void main(String[] words) throws Exception {
    if (words[0].equals("1")) System.out.println(new long[1 << 30]);
    if (words[0].equals("2")) new ProcessBuilder("no-such-tool").start();
    try { new java.io.FileReader("in.txt"); } catch (Exception error) { throw new RuntimeException("no", error); }
}}"""
PROGRAMS = {
    "gcc a.c": (C, "./a.out", [("crash", "Segmentation"), ("crash", "double free"), ("exception", "count > 9")]),
    "g++ a.cc": (CPP, "./a.out", [("exception", "bad sample"), ("out-of-memory", "bad_alloc")]),
    "gfortran -fcheck=bounds a.f90": (
        FORTRAN,
        "./a.out",
        [("missing-input", "in.dat"), ("out-of-memory", "allocat"), ("exception", "above upper bound")],
    ),
    "rustc a.rs": (
        RUST,
        "./a",
        [("missing-input", "No such file"), ("out-of-memory", "allocation"), ("exception", "bad sample")],
    ),
    "javac -J-XX:TieredStopAtLevel=1 A.java": (
        JAVA,
        "java -Xmx16m A",
        [("out-of-memory", "heap space"), ("missing-executable", "no-such-tool"), ("missing-input", "in.txt")],
    ),
}
_HOME = Path.home()  # Taken before each test gets its own, since rustup keeps the compiler there.


@pytest.mark.parametrize("build", [pytest.param(build, marks=needs(build.split()[0])) for build in PROGRAMS])
def test_compiled_programs(build):
    source, command, failures = PROGRAMS[build]
    Path(build.split()[-1]).write_text(source)
    subprocess.run(["env", f"HOME={_HOME}", *build.split()], check=True, capture_output=True)
    for number, (cause, quoted) in enumerate(failures, 1):
        check(f"{command} {number}", cause, quoted)
