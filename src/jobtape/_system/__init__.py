"""The calls to the operating system that several packages share.

host            tells of our user, this host's processes, and how much of it we may use
process_tree    finds and ends the processes of a job
meter           measures their CPU, I/O and memory
cgroups         reads our memory cgroup
visible_gpus    lists the GPUs that a process may use
own_processes   starts and ends jobtape's own processes
descriptors     looks at file descriptors, and keeps them out of the wrong places
git             reads the commit that a folder has checked out
mounts          tells which file system holds a path
loop            is a small event loop, and waits for files to change
linux           has the Linux-only calls that Python lacks
"""
