"""Keeps secrets out of what is stored.

detection   decides which variables, arguments and parts of URLs are secret, and hides them in commands
masking     finds those values, and tokens of known shapes, in a job's output and overwrites them
"""
