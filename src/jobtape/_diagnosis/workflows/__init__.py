"""Follows a workflow manager's run to its steps, for `why`. The run need not have been recorded.

steps                 defines a run and its steps, as a manager's log tells of them
snakemake, nextflow   find a manager's runs, and read its log
runs                  turns a run into the attempts that a diagnosis works on
"""
