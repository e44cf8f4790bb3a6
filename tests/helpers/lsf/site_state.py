"""The state of a pretend LSF cluster: a folder of JSON files, each with one writer.

site.json          the settings, written by the test
jobs/ID/job.json   what bsub was asked
jobs/ID/state.json each element's state, written by the job's dispatcher
jobs/ID/INDEX.order  what is to be done to an element, written by bkill or the test
"""

import json
import os

HOSTS = ("n1", "n2", "n3")
SLOTS = 4


def load(path):
    try:
        with open(path) as file:
            return json.load(file)
    except FileNotFoundError:
        return None


def save(path, value):
    with open(draft := f"{path}.{os.getpid()}", "w") as file:
        json.dump(value, file)
    os.replace(draft, path)
