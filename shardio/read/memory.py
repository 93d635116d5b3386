"""SHIM"""

from shardio.read.store import FrameCache as FrameCache
