"""The public Python API. `jobtape/__init__.py` exports its names.

run        records a command
executor   runs Python calls as the tasks of a batch
capture    records this process's own output
stage      copies an input to this node
store      lists a store's jobs and tasks
tape       reads one attempt
why        diagnoses failures
"""
