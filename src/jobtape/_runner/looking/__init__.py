"""Looking into a running job from outside. It never changes what the job computes, and keeps no variable's value.

looker          takes a look: it samples the job, finds its ranks, and gathers their stacks
threads         says what each thread of one process is doing
processes       reads a process and its threads from /proc, with the call that each waits in
connections     tells whether the other end of a pipe, a socket or a lock is within the job
python_stacks   reads Python's stacks with py-spy, which does not stop the process
snapshots       copies a thread's native stack, without stopping it
native_stacks   has eu-stack or gdb unwind such a copy
sources         reads from a job's source what a stack cannot show: an endless loop, or a shell's line
tools           finds and runs those outside programs
"""
