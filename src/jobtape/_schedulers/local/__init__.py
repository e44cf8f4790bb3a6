"""Launches as background processes of this host."""
