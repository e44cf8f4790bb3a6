"""The one search, which serves `grep` and the viewer.

matches   finds the matching lines of streams, on all cores, and the lines around them
pattern   finds the matching lines of a block, by the fastest matcher that is right
picks     takes values from the last matches in an attempt's output
syntax    translates grep's syntax for those matchers
"""
