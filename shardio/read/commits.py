"""SHIM"""

from shardio.read.store import read_manifest as read_manifest
