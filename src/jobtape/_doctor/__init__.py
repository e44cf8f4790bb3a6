"""The checks of `jobtape doctor`.

storage_checks  tries the store, the spool and the input cache from this host
engine_checks   submits two probe jobs to an engine, and reads what they report
node_checks     is what those jobs run on a node
notify_checks   sends a trial message
"""
