"""The viewer and the HTTP API, which only ever read. docs/http.md describes the routes.

server, app, guards     listening; from a request to its route; who may ask
query, limits           parameters, checked; what a request may cost
answers, findings       the routes that answer with one JSON document
feeds, download, ray    those that stream, by way of `streaming`
shared_store, memo      the store as threads share it; answers that are kept for a while
pager, lines, screen    pages of a tape; its lines; their colours
search, pattern         searching a tape, in linear time
page/                   the viewer itself: plain ES modules, which the server reads once and serves as they are
"""
