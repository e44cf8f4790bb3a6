"""Tells a user that a job has failed, hung or ended. A job's own processes only start a notifier, and never send.

events      what there is to tell of a job
messages    the text of a message
services    sends a message to a URL, through Apprise
receipts    the records in the store that let only one process tell of a job
sender      claims, words and sends each event, and tries again later
notifier    the process behind `--notify`, which follows one job
link        starts a notifier, and lets it go
monitor     follows all of a user's jobs
"""
