"""Reads a running job's options from its spool folder. Once the job has ended, Grid Engine no longer has them."""

import os
import re

from jobtape._system import host

_SET_BY_GRID_ENGINE = (
    r"SGE_\w+|JOB_(ID|NAME|SCRIPT)|N(HOSTS|QUEUES|SLOTS)|PE(_HOSTFILE)?|REQ(NAME|UEST)|"
    r"ARC|ENVIRONMENT|HOME|HOSTNAME|LOGNAME|PATH|QUEUE|RESTARTED|SHELL|TERM|TMP|TMPDIR|TZ|USER"
)
_OF_A_WHOLE_SHELL = {"PWD", "SHLVL", "_"}
_MAIL_BITS = {"a": 1 << 18, "b": 1 << 19, "e": 1 << 20, "s": 1 << 22}


def options_in(folder: str) -> list[str] | None:
    """Returns options for qsub, other than resources. A variable is only named, since its value may be a secret."""
    config, environment = (
        dict(re.findall(r"(?m)^(\w+)=(.*)", host.read_text(f"{folder}/{name}"))) for name in ("config", "environment")
    )
    if not environment or not {"cwd", "shell_path", "stdout_path", "stderr_path", "stdin_path"} <= config.keys():
        return None
    is_merged = config.get("merge_stderr") == "1"
    options = ["-wd", config["cwd"], "-j", "y" if is_merged else "n"]
    options += ["-S", config["shell_path"]] if config.get("shell_start_mode") == "posix_compliant" else []
    for flag, stream in (("-i", "stdin"), ("-o", "stdout"), ("-e", "stderr"))[: 3 - is_merged]:
        if (path := config[f"{stream}_path"]) != (os.devnull if flag == "-i" else config["cwd"]):
            options += [flag, path]
    options += ["-notify"] if config.get("notify", "0") != "0" else []
    bits = int(text) if (text := config.get("mail_options", "")).isdecimal() else 0
    if occasions := "".join(letter for letter, bit in _MAIL_BITS.items() if bits & bit):
        options += ["-m", occasions, *(["-M", config["mail_list"]] if config.get("mail_list") else [])]
    names = sorted(name for name in environment if not re.fullmatch(_SET_BY_GRID_ENGINE, name))
    if not _OF_A_WHOLE_SHELL.isdisjoint(names):
        return [*options, "-V"]
    return [*options, "-v", ",".join(names)] if names else options
