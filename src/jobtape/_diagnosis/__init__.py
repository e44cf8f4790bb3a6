"""Working out why attempts failed. Evidence goes in, and findings come out.

evidence                          defines what a diagnosis is given, and the causes with their advice
tapes, log_files, scheduler_jobs  are the sources of evidence
rules                             says what a line can mean, from the data in rulebook/
line_analysis                     says what any line shows, and quotes it
layout                            says how lines belong together: frames, records, quotations and messages
scanner                           finds the messages that the rules match
timeline                          tells what a job outlived from what it ended in, and the root from its consequences
last_words                        guesses by tone where no rule speaks
success                           says whether a log with no exit code shows a success
endings                           says what an exit code, a signal or an OOM count shows
diagnosis                         chooses one attempt's cause
good_runs                         finds the recorded successes to compare a failure with
comparison, changes               tell what is new in its logs, and what changed since those runs
limits                            names the limit that worked in the end
findings                          groups many attempts, and puts the groups in order
review                            explains many jobs from a sample of each, and groups their causes
workflows/                        follows a Snakemake or Nextflow run to its steps
targets                           goes from what a user names (REFs, files, a scheduler's ids) to findings
"""
