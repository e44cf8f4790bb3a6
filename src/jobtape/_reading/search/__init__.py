"""Searching tapes as grep does.

search, excerpts      the lines that match; the lines around them
scanning, parallel    whole lines of many streams, on all cores
pattern, automaton    matching quickly; matching without backtracking
ere, terms, classes   grep's syntax, the parts of a pattern, and its classes of character
"""
