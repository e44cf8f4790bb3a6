"""Turns what the user typed into each task's command.

values              reads lists, grids and arrays of values, and names the tasks
table, stray_rows   read a table; find the rows that may not belong to it
template            fills the placeholders of a command or a script
"""
