"""Chooses the storage for a location. Only a bucket needs boto3."""

from layerscope_server.archive.location import Location
from layerscope_server.archive.storage import Folder, Storage


def open_storage(location: Location) -> Storage:
    if not location.bucket:
        return Folder(location)
    from layerscope_server.archive.s3 import Bucket

    return Bucket(location)
