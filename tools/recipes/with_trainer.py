"""The Hugging Face Trainer, with a small BERT. Name a checkpoint to resume from it.

torchrun --nproc-per-node 2 -m tools.recipes.with_trainer TRAIN DEV OUT [CHECKPOINT]
"""
# mypy: allow-subclassing-any

import json
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import BertConfig, BertForTokenClassification, Trainer, TrainerCallback, TrainingArguments

from shardio import Collate, Loader, ShardDataset
from tools.recipes.common import BATCH_SIZE, EPOCHS, SAVE_EVERY, open_data


def for_bert(examples: list[Any]) -> dict[str, Tensor]:
    batch = Collate()(examples)
    return {"input_ids": batch["token"], "attention_mask": batch.mask, "labels": batch["tag"]}


class ShardTrainer(Trainer):
    def get_train_dataloader(self) -> Loader:
        loader = Loader(self.train_dataset, collate=for_bert)
        if self.args.resume_from_checkpoint:
            loader.load_state_dict(json.loads(Path(self.args.resume_from_checkpoint, "loader.json").read_text()))
        return loader

    def get_eval_dataloader(self, eval_dataset: ShardDataset | None = None) -> Any:
        return self.get_test_dataloader(self.eval_dataset if eval_dataset is None else eval_dataset)

    def get_test_dataloader(self, test_dataset: ShardDataset) -> Any:
        # Accelerate shares a map-style dataset among the ranks, and gathers its predictions in stored order.
        return self.accelerator.prepare(DataLoader(test_dataset.indexed(), BATCH_SIZE, collate_fn=for_bert))

    def get_resumed_dataloader(self, dataloader: Loader, num_batches: int) -> Loader:
        return dataloader  # It has loaded its own position, so there is nothing to skip.


class SaveLoader(TrainerCallback):
    def on_save(self, args: Any, state: Any, control: Any, train_dataloader: Loader, **others: Any) -> None:
        if args.should_save:
            saved = Path(args.output_dir, f"checkpoint-{state.global_step}", "loader.json")
            saved.write_text(json.dumps(train_dataloader.state_dict()))


def make_bert(train: ShardDataset) -> Any:
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = BertConfig(vocab_size=len(train.vocab["token"]), num_labels=len(train.vocab["tag"]), **sizes)
    return BertForTokenClassification(config)


def score(result: Any) -> dict[str, float]:
    real = result.label_ids != -100
    return {"accuracy": (result.predictions.argmax(-1) == result.label_ids)[real].mean()}


def main(train_path: str, dev_path: str, out: str, checkpoint: str | None = None) -> float:
    train, dev = open_data(train_path, dev_path)
    args = TrainingArguments(
        out,
        num_train_epochs=EPOCHS,
        learning_rate=0.02,
        save_steps=SAVE_EVERY,
        resume_from_checkpoint=checkpoint,
        use_cpu=True,
        report_to="none",
    )
    trainer = ShardTrainer(
        make_bert(train), args, train_dataset=train, eval_dataset=dev, compute_metrics=score, callbacks=[SaveLoader]
    )
    trainer.train(resume_from_checkpoint=checkpoint)
    return float(trainer.evaluate()["eval_accuracy"])


if __name__ == "__main__":
    print(f"accuracy {main(*sys.argv[1:]):.4f}")
