"""A program that is looked at, however often, gives the results that it gives bare."""

import subprocess

import pytest
from hanging import c_job
from support import needs, needs_linux

from jobtape._runner.looking import processes, snapshots

pytestmark = [needs_linux, needs("gcc")]

# Each of these calls fails, or returns early, if its thread is stopped. It spins before each round.
FRAGILE = """volatile int signals; void count(int number) { signals++; }
double now() { struct timespec t; clock_gettime(CLOCK_MONOTONIC, &t); return t.tv_sec + t.tv_nsec / 1e9; }
int main(int n, char **words) {
    int poller = epoll_create1(0), pair[2], pipes[2], ms = atoi(words[2]), rounds = atoi(words[1]);
    static char block[1 << 18]; struct epoll_event event; sigset_t none; sigemptyset(&none);
    struct timeval limit = {ms / 1000, ms % 1000 * 1000}; struct timespec pause = {limit.tv_sec, limit.tv_usec * 1000};
    socketpair(AF_UNIX, SOCK_STREAM, 0, pair); setsockopt(pair[0], SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
    signal(SIGUSR1, count); signal(SIGCONT, count);
    for (int round = 0; round < rounds; round++) {
        for (double end = now() + (ms + round % 9 * 3) / 1e3; now() < end;);
        raise(SIGUSR1);
        printf("epoll %d\\n", epoll_wait(poller, &event, 1, ms));
        printf("signal %d\\n", sigtimedwait(&none, 0, &pause) < 0 ? errno : 0);
        printf("socket %d\\n", read(pair[0], block, 1) < 0 ? errno : 0);
        printf("sleep %d\\n", nanosleep(&pause, 0));
        pipe(pipes);
        if (!fork()) { close(pipes[1]); nanosleep(&pause, 0); while (read(pipes[0], block, sizeof block)); _exit(0); }
        printf("write %ld\\n", write(pipes[1], block, sizeof block));
        close(pipes[0]); close(pipes[1]); printf("wait %d\\n", wait(0) > 0);
    }
    printf("signals %d\\n", signals);
}"""


def test_a_thread_whose_stack_is_copied_at_every_chance_cannot_tell():
    command = [*c_job(FRAGILE), "8", "15"]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE) as bare,
        subprocess.Popen(command, stdout=subprocess.PIPE) as job,
    ):
        copies = 0
        while mappings := processes.mappings_of(job.pid):
            copies += bool(snapshots.of_main(job.pid, job.pid, mappings))
        output = job.stdout.read()
        assert (output, job.wait()) == (bare.stdout.read(), bare.wait())
    assert copies > 10 and output.count(b"write 262144\n") == 8


@pytest.mark.slow
def test_a_job_that_is_looked_at_gives_the_same_results(jt):
    command = [*c_job(FRAGILE), "1", "700"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as bare:
        looked_at = jt("run", "--job", "j", "--stall", "0.2s", "--kill-stalled", "--", *command)
        assert looked_at.stdout == bare.stdout.read()
    assert jt.json("stacks", "j")["groups"]
