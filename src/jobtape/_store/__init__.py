"""The store, where tapes are kept for good.

backends/   read and write objects in a folder, a bucket or a zip file
shipping    moves one tape from the spool to the store
piece       makes, merges and reads the pieces of a stream
packing     builds small tapes in memory, and keeps them in few zip files
listing     finds a job's tapes, loose or packed
recent      is the index of each user's attempts
tombstones  tells what has been removed
tape        reads one tape's records; `stream` reads one of its streams by cursor
"""
