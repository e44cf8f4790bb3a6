"""PyTorch jobs on gloo. Every rank runs the case, and then an all_reduce."""

import fcntl
import http.client
import os
import queue
import signal
import socket
import subprocess
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from staging import CASE, ODD, QUIET_S, begin, dead_file, deaf_server, quiet_time
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

RANK = int(os.environ.get("RANK") or os.environ["SLURM_PROCID"])
WORLD = int(os.environ.get("WORLD_SIZE") or os.environ["SLURM_NTASKS"])

# Hangs


def dead_mount():
    shard = dead_file() if RANK == ODD else __file__
    Path(shard).read_bytes()  # stuck: dead_mount


def silent_server():
    if RANK == ODD:
        tracker = http.client.HTTPConnection(*deaf_server())
        tracker.request("POST", "/metrics", b"loss=0.3")
        tracker.getresponse()  # stuck: silent_server


def barrier_on_one_rank():
    if RANK == ODD:
        torch.save(model.state_dict(), "model.pt")
        dist.barrier()  # stuck: barrier_on_one_rank


def tensor_never_sent():
    if RANK == ODD:
        dist.recv(torch.empty(8), src=RANK - 1)  # stuck: tensor_never_sent


def cache_lock():
    with open(f"cache-{RANK}.lock", "w") as outer, open(outer.name) as inner:
        fcntl.flock(outer, fcntl.LOCK_EX)
        if RANK == ODD:
            fcntl.flock(inner, fcntl.LOCK_EX)  # stuck: cache_lock


def dead_prefetcher():
    batches = queue.Queue()

    def prefetch():
        for number in range(4):
            if RANK == ODD and number == 2:
                return  # It swallows an error.
            batches.put(torch.ones(8))

    threading.Thread(target=prefetch).start()
    for _ in range(4):
        model(batches.get())  # stuck: dead_prefetcher


def late_to_rendezvous():
    if RANK == ODD:
        licence = socket.create_connection(deaf_server())
        licence.recv(64)  # stuck: late_to_rendezvous
    join_group()


def uneven_batches():
    for _ in range(4 + (RANK == ODD)):
        loss = model(torch.ones(8)).sum()
        loss.backward()  # stuck: uneven_batches
    dist.barrier()


def loader_worker():
    """The rank and its worker are stuck at the same line, so that there is one answer."""
    shards = [__file__, dead_file() if RANK == ODD else __file__]
    list(DataLoader(shards, num_workers=1, collate_fn=lambda one: Path(*one).read_bytes()))  # stuck: loader_worker


def child_fills_pipe():
    if RANK == ODD:
        lister = subprocess.Popen(["seq", "1000000"], stdout=subprocess.PIPE)
        lister.wait()  # stuck: child_fills_pipe


def lock_taken_twice():
    lock = threading.Lock()

    def flush_metrics():
        with lock:  # stuck: lock_taken_twice
            pass

    with lock:
        if RANK == ODD:
            flush_metrics()


def group_on_one_rank():
    if RANK == ODD:
        dist.new_group([0, 1])  # stuck: group_on_one_rank


def key_never_set():
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    store.set("shards/0", "done")
    if RANK == ODD:
        store.get(f"shards/{RANK}")  # stuck: key_never_set


def stopped():
    if RANK == ODD:
        signal.raise_signal(signal.SIGSTOP)  # stuck: stopped


# Healthy jobs


def one_checkpoints():
    if RANK == ODD:
        with open("checkpoint.pt", "wb", buffering=0) as file:
            for _ in quiet_time():
                file.write(bytes(1 << 16))
                os.fsync(file.fileno())
                time.sleep(0.2)
    dist.barrier()


def one_evaluates():
    if RANK == ODD:
        weights = torch.rand(1500, 1500)
        for _ in quiet_time():
            torch.mm(weights, weights)


def trains_quietly():
    clock, goes_on = quiet_time(), torch.ones(1)
    while goes_on:
        model(torch.rand(4096, 8)).sum().backward()
        goes_on[0] = next(clock, "over") is None
        dist.all_reduce(goes_on, dist.ReduceOp.MIN)


def one_backs_off():
    if RANK == ODD:
        time.sleep(QUIET_S)


def one_downloads():
    def serve():
        with server.accept()[0] as client:
            for _ in quiet_time():
                client.sendall(bytes(4096))
                time.sleep(0.5)

    if RANK == ODD:
        server = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=serve).start()
        socket.create_connection(server.getsockname()).makefile("rb").read()
    dist.barrier()


def join_group():
    dist.init_process_group("gloo", rank=RANK, world_size=WORLD)


if __name__ == "__main__":
    model = torch.nn.Linear(8, 8)
    if CASE != "late_to_rendezvous":
        join_group()
    if CASE in ("uneven_batches", "trains_quietly"):
        model = DistributedDataParallel(model)
    begin()
    globals()[CASE]()
    dist.all_reduce(torch.ones(8))
    dist.destroy_process_group()
