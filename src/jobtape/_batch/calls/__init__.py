"""Runs the Executor's Python calls as the tasks of a batch.

driver_thread   queues and stores calls, launches their tasks, and settles their futures
fingerprint     tells whether a call is one that an earlier run made
logging_setup   carries the caller's set-up of `logging` to a call
pickles         turns calls and replies into bytes
runner          is the process that runs one call
"""
