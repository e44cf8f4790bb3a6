"""The store, where tapes are kept for good.

backends/               read and write objects in a folder, a bucket or a zip file
shipping, sealing       move one tape from the spool to the store; turn its frames into pieces
packing, zip_appender   build small tapes in memory and pack them; keep one writer's zip files few
listing, tape           find a job's tapes, loose or packed; read one tape's records
stream, piece           read a stream by cursor; read one piece
outage                  lets a polling loop outlast a failing store
"""
