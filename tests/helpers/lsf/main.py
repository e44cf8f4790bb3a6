"""Stand-ins for LSF's commands: `main.py FOLDER COMMAND ARGUMENT...`. tests/helpers/clusters.py sets them up."""

import getpass
import itertools
import json
import os
import re
import shlex
import sys
import time

from site_state import HOSTS, SLOTS, load, save

ROOT, COMMAND, *ARGUMENTS = sys.argv[1:]
SITE = load(f"{ROOT}/site.json")
IS_VOLCLAVA = SITE["flavour"] == "volclava"
VERSIONS = {"10.1": "IBM Spectrum LSF 10.1.0.13", "9.1": "IBM Platform LSF 9.1.3.0", "volclava": "volclava project 2.2"}


def fail(message, status=255):
    print(message, file=sys.stderr)
    sys.exit(status)


def parse(flags, valued, arguments=ARGUMENTS):
    """Each option's values, and the words that follow the options."""
    options, words = {}, list(arguments)
    while words and words[0].startswith("-"):
        if (option := words.pop(0)) not in flags.split() + valued.split():
            fail(f"{COMMAND}: illegal option -- {option[1:]}\nUsage: {COMMAND} [-h] [-V] ...")
        options.setdefault(option, []).append(words.pop(0) if option in valued.split() else True)
    return options, words


def select(word, even_forgotten=False):
    job_id, _, index = word.rstrip("]").partition("[")
    job = load(f"{ROOT}/jobs/{job_id}/job.json")
    if not job or (job_id in SITE["forgotten"] and not even_forgotten):
        return []
    fresh = [{"index": index, "stat": "PEND", "runs": []} for index in job["indices"]]
    return [(job, one) for one in load(f"{ROOT}/jobs/{job_id}/state.json") or fresh if index in ("", str(one["index"]))]


def name_of(job, state):
    return f"{job['name'].partition('[')[0]}[{state['index']}]" if state["index"] else job["name"]


def bsub():
    valued = "-J -o -e -n -M -W -q -P -R -gpu -m"
    options, words = parse("-H -r", valued)
    script = " ".join(words) or sys.stdin.read()
    embedded = [word for line in re.findall(r"(?m)^#BSUB (.*)", script) for word in shlex.split(line)]
    options = parse("-H -r", valued, embedded)[0] | options
    last = {option: values[-1] for option, values in options.items()}
    requirements = options.get("-R", [])
    if last.get("-q", "normal") != "normal":
        fail(f"{last['-q']}: No such queue. Job not submitted.")
    if int(last.get("-n", 1)) > SLOTS:
        fail("Too many processors requested. Job not submitted.")
    if any(text.count("select[") > 1 for text in requirements) or (IS_VOLCLAVA and len(requirements) > 1):
        fail('Error near "select" : duplicate section. Job not submitted.')
    if SITE["flavour"] != "10.1" and not last.get("-M", "1").isdecimal():
        fail(f"{last['-M']}: MEMLIMIT value should be a positive integer. Job not submitted.")
    array = re.search(r"\[([\d,-]+)\](?:%(\d+))?$", last.get("-J", ""))
    runs = [part.split("-") for part in array[1].split(",")] if array else ["0"]
    indices = [index for run in runs for index in range(int(run[0]), int(run[-1]) + 1)]
    if array and not 1 <= indices[0] <= indices[-1] <= SITE["max_array_size"]:
        indices = [0] if IS_VOLCLAVA else fail("Job array index too large. Job not submitted.")
    unnamed = script.strip().replace("\n", ";") if IS_VOLCLAVA else "NONAME"
    job = {"id": new_id(), "name": last.get("-J", unnamed), "indices": indices, "arguments": ARGUMENTS}
    job |= {"at_once": int((array and array[2]) or len(indices)), "slots": int(last.get("-n", 1)), "queue": "normal"}
    job |= {"avoided": re.findall(r"hname *!= *'?([\w.-]+)", " ".join(requirements)), "is_held": "-H" in last}
    job |= {"-o": last.get("-o"), "-e": last.get("-e"), "minutes": int(last.get("-W", 0)), "script": script}
    job["avoided"] += [host for host in HOSTS if host not in last.get("-m", host).split()]
    job |= {"cwd": os.getcwd(), "time": time.time(), "is_named": "-J" in last, "requirements": requirements}
    with open(os.open(f"{ROOT}/jobs/{job['id']}/0.{job['id']}.shell", os.O_WRONLY | os.O_CREAT, 0o700), "w") as file:
        file.write(script)
    save(f"{ROOT}/jobs/{job['id']}/job.json", job)
    if os.fork() == 0:
        os.setsid()
        for fd in (0, 1, 2):
            os.dup2(os.open(f"{ROOT}/dispatchers.log" if fd else os.devnull, os.O_RDWR | os.O_CREAT | os.O_APPEND), fd)
        from dispatcher import dispatch

        return dispatch(ROOT, job)
    if SITE["trouble"] == "deaf":
        fail("Failed in an LSF library call: Failed in sending/receiving a message: Connection reset by peer")
    print(f"Job <{job['id']}> is submitted to {'' if '-q' in last else 'default '}queue <normal>.")


def new_id():
    for number in itertools.count(101):
        try:
            os.mkdir(f"{ROOT}/jobs/{number}")
        except FileExistsError:
            continue
        return str(number)


def fields_of(job, state):
    host = state.get("host")
    fields = {"JOBID": job["id"], "STAT": state["stat"], "JOB_NAME": name_of(job, state)}
    fields["EXEC_HOST"] = ":".join([host] * job["slots"]) if host else ""
    if not IS_VOLCLAVA:
        status = state.get("status") if state["stat"] == "EXIT" else None
        fields |= {"EXIT_CODE": str(abs(status)) if status else "", "EXIT_REASON": cause(state)}
        fields |= {
            "EXEC_CWD": job["cwd"] if host else "",
            "OUTPUT_FILE": job["-o"] or "",
            "ERROR_FILE": job["-e"] or "",
        }
    if SITE["flavour"] == "10.1":
        fields |= {"JOBINDEX": str(state["index"]), "PEND_REASON": f"{state['reason']};" if state.get("reason") else ""}
    return fields


def cause(state):
    if not state.get("term"):
        return ""
    from dispatcher import cause

    return cause(SITE, state)


def bjobs():
    flags = {"10.1": "-json -noheader", "9.1": "-noheader", "volclava": "-json"}[SITE["flavour"]]
    options, words = parse(f"-a -p -r -w {flags}", "-o -J -u")
    if "-u" in options:  # As batchtools asks.
        found = [one for word in sorted(os.listdir(f"{ROOT}/jobs")) for one in select(word)]
        ids = [job["id"] for job, state in found if state["stat"] == ("PEND" if "-p" in options else "RUN")]
        return print("JOBID", *ids, sep="\n") if ids else fail("No unfinished job found")
    names, _, delimiter = options.get("-o", ["jobid stat job_name"])[-1].upper().partition(" DELIMITER=")
    blank = fields_of({"id": "", "name": "", "-o": "", "-e": ""}, {"index": 0, "stat": ""})
    for name in set(names.split()) - set(blank):
        fail(f"<{name}> in the format string is not a valid field name.", 99)
    found = [one for word in words or sorted(os.listdir(f"{ROOT}/jobs")) for one in select(word)]
    missing = [word for word in words if not select(word)]
    if "-J" in options:
        found = [(job, state) for job, state in found if job["name"].partition("[")[0] in options["-J"]]
        missing = [] if found else options["-J"]
    records = [{name: fields_of(*one)[name] for name in names.split()} for one in found]
    if "-json" in options:
        records += [{"JOBID": word, "ERROR": f"Job <{word}> is not found"} for word in missing]
        return print(json.dumps({"COMMAND": "bjobs", "JOBS": len(records), "RECORDS": records}, indent=2))
    if "-p" in options:
        print("JOBID   USER    STAT  QUEUE      FROM_HOST   JOB_NAME   SUBMIT_TIME")
        for job, state in (one for one in found if one[1].get("reason")):
            print(f"{job['id']:8}me      PEND  normal     login       {name_of(job, state)} Jan  2 03:04")
            print(f" {state['reason']};")
    for record in [] if "-p" in options else records:
        print((delimiter.strip("'") or " ").join(value or "-" for value in record.values()))
    if missing:
        fail("\n".join(f"Job <{word}> is not found" for word in missing))


def bkill():
    complaints = []
    for word in parse("", "")[1]:
        live = [(job, state) for job, state in select(word) if state["stat"] not in ("DONE", "EXIT")]
        for job, state in live:
            save(f"{ROOT}/jobs/{job['id']}/{state['index']}.order", "OWNER")
        if live:
            print(f"Job <{word}> is being terminated")
        else:
            complaints.append(
                f"Job <{word}>: {'Job has already finished' if select(word) else 'No matching job found'}"
            )
    if complaints:
        fail("\n".join(complaints))


def bresume():
    for job_id in parse("", "")[1]:
        save(f"{ROOT}/jobs/{job_id}/resumed", True)
        print(f"Job <{job_id}> is being resumed")


def bhist():
    options, words = parse("-a -l", "-n -C")
    words = words or sorted(os.listdir(f"{ROOT}/jobs"))
    found = [one for word in words for one in select(word, even_forgotten=SITE["has_history"])]
    if "-C" in options:
        time.strptime(options["-C"][0], "%Y/%m/%d/%H:%M,")
        found = [(job, state) for job, state in found if state["stat"] in ("DONE", "EXIT")]
    for job, state in found or fail("No matching job found"):
        files = "".join(
            f", {kind} File <{job[flag]}>" for kind, flag in (("Output", "-o"), ("Error", "-e")) if job[flag]
        )
        files += f", {job['slots']} Task(s)" * (job["slots"] > 1)
        files += f", Requested Resources <{' '.join(job['requirements'])}>" * bool(job["requirements"])
        events = [f"Submitted from host <login>, to Queue <normal>, CWD <{job['cwd']}>{files}"]
        events += [f"Dispatched to <{host}>" for host in state["runs"]]
        events += ["Pending: Job has been requeued"] * (state["stat"] == "PEND" and bool(state["runs"]))
        events += ["Signal <KILL> requested by user or administrator <me>"] * (state.get("term") == "OWNER")
        if state["stat"] in ("DONE", "EXIT"):
            status = state.get("status", 0)
            how = f" with exit code {status}" if status > 0 else f" by signal {-status}" if status else ""
            outcome = "Done successfully" if state["stat"] == "DONE" else f"Exited{how}"
            events += [f"{outcome}. The CPU time used is 0.0 seconds"]
            events += [f"Completed <exit>; {cause(state)}"] * bool(cause(state))
        label = f"{job['id']}[{state['index']}]" if state["index"] else job["id"]
        name = f", Job Name <{name_of(job, state)}>" if job["is_named"] else ""
        command = re.sub(r"\n\n+", "; ", job["script"].strip()).replace("\n", ";")
        head = f"Job <{label}>{name}, User <{getpass.getuser()}>, Project <default>, Command <{command}>"
        lines = [f"{time.ctime()[:19]}: {event};" for event in events]
        lines[1:1] = ["", " RUNLIMIT", f" {job['minutes']:.1f} min of n1"] * bool(job["minutes"])
        for line in ["", head, *lines, ""]:
            print(line[:79], *(" " * 21 + line[start : start + 58] for start in range(79, len(line), 58)), sep="\n")


def bparams():
    parse("-l" if IS_VOLCLAVA else "-a -l", "")
    print(f"    DEFAULT_QUEUE = normal\n    MAX_JOB_ARRAY_SIZE = {SITE['max_array_size']}")


def bqueues():
    if (queues := parse("-l", "")[1]) != ["normal"]:
        fail(f"{queues[0]}: No such queue")
    print("\nQUEUE: normal\n\nUSERS: all\nHOSTS:  all \n")


def bhosts():
    print("HOST_NAME          STATUS       JL/U    MAX  NJOBS    RUN  SSUSP  USUSP    RSV")
    for host in HOSTS:
        print(f"{host:19}{'unavail' if host in SITE['dead'] else 'ok':16}-      {SLOTS}", "     0" * 5)


def lshosts():
    print("HOST_NAME      type    model  cpuf ncpus maxmem maxswp server RESOURCES")
    for host in HOSTS:
        print(f"{host:13}X86_64   PC6000 116.1     {SLOTS}   7.8G     2G    Yes ()")


if ARGUMENTS == ["-V"]:
    fail(VERSIONS[SITE["flavour"]], 0)
elif SITE["trouble"] == "down":
    print("LSF is down. Please wait ...", file=sys.stderr, flush=True)
    time.sleep(0 if "LSB_NTRIES" in os.environ else 3600)
    sys.exit(255)
elif SITE["trouble"] == "slow":
    time.sleep(3600)
elif SITE["trouble"] == "garbled":
    os.write(1, b'{"COMMAND":"bjobs","RECORDS":[{"JOBID":"1\xff\x00|\n')
else:
    globals()[COMMAND]()
