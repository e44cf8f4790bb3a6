"""The processes that record: a supervisor that holds the pipes, and a recorder that empties them.

Before the job
  plan, admission                    from options to a plan for a tape; settling its names with the store
  destination                        where output would have gone, and what that decides
  environment, python_path/          what is added to the job's environment; how its Python flushes lines
Supervisors
  supervisor, supervisor_process     of one command; the same in a process of its own
  capture_supervisor, capture_boot   of a Python process's captures
  watch_supervisor                   of files alone
  worker_supervisor, worker_task     of a batch's many commands
  unread, packing_thread             a brief task's pipes; taking brief tapes to the store
  orphans, capacity                  whose task an orphan is; how many tapes may be open
What supervisors share
  recording, link                    one tape; the line to the recorder, which it replaces if need be
  taps, terminal, passthrough        the job's pipes; ptys; output on its way to where it would have gone
  spawning, staging, signals         starting the job; its inputs; passing signals on
  monitor, tree, cgroup              samples; the job's processes; its memory limit
  outcomes, time_limit               why jobtape ended a job, and how that reads; --time
  background                         serving the children that a job leaves behind
The recorder
  recorder, open_tape                the process; one tape in it
  pump, turns, ready                 bytes from a pipe to the spool; two streams in order; --ready
  data                               telling data on stdout from a log
  watcher, tailer, watched_file      files that others write: all of a tape's, one path, one open file
  shipping_thread                    one tape's way to the store
After a kill
  salvage                            shipping what dead processes left
Between processes
  loop, channel                      the event loop; messages with descriptors
  messages, requests                 between supervisor and recorder; between caller and supervisor
  helpers, descriptors               starting our own processes; file descriptors
"""
