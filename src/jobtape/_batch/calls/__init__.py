"""The Executor's batch: Python calls as tasks.

pending         one call and its future, until it is settled or withdrawn
fingerprint     what tells one call from another, from run to run
numbering       which task each call becomes
intake          where callers leave calls for the driver's thread
driver_thread   stores calls, wants their tasks, and settles their futures
transport       calls, claims and replies in the job's private folder
pickles         calls and replies as bytes
runner          the process of one call
"""
