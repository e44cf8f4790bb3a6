"""Which hosts a batch may use, and which it should avoid."""
