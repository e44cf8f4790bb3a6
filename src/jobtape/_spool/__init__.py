"""The spool, which is the node-local folder that tapes are recorded into.

root      is the spool as a whole
folder    is one tape's folder, with its lock, its config and the names of its files
tape      is one tape as its owner sees it; `stream` is one of its streams, and `segment` one raw file of that
journal   holds a worker's short tapes, which get no folder
"""
