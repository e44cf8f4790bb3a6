"""Jobs as a store holds them.

catalog             finds jobs and their tapes
job                 a job, its tasks and their attempts
survey              reads the whole index, so that most jobs need not be opened
missing_tapes       notices a tape that the index knows and the store has lost
upkeep              joins packs and folds the index, as recorders end
refs                what a user's reference, such as JOB/TASK@2, selects
scheduler_ids       finds the job behind an id such as 4711
ledger              a batch's own records
task_counts         counts and lists a large batch's tasks without reading its tapes
confirmation        adds the scheduler's word to a job that jobtape did not submit
scheduler_answers   asks the scheduler, and reuses what it said
scheduler_verdicts  turns an answer into a verdict on each run
verdict_pages       stores the verdicts
placeholder_tapes   makes a tape for each part of such a job that failed and left none
unseen_jobs         makes a job out of what a scheduler says of one that left no tape
recent_jobs         a user's jobs of some time, with those that only a scheduler knows
summaries           the rows and the JSON that describe jobs, tasks and attempts
earlier_runs        finds a user's earlier runs of a program
usage               what tasks used, and what to ask for next time
stacks              asks running attempts for a look, and judges the looks of those that run together
stopping            asks running attempts to stop
removal, gc         remove jobs, by name or by age and size
disk_usage          what a store takes, by job and by age
export              writes a job to a zip file
"""
