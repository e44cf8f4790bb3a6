"""The places where a store can be: a folder, a bucket or a zip file."""
