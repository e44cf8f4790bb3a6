"""Writes the script that a launch runs, and reads the status that the script leaves.

The script is a file in the launch folder that only its owner can read, and qsub gets just its name. The file does
three things that Grid Engine would do badly:

- It sets the environment. With -V or -v, any user could read every value in `qstat -j`, and newlines would be lost.
- It keeps exit codes 99 and 100 from Grid Engine, which would run the launch again or hold it in the error state.
- It notes how the launch ended. qacct tells that late and slowly, and on some hosts not at all.
"""

import os
import re
import shlex

from jobtape._base.errors import describe
from jobtape._base.units import SECOND_US
from jobtape._format.launches import COMPLETED, ENDED, EXITED, Report
from jobtape._schedulers import launch_output
from jobtape._schedulers.interface import INDEX_VARIABLE, Rejected, Request
from jobtape._schedulers.sge import is_in_job, short_name
from jobtape._system import host

# Where the launch has a value for one of these, it describes the launch, and so it wins over the caller's.
_OF_THE_LAUNCH = re.compile(
    r"SGE_\w+|JOB_(ID|NAME|SCRIPT)|HOSTNAME|RESTARTED|NSLOTS|NHOSTS|NQUEUES|PE_HOSTFILE|CUDA_VISIBLE_DEVICES|KRB5CCNAME"
)
# Grid Engine sets these too, but outside its jobs they are the caller's own.
_OF_ANY_JOB = re.compile(r"TMPDIR|TMP|QUEUE|PE|REQUEST|REQNAME|ENVIRONMENT|ARC")
_OF_THE_SHELL = ("PWD", "OLDPWD", "OPTIND")

# The signals that warn of a limit reach the whole process group, and must not end the shell that waits.
# The last launch to end deletes the script, so that its secrets go even if the driver has gone first.
_TEMPLATE = """\
trap : USR1 USR2 XCPU TERM
jobtape_began=$(date +%s)
(
{exports}
export {index_variable}=$((SGE_TASK_ID - 1))
exec /bin/sh -c {script}
)
status=$?
echo "$status ${{RESTARTED:-0}} $jobtape_began $(date +%s) $HOSTNAME" >"{name}.$JOB_ID.status.$SGE_TASK_ID"
set -- "{name}.$JOB_ID.status."*
[ $# -lt {size} ] || rm -f {file_name}
case $status in 99 | 100) exit 1 ;; esac
exit $status
"""


def file_name(request_name: str) -> str:
    return f"{request_name}.sh"


def write(request: Request) -> None:
    text = _TEMPLATE.format(
        exports="\n".join(_exports(request)),
        index_variable=INDEX_VARIABLE,
        script=shlex.quote(request.script),
        name=request.name,
        size=request.size,
        file_name=file_name(request.name),
    )
    path = os.path.join(request.folder, file_name(request.name))
    try:
        with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(os.fsencode(text))
    except OSError as error:
        launch_output.delete([path])
        raise Rejected(f"cannot write {path}: {describe(error)}") from None


def parse_status(line: bytes) -> Report | None:
    """Returns the report that a status file stands for, or None if the file is not whole yet."""
    if not (match := re.fullmatch(rb"(\d{1,3}) (\d) (\d{1,12}) (\d{1,12}) ([\w.-]+)\n", line)):
        return None
    status, restarted, start_s, end_s = map(int, match.groups()[:4])
    code, number = launch_output.code_or_signal(status)
    return Report(
        ENDED,
        launch_output.ending_words(code, number),
        short_name(match[5].decode()),
        verdict=EXITED if status else COMPLETED,
        exit_code=code,
        signal=number,
        restarts=min(restarted, 1),
        start_us=start_s * SECOND_US,
        end_us=end_s * SECOND_US,
    )


def _exports(request: Request) -> list[str]:
    """Returns the lines that give a launch the caller's umask and environment.

    `command` keeps a variable that this shell holds read-only, such as bash's UID, from ending the script.
    """
    lines = [] if (umask := host.umask()) is None else [f"umask {umask:03o}"]
    caller_is_in_job = is_in_job(os.environ)
    for name, value in {**os.environ, **request.variables}.items():
        if not (name.isascii() and name.isidentifier()) or name in _OF_THE_SHELL:
            continue
        if caller_is_in_job and (_OF_THE_LAUNCH.fullmatch(name) or _OF_ANY_JOB.fullmatch(name)):
            continue
        unless_set = f'[ "${{{name}+set}}" ] || ' if _OF_THE_LAUNCH.fullmatch(name) else ""
        lines.append(f"{unless_set}command export {name}={shlex.quote(value)} 2>/dev/null")
    return lines
