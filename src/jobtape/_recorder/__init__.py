"""The recorder process, which moves output from pipes and watched files into the spool and ships it."""
