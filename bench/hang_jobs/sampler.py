"""mpi4py jobs. Every rank runs the case, and then an Allreduce."""

import concurrent.futures
import os
import random
import subprocess
import time

import numpy
from mpi4py import MPI
from staging import CASE, ODD, begin, quiet_time

WORLD = MPI.COMM_WORLD
RANK = WORLD.rank

# Hangs


def bcast_in_a_branch():
    if RANK == ODD:
        WORLD.bcast(None, root=0)  # stuck: bcast_in_a_branch


def one_result_too_many():
    if RANK == ODD:
        for _ in range(WORLD.size):
            WORLD.recv(source=MPI.ANY_SOURCE)  # stuck: one_result_too_many
    else:
        WORLD.send(random.random(), dest=ODD)


def polls_for_a_file():
    while RANK == ODD and not os.path.exists("prepared.done"):
        time.sleep(1)  # stuck: polls_for_a_file


def future_never_set():
    upload = concurrent.futures.Future()
    if RANK != ODD:
        upload.set_result(None)
    upload.result()  # stuck: future_never_set


def child_asks_a_question():
    if RANK == ODD:
        asker = subprocess.Popen(["sh", "-c", "read -r answer"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        asker.stdout.read()  # stuck: child_asks_a_question


# Healthy jobs


def one_writes_results():
    if RANK == ODD:
        for number, _ in enumerate(quiet_time()):
            numpy.save(f"chain-{number}.npy", numpy.zeros(1000))
            time.sleep(1)


def one_straggles():
    total = 0.0
    if RANK == ODD:
        for _ in quiet_time():
            total += sum(random.random() for _ in range(10_000))
    WORLD.gather(total)


if __name__ == "__main__":
    WORLD.Barrier()
    begin()
    globals()[CASE]()
    WORLD.Allreduce(MPI.IN_PLACE, numpy.ones(8))
