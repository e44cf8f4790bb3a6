"""The viewer and the HTTP API, which only ever read. docs/http.md describes the routes.

server            listening, and routing a request
guards, limits    who may ask, and for what; what a request may cost
routes            the routes that answer with one JSON document
task_lists        a job's tasks: narrowed, sorted, and with picked columns
pager             pages of a tape's lines, and searching them
streaming         downloads and server-sent events
ray               Ray's Jobs protocol
shared_store      the store as threads share it, with its caches
page/             the viewer itself: plain ES modules, which the server reads once and serves as they are
"""
