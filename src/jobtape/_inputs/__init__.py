"""The cache of inputs on a node.

spec                    parses `--input` and `--archive`, and says where the cache is
staging, fetching       stage all of a task's inputs; find, wait for or fetch one of them
sources, web, objects   read a file or a folder, an HTTP URL, and an object store, behind one interface
archive                 unpacks tar and zip files
cache, entry            keep the cache's folders and its invariants; read, write and lock one entry
progress, errors        report and cancel a staging; say how it failed
"""
