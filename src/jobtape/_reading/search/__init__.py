"""The one search, which serves `grep` and the viewer.

matches     the matching lines of streams, and the lines around them
pattern     the matching lines of a block, by the fastest engine that is right
engines     RE2, RE2 with grep's word edges, and Python's `re`
syntax      grep's syntax, translated for those engines
parallel    spreading the work over the cores
"""
