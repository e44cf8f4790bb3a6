"""The places where a store can be.

interface                   says what every back end offers
folder, objects, zip_file   implement it for a folder; for S3, GCS and Azure; and for a zip file
known_mounts                tells a folder whose mount is away from one that was deleted
connect                     opens the back end of a location, and checks its format
"""
