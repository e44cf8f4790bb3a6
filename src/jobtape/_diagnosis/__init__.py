"""Working out why attempts failed. Evidence goes in, and findings come out.

evidence                           what a diagnosis is given
tapes, log_files, scheduler_jobs   the sources of evidence
causes, rules                      the causes, with advice; what a line can mean, from the data in rulebook/
lines                              what any line shows, and how to quote it
prefilter, scanner                 which lines are worth trying the rules on; the lines that they match
endings                            what an exit code, a signal or an OOM count says
judge                              which line or ending is believed
diagnosis                          one attempt, read until its cause is settled
findings                           many attempts, grouped and put in order
targets                            from what a user names (REFs, files, a scheduler's ids) to findings
"""
