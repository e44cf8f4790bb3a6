"""What only a batch's owner may read or write.

manifest         defines what a batch runs, unmasked, and what its workers are told
folder           keeps those records in the store, encrypted
call_transport   keeps an Executor's calls and replies there too
encryption       reads the user's key file, and encrypts one job's objects
adoption         decides whether objects that are not under this user's key can be trusted
"""
