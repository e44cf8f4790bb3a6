"""Running and recording attempts. An `Attempt` runs one, and a `Supervisor` is the process that hosts them.

Whatever should happen to every attempt belongs in `attempt`, and whatever is sampled belongs in `monitor`.

The runner
  attempt              stages, spawns or adopts, limits and ends one attempt, and reports its outcome
  supervisor           hosts attempts: it has the loop, the recorder, the signals and the children
The supervisor's subclasses
  command_supervisor   hosts the one attempt of `run`, and follows its command through job control
  worker_supervisor    hosts the many attempts of a batch's worker, and so of `map` and the Executor
  capture_supervisor   hosts the captures of a Python process; `capture_boot` loads it quickly
  watch_supervisor     hosts the attempts of `watch`, which have no process
Before the command starts
  plan                 checks the options, makes a plan from them, and has the requests that carry it
  staging              stages the inputs on a thread
  spawning             starts the command within the user's limits; python_path/ makes its Python flush each line
While it runs
  monitor              samples its processes and its memory cgroup
  gpus                 follows its GPUs, which the process `gpu_probe` reads
  stall_watch          decides when to look into it, and ends it if it has hung; looking/ takes the looks
  signals              passes signals on to it
  outcomes             has the reasons for which jobtape ends it
Its tape
  admission            settles its names with the store
  recording            keeps a recorder running, and follows the tape
  taps                 holds the job's pipes and ptys, and copies its output to where it would have gone
  short_tapes          makes a short task's tape without the recorder
"""
