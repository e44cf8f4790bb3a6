"""Python jobs without ranks, most of them on multiprocessing."""

import concurrent.futures
import http.server
import logging
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time

from staging import CASE, QUIET_S, begin, deaf_server, quiet_time

FORK = multiprocessing.get_context("fork")


def start(target, *arguments):
    process = FORK.Process(target=target, args=arguments)
    process.start()
    return process


# Hangs


def forked_with_lock_held():
    lock = threading.Lock()

    def work():
        with lock:  # stuck: forked_with_lock_held
            pass

    with lock:
        worker = start(work)
    worker.join()


def join_before_drain():
    results = FORK.Queue()
    worker = start(results.put, bytes(1 << 20))
    worker.join()  # stuck: join_before_drain
    results.get()


def fit(number):
    if number == 5:
        os.kill(os.getpid(), signal.SIGKILL)  # As the kernel does when memory runs out.


def pool_worker_killed():
    with FORK.Pool(3) as pool:
        pool.map(fit, range(8))  # stuck: pool_worker_killed


def one_sentinel_short():
    def work():
        while tasks.get() is not None:  # stuck: one_sentinel_short
            pass

    tasks = FORK.Queue()
    workers = [start(work) for _ in range(3)]
    for task in (*range(9), None, None):
        tasks.put(task)
    for worker in workers:
        worker.join()


def parent_keeps_write_end():
    reader, writer = FORK.Pipe(duplex=False)
    start(writer.send, "result").join()
    while True:
        reader.recv()  # stuck: parent_keeps_write_end


def task_done_skipped():
    def work():
        for _ in range(6):
            if tasks.get() != 4:
                tasks.task_done()

    tasks = FORK.JoinableQueue()
    start(work)
    for task in range(6):
        tasks.put(task)
    tasks.join()  # stuck: task_done_skipped


def look_up(number):
    if number == 5:
        database = socket.create_connection(deaf_server())
        database.sendall(b"GET 5\n")
        database.recv(64)  # stuck: one_worker_awaits_reply


def one_worker_awaits_reply():
    with concurrent.futures.ProcessPoolExecutor(3, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(look_up, range(8)))


# Healthy jobs


def long_numeric_call():
    """Sizes one call to fill the time, from the speed of a short one."""
    import numpy

    def smooth(points):
        numpy.convolve(numpy.ones(200_000 + points), numpy.ones(200_000), "valid")

    began = time.monotonic()
    smooth(5000)
    points = int(1.2 * 5000 * QUIET_S / (time.monotonic() - began))
    for _ in quiet_time():
        smooth(points)


def logs_to_a_file():
    logging.basicConfig(filename="progress.log", level=logging.INFO)
    for _ in quiet_time():
        logging.info("One more sample is done.")
        time.sleep(3)


def sleeps():
    time.sleep(QUIET_S)


def ready_server():
    server = http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler)
    signal.signal(signal.SIGALRM, lambda *_: sys.exit())
    signal.setitimer(signal.ITIMER_REAL, QUIET_S)
    server.handle_request()


def simulate(seed):
    for _ in quiet_time():
        seed = pow(seed + 2, 65537, 2**521 - 1)


def busy_pool():
    with FORK.Pool(3) as pool:
        pool.map(simulate, [1])


def slow_producer():
    def produce():
        for _ in quiet_time():
            time.sleep(2)
            samples.put(bytes(1000))
        samples.put(None)

    samples = FORK.Queue()
    start(produce)
    list(iter(samples.get, None))


if __name__ == "__main__":
    begin()
    globals()[CASE]()
