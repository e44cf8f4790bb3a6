"""Reading output.

lines           reads a stream as lines
merged_reader   reads a tape's streams as one, in the order that they were recorded
following       is the polling loop, for following output and for waiting on tasks
printer         prints output as `logs` does
marks           adds and finds named moments, and reads the times of `--since` and `--until`
results         makes a table of a job's tasks, with columns picked from their output, and sorts it
search/         finds the lines that match a pattern
"""
