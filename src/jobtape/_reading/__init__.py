"""Reading output.

lines           a stream as lines
merged_reader   a tape's streams as one, in the order that they were recorded
following       the polling loop, for following output and for waiting on tasks
printer         output as `logs` prints it
marks           named moments, and the times of `--since` and `--until`
search/         the lines that match a pattern
"""
