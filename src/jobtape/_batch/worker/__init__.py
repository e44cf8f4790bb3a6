"""The worker, which runs the tasks of one launch."""
