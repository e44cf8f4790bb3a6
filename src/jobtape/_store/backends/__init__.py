"""The places where a store can be.

interface                   says what every back end offers
folder, objects, zip_file   implement it for a folder; for S3, GCS and Azure; and for a zip file
connect, credentials        open the back end of a location, and check its format; sign in to an object store
"""
