"""What every layer needs.

errors      defines the errors that jobtape raises, and lets a loop outlast an outage
settings    resolves flags, variables and the config file
units       parses and formats sizes, durations and times
text        guesses the encoding of users' text, and makes text safe to store and show
escapes     drops terminal escape codes, or draws output as a terminal would
zstd        imports the compressor from the standard library or its backport
"""
