"""Batches: many tasks, which an engine places and a driver tries again according to why they failed.

commands   from what the user typed to each task's command
calls      Python calls as tasks, for the Executor
client     checks a batch's options and starts it, for the command line or the Python API
private    what a batch runs, kept where only its owner can read it
driver     the process that submits launches and decides on retries
worker     the process that runs a launch's tasks
hosts      which hosts are at fault, and how later work avoids them
"""
