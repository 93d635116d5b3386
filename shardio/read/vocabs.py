"""SHIM"""

from shardio.read.store import Vocabs as Vocabs
