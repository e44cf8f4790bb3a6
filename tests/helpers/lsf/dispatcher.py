"""Runs one pretend LSF job's elements, signals them as LSF does, and writes their reports."""

import contextlib
import os
import signal
import subprocess
import time

from site_state import HOSTS, load, save

RULE = "-" * 60
CAUSES = {
    "OWNER": "job killed by owner",
    "MEMLIMIT": "job killed after reaching LSF memory usage limit",
    "RUNLIMIT": "job killed after reaching LSF run time limit",
}
# The job file: a shell that outlasts the signals, so that it can pass on its child's status.
JOB_FILE = 'trap : INT TERM USR2; "$0"; exit $?'


class Element:
    def __init__(self, root, job, index):
        self.root, self.job, self.index = root, job, index
        self.stem = f"{root}/jobs/{job['id']}/{index}"
        self.state = {"index": index, "stat": "PEND", "reason": "New job is waiting for scheduling", "runs": []}
        self.process, self.signals = None, []

    def start(self, site, host):
        job = self.job
        environment = os.environ | {"LSB_JOBID": job["id"], "LSB_JOBINDEX": str(self.index), "LSB_JOBNAME": job["name"]}
        environment |= {"LSB_HOSTS": " ".join([host] * job["slots"]), "LSB_MCPU_HOSTS": f"{host} {job['slots']} "}
        environment |= {"LSB_QUEUE": job["queue"], "PATH": f"{self.root}/hosts/{host}/local/bin:{os.environ['PATH']}"}
        environment |= {"LS_SUBCWD": job["cwd"]}
        with open(f"{self.stem}.out", "w") as out, open(f"{self.stem}.err", "w") as err:
            self.process = subprocess.Popen(
                ["/bin/sh", "-c", JOB_FILE, f"{self.root}/jobs/{job['id']}/0.{job['id']}.shell"],
                env=environment,
                cwd=job["cwd"] if os.path.isdir(job["cwd"]) else "/tmp",
                stdout=out,
                stderr=err if job["-e"] else out,
                start_new_session=True,
            )
        self.state |= {"stat": "RUN", "host": host, "start": time.time(), "reason": "", "term": None}
        self.state["runs"] = [*self.state["runs"], host]

    def step(self, site):
        if self.state["stat"] in ("DONE", "EXIT"):
            return
        if order := load(f"{self.stem}.order"):
            os.unlink(f"{self.stem}.order")
            self.terminate(site, order)
        if self.state["stat"] != "RUN":
            return
        if self.state["host"] in site["dead"]:
            self.send(signal.SIGKILL)
            self.process.wait()
            self.state["stat"] = "UNKWN"
            return
        if self.job["minutes"] and time.time() > self.state["start"] + self.job["minutes"] * site["minute_s"]:
            self.terminate(site, "RUNLIMIT")
        while self.signals and self.signals[0][0] <= time.time():
            self.send(self.signals.pop(0)[1])
        if self.process.poll() is not None and not (self.signals and self.send(0)):
            self.finish(site, self.process.returncode)

    def terminate(self, site, term):
        if self.state["stat"] != "RUN":
            self.state |= {"stat": "EXIT", "term": term, "reason": ""}
        elif not self.state["term"]:
            numbers = [signal.SIGUSR2] * (term == "RUNLIMIT") + [signal.SIGINT, signal.SIGTERM, signal.SIGKILL]
            self.signals = [(time.time() + turn * site["interval_s"], number) for turn, number in enumerate(numbers)]
            self.state["term"] = term

    def send(self, number):
        """Says whether anything in the job's process group was alive."""
        with contextlib.suppress(OSError):
            os.killpg(self.process.pid, number)
            return True
        return False

    def finish(self, site, status):
        self.signals, term = [], self.state["term"]
        # A job that catches the run limit's signal and exits 0 is DONE.
        term = None if term == "RUNLIMIT" and status == 0 else term
        self.state |= {"stat": "EXIT" if status or term else "DONE", "status": status, "term": term}
        with open(f"{self.stem}.out", "rb") as out, open(f"{self.stem}.err", "rb") as err:
            report = self.report(site).encode()
            if site["is_output_direct"]:
                closing = b"The output (if any) is above this job summary.\n\n"
                self.append("-o", out.read() + f"\n{RULE}\n".encode() + report + closing)
            else:
                self.append("-o", report + b"The output (if any) follows:\n\n" + out.read())
            self.append("-e", err.read())
        if term == "REQUEUE_OWNER":
            self.state |= {"stat": "PEND", "reason": "The job has been requeued", "host": None, "term": None}

    def append(self, option, data):
        if pattern := self.job[option]:
            path = pattern.replace("%J", self.job["id"]).replace("%I", str(self.index))
            with contextlib.suppress(OSError), open(os.path.join(self.job["cwd"], path), "ab") as file:
                file.write(data)

    def report(self, site):
        job, state, status = self.job, self.state, self.state["status"]
        outcome = f"Exited with exit code {status}." if status > 0 else f"Exited with signal termination: {-status}."
        if site["flavour"] == "volclava" and status < 0:
            outcome = f"Exited with signal termination: {signal.strsignal(-status)}."
        lines = [
            f"Sender: LSF System <lsfadmin@{state['host']}>",
            f"Subject: Job {label(job, state)}: <{job['name']}> in cluster <lab> {'Exited' if status else 'Done'}\n",
            f"Job <{job['name']}> was submitted from host <login> by user <me> at {time.ctime(job['time'])}",
            f"Job was executed on host(s) <{job['slots']}*{state['host']}>, in queue <{job['queue']}>, as user <me>",
            f"<{job['cwd']}> was used as the working directory.",
            f"Started at {time.ctime(state['start'])}\nResults reported at {time.ctime()}\n",
            f"Your job looked like:\n\n{RULE}\n# LSBATCH: User input\n{job['script']}\n{RULE}\n",
            *([f"{cause(site, state)}."] if cause(site, state) else []),
            outcome if status else "Successfully completed.",
            "\nResource usage summary:\n\n    CPU time :      0.01 sec.\n    Max Memory :    -\n\n",
        ]
        return "\n".join(lines)


def label(job, state):
    return f"{job['id']}[{state['index']}]" if state["index"] else job["id"]


def cause(site, state):
    term = state.get("term") if site["flavour"] != "volclava" and state["stat"] == "EXIT" else None
    return f"TERM_{term}: {CAUSES.get(term, 'job ended by LSF')}" if term else ""


def dispatch(root, job):
    elements = [Element(root, job, index) for index in job["indices"]]
    saved = None
    while True:
        site = load(f"{root}/site.json")
        for element in elements:
            element.step(site)
        hosts = [host for host in HOSTS if host not in job["avoided"] + site["dead"]]
        is_held = job["is_held"] and not load(f"{root}/jobs/{job['id']}/resumed")
        for element in (one for one in elements if one.state["stat"] == "PEND" and not is_held):
            if sum(one.state["stat"] in ("RUN", "UNKWN") for one in elements) >= job["at_once"]:
                element.state["reason"] = "The job array has reached its running element limit"
            elif not hosts:
                element.state["reason"] = f"Job's resource requirements not satisfied: {len(HOSTS)} hosts"
            else:
                element.start(site, hosts[(int(job["id"]) + element.index) % len(hosts)])
        if (states := [dict(element.state) for element in elements]) != saved:
            save(f"{root}/jobs/{job['id']}/state.json", saved := states)
        if all(state["stat"] in ("DONE", "EXIT") for state in states):
            return
        time.sleep(0.02)
