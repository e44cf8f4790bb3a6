"""This host, its processes and its descriptors: the calls to the operating system that several packages share."""
