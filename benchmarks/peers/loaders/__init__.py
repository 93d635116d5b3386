"""One module for each way to load. Each has:

- `write(corpus, folder)`, which converts JSONL into a folder that does not exist yet;
- `batches(folder, size, **setting)`, one epoch of token_idx and tag_idx as int64 tensors padded with 0;
- `SETTINGS`, of which the fastest is found by trial;
- `SHUFFLE`, which says how it shuffles.
"""

MODULES = {
    "shardio": "shards",
    "litdata": "lit",
    "mosaicml-streaming": "mosaic",
    "webdataset": "tars",
    "datasets": "hugging_face",
    "grain": "array_records",
    "lance": "lance_scan",
    "parquet": "parquet",
    "memmap": "memmap",
    "json-files": "json_files",
}
