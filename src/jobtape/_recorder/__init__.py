"""The recorder process, which moves output from pipes and watched files into the spool and ships it.

process           is the recorder's main loop, and each tape in it from its first byte to its end record
messages          has what it and its supervisor send each other, and the channel that carries that
pump              moves bytes from a pipe to the spool, and keeps two streams in order
watcher           records a tape's watched files; `tailer` follows one path, and `watched_file` reads one file
ready_scanner     looks for the line that `--ready` awaits
data_detector     tells data on stdout from a log
shipping_thread   ships one tape
salvage           ships what dead processes left in the spool
"""
