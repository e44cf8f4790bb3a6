"""The stored format, which docs/format.md specifies, and what follows from it. Nothing here does I/O.

names, keys      what things may be called, and where they lie in a store
records          a tape's JSON records
batches          a batch's records
launches         what a scheduler was asked for, and what it answered
reruns           the record of the user's own script, submitted again
pieces, packs    the bytes of a stream's pieces, and of the zip files that hold many tapes
gaps, ranges     arithmetic on positions in a stream, and on the numbers of tasks
schedule         which launch each task of a batch belongs to
states           the state of an attempt, a task and a job
looks, hangs     where a job's threads were, and whether that is a hang
"""
