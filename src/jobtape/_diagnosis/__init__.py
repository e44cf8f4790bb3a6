"""Evidence in, findings out. Only `tapes` knows of stores, and nothing here of log files.

evidence   what a diagnosis is given
causes     the causes, each with its advice
tapes      recorded attempts, as evidence
rules      what a line can mean: data, in rulebook/
lines      what any line shows: its prefix and its tone
page       part of a log as lines, to quote from
sieve      which few lines of a block are worth a regular expression
scan       those lines as hits, each with what followed it
reading    a log's head and tail, and then further back
story      which hits are causes, consequences, or long past
endings    what an exit code, a signal or an OOM count says
judge      which of the two is believed
diagnosis  one attempt: reads until its cause is settled
contrast   the lines that only failed attempts have
findings   many attempts, grouped and put in order
"""
