"""Turns whatever a user has (files, folders, URLs, Python objects) into parts that workers parse on their own.

`source.InputSource.of` is the way in. Files pass through four steps:

1. `discover` expands folders and globs, and leaves out the files that are not data.
2. `content` undoes a file's compression and encoding.
3. `detect` asks the formats of `registry` which one fits the file's first bytes.
4. `split` has that format cut the file into `parts`, and bundles small files.

`parallel_files` takes the place of the last two steps for line-aligned files, and `objects` and `data_frames` of all
four for Python values. Last, `spans` and `selection` convert the records of any source.

This file imports nothing, so that `shardio --help` can list the formats without loading numpy.
"""
