"""The driver of a batch, which submits launches and decides on retries. All of its state is in the store.

creation        makes a batch, takes one over, or hands one to a background process
lease           makes sure that a job has one driver
driver          takes the steps below in turn
attempt_index   learns which attempts there have been
trials          works out why an attempt failed
retry           decides whether a task runs again, and with what
task_states     keeps each task's state, and which tasks are due
dispatch        cuts the tasks that are due into launches
submitter       makes submissions of those launches
launcher        sends, polls and cancels them
closer          records the end of each launch
report          explains the batch's failures when it is over
"""
