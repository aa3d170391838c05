"""Folders and archives of images and audio. Each file is stored as it came."""

from mds.importers.media.folder import read_folder
from mds.importers.media.webdataset import read_webdataset

__all__ = ["read_folder", "read_webdataset"]
