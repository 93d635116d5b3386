"""`shardio write --tokenizer` beside `datasets.map(batched=True)`, from JSON Lines of raw text to token ids on disk.

Each is a whole process with all cores, imports and the loading of the tokenizer included. `datasets` runs in one
process, where the tokenizer has threads, and with a process for each core. The faster of the two counts.
"""

import os
import resource
import shutil
import statistics
import sys
from collections.abc import Sequence
from functools import partial
from itertools import islice
from pathlib import Path

import orjson

from benchmarks.common import arguments, in_turns, output_of, paired_ratio, verdict, workspace
from shardio import ShardReader
from shardio.parallel import cores

SENTENCES_IN_DOCUMENT = 30
OURS = "shardio write --tokenizer"
# It stores only the ids, as shardio does, and prints how many there are.
DATASETS_SCRIPT = """
import sys
import pyarrow.compute
from datasets import load_dataset
from transformers import AutoTokenizer

source, name, out, processes = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(name)

def tokenize(batch):
    rows = tokenizer(batch["text"], return_attention_mask=False)["input_ids"]
    return {"input_ids": [row + [tokenizer.eos_token_id] for row in rows]}

texts = load_dataset("json", data_files=source, split="train", cache_dir=out)
result = texts.map(tokenize, batched=True, remove_columns=["text"], num_proc=int(processes) or None)
print(pyarrow.compute.sum(pyarrow.compute.list_value_length(result.data["input_ids"])))
"""


def make_documents(corpus: Path, path: Path) -> Path:
    with corpus.open("rb") as lines, path.open("wb") as file:
        sentences = (" ".join(orjson.loads(line)["token"]) for line in lines)
        while document := list(islice(sentences, SENTENCES_IN_DOCUMENT)):
            file.write(orjson.dumps({"text": "\n".join(document)}, option=orjson.OPT_APPEND_NEWLINE))
    return path


def cpu_seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = arguments(__doc__, examples=200_000)
    parser.set_defaults(repeats=1)
    parser.add_argument("--tokenizer", default="distilbert/distilgpt2", help="one that adds no special tokens")
    args = parser.parse_args()
    with workspace(args) as (folder, corpus):
        source = make_documents(corpus, folder / "documents.jsonl")
        # A saved copy keeps the network out of the timings.
        saved = folder / "tokenizer"
        save = (
            "import sys, transformers as t; t.AutoTokenizer.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[2])"
        )
        output_of([sys.executable, "-c", save, args.tokenizer, saved])
        ours, theirs = folder / "shards", folder / "arrow"
        datasets = ["-c", DATASETS_SCRIPT, source, saved, theirs]
        commands = {
            OURS: (["-m", "shardio", "write", source, ours, "--tokenizer", saved], ours),
            "datasets.map, on the tokenizer's threads": ([*datasets, 0], theirs),
            f"datasets.map, on {cores()} processes": ([*datasets, cores()], theirs),
        }
        cpu: dict[str, list[float]] = {name: [] for name in commands}
        printed: dict[str, str] = {}

        def run(name: str, command: Sequence[object], out: Path) -> None:
            shutil.rmtree(out, ignore_errors=True)
            began = cpu_seconds_of_children()
            printed[name] = output_of([sys.executable, *command], {**os.environ, "HF_HUB_OFFLINE": "1"})
            cpu[name].append(cpu_seconds_of_children() - began)

        times = in_turns({name: partial(run, name, *command) for name, command in commands.items()}, args.repeats)
        tokens = sum(len(record["input_ids"]) for record in ShardReader(ours))
        peers = [name for name in commands if name != OURS]
        if any(int(printed[name]) != tokens for name in peers):
            raise SystemExit(f"the numbers of tokens differ: {tokens} from shardio, and {printed}")
        print(f"{source.stat().st_size / 1e6:.0f} MB of JSON Lines, {tokens:,} tokens")
        for name, seconds in cpu.items():
            print(f"{name:<48} {statistics.median(seconds):9.3f} s of CPU")
        ratio = min(paired_ratio(times[name], times[OURS]) for name in peers)
        raise SystemExit(not verdict("time of datasets.map over that of shardio", ratio, least=1))


if __name__ == "__main__":
    main()
