"""What every layer needs.

errors, text            what we raise; users' text, made safe to store and show
units, settings         sizes and times as people type them; flags, variables and the config file
secrets, masking        which values are secret; overwriting them in output
host, scheduler         this host and its processes; where a scheduler has placed us
linux, changes, zstd    calls that Python lacks; waiting for files to change; the compressor
process, sessions       readying a process of our own; starting one apart from ours
escapes                 terminal escape codes: dropping them, or drawing output as a terminal would
"""
