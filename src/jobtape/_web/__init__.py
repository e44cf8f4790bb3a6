"""The viewer and the HTTP API, which only ever read. docs/http.md describes the routes.

server, guards    listening, and routing a request; who may ask
query, limits     a request's parameters, checked; what a request may cost
routes            the routes that answer with one JSON document
pager             pages of a tape's lines, and searching them
streaming         long responses, and downloads
feeds, ray        server-sent events; Ray's Jobs protocol
shared_store      the store as threads share it, with its caches
page/             the viewer itself: plain ES modules, which the server reads once and serves as they are
"""
