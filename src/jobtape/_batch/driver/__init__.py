"""The driver of a batch, which submits launches and decides on retries. All of its state is in the store.

creation       makes a batch, takes one over, or hands one to a background process
open_batch     holds what the parts below share, and the lease that gives a job one driver
driver         takes the steps below in turn
failures       works out why attempts failed
bad_hosts      decides which hosts are at fault, and keeps later work away from them
policy         decides whether a task runs again, and cuts the tasks that are due into launches
raised_limits  raises, for `redo`, the limit that a task died of
task_states    keeps each task's state, and which tasks are due
submitter      makes submissions of those launches
pacing         decides when an engine is next asked
launcher       sends, polls and cancels them
launch_closer  records the end of each launch
"""
