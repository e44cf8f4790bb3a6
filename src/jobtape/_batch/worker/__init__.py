"""The worker, which runs the tasks of one launch.

script          is the shell script that starts a worker, and carries the caller's environment to it
process         runs the tasks, and obeys halts
task_queue      decides which tasks it takes from its team's shares, and which it gives back
gpu_bookings    gives each task GPUs of its own
start_records   makes each attempt's start record
caller          connects the task of `run --on` to its caller's input and output
"""
