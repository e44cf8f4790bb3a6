"""The format, which docs/format.md specifies. Nothing here does I/O.

names, keys         what things may be called; where they lie in a store
records             a tape's JSON records, and the words in them
batches, launches   a batch's records; what an engine was asked, and what it said
verdicts            what a scheduler said of jobs that jobtape did not submit
pieces, packs       the bytes of a piece; those of a pack
gaps, ranges        arithmetic on cursors; on the numbers of tasks
"""
