"""Runs the Executor's Python calls as the tasks of a batch.

call_queue      gives each submitted call a task and a future, and queues it for the driver's thread
driver_thread   stores calls, launches their tasks, and settles their futures
fingerprint     tells whether a call is one that an earlier run made
transport       keeps calls, claims and replies in the job's private folder
pickles         turns calls and replies into bytes
runner          is the process that runs one call
"""
