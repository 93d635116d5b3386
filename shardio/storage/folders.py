"""SHIM"""

from shardio.storage.folder import StorageOptions, open_folder, read_file, write_file

__all__ = ["StorageOptions", "open_folder", "read_file", "write_file"]
