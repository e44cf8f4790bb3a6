"""A program that is looked at, however often, gives the results that it gives bare."""

import subprocess

import pytest
from hanging import c_job
from support import needs, needs_linux, wait_for

from jobtape._runner.looking import native_stacks, processes

pytestmark = [needs_linux, needs("gcc")]

# Each of these calls fails, or returns early, if its thread is stopped. Between them it spins, so that it is stopped.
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
        if (n < 4) continue;
        pipe(pipes);
        if (!fork()) { close(pipes[1]); nanosleep(&pause, 0); while (read(pipes[0], block, sizeof block)); _exit(0); }
        printf("write %ld\\n", write(pipes[1], block, sizeof block));
        close(pipes[0]); close(pipes[1]); printf("wait %d\\n", wait(0) > 0);
    }
    printf("signals %d\\n", signals);
}"""


def test_a_thread_that_is_stopped_at_every_chance_cannot_tell():
    """It is taken for a spinner whenever it runs, so some stops come just as it enters a call."""
    command = [*c_job(FRAGILE), "12", "15"]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE) as bare,
        subprocess.Popen(command, stdout=subprocess.PIPE) as job,
    ):
        stops = 0
        while (mappings := processes.mappings_of(job.pid)) and (now := processes.sample_thread(job.pid, job.pid)):
            state = native_stacks.snapshot(job.pid, job.pid, mappings, may_attach=True, earlier=now)
            stops += bool(state and sum(map(bool, state.registers)) > 2)
        assert stops > 10 and (job.stdout.read(), job.wait()) == (bare.stdout.read(), bare.wait())


def test_a_thread_in_a_long_write_is_not_stopped():
    with subprocess.Popen([*c_job(FRAGILE), "1", "150", "write"], stdout=subprocess.PIPE) as job:
        wait_for(lambda: (wait := processes.sample_thread(job.pid, job.pid).wait) and wait.kind == processes.WRITE)
        assert native_stacks.snapshot(job.pid, job.pid, processes.mappings_of(job.pid), may_attach=True)
        assert b"write 262144\n" in job.stdout.read()


@pytest.mark.slow
def test_a_job_that_is_looked_at_gives_the_same_results(jt):
    command = [*c_job(FRAGILE), "1", "1000", "write"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as bare:
        looked_at = jt("run", "--job", "j", "--stall", "0.2s", "--kill-stalled", "--", *command)
        assert looked_at.stdout == bare.stdout.read()
    assert jt.json("stacks", "j")["groups"]
