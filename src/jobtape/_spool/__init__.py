"""The spool, which is the node-local folder that tapes are recorded into.

folder    has the spool, each tape's folder with its lock and config, and the journal of a worker's short tapes
tape      is one tape as its owner sees it
stream    is one of its streams
segment   is one raw file of a stream
"""
