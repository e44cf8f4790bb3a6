"""Bad hosts.

blame        decides which hosts are at fault for a job's failures
exclusions   remembers them, and keeps batches away from them
survey       counts how each host has done, for `jobtape nodes`
"""
