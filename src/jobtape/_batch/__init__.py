"""Batches: many tasks, which an engine places and a driver tries again according to why they failed.

client          checks a batch's options and starts it, for the command line or the Python API
calls/          runs the Executor's Python calls as tasks
feeding         runs the commands that a workflow manager hands over one by one
auto_limits     works out `--mem auto` and `--time auto` from earlier runs
replanning      works out what a `map` that is run again must run
own_scripts     submits again the failed elements of a script that the user submitted
host_survey     counts how each host has done, for `jobtape nodes`
driver/         is the process that submits launches and decides on retries
worker/         is the process that runs a launch's tasks
shares          divides a submission's tasks among its launches as they come free
attempt_index   learns which attempts a batch has had
private/        holds what a batch runs, where only its owner can read it
commands/       turns what the user typed into each task's command
"""
