"""Batches: many tasks, placed by an engine, and tried again by cause.

values, table, template    from what the user typed to each task's command
  stray_rows               which rows of a table look like totals, notes or units
  quoting                  how a value stays text in a bash script
manifest, terms, private   what a batch runs, on what terms, and where that is kept
  encryption, adoption     the user's key; opening a job that has nothing under it
creation, background       a new batch, or one taken over; a driver for -d
driver                     takes the steps below, in turn. Its only state is the store
  lease                    one driver to a job
  census, standing         which attempts there have been; where each task stands
  trials, retry            why an attempt failed; whether its task runs again
  dispatch, submitter      how due tasks are cut into launches; making submissions of them
  launcher                 sending submissions to their engines, and polling them
  canceller, closer        launches whose tasks are halted; launches that have ended
  hosts, host_watch        where tasks could run; where they should not
  blame, health            which hosts are at fault; what is held against them from one job to the next
report                     the findings of a batch
script, worker             one launch: its sh prologue, and then the process that runs its tasks
  listener, starts         how it hears of halts; its attempts' start records
  environment              giving its tasks the caller's environment
  caller, caller_output    lending them the caller's streams; output on its way to `run --on`
calls/                     the Executor's: Python calls as tasks
"""
