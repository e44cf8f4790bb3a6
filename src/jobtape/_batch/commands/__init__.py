"""From what the user typed to each task's command."""
