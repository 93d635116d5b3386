"""The Hugging Face Trainer: the recipe works, and a stock Trainer either works or is refused on every rank."""

import pytest

from shardio import Collate, ShardDataset, ShardReader, ShardWarning
from tests.distributed import launch
from tests.distributed.watch import (
    STEPS,
    TRAIN,
    accuracy_alone,
    assert_epochs,
    assert_resumed,
    each,
    outcome,
    watch,
    watching,
    write_named,
)
from tools.recipes.common import BATCH_SIZE, EPOCHS, open_data

pytestmark = [pytest.mark.integration, pytest.mark.timeout(1500)]

SAVED = {"first epoch": 4, "second epoch": 8, "end of an epoch": 2 * STEPS}
EVEN = 48  # whole steps, so that Accelerate repeats nothing
NO_DISPATCH = {"accelerator_config": {"dispatch_batches": False}}


def bert_names(example, rng):
    return {"input_ids": example["token"], "labels": example["tag"]}


def as_dict(examples):
    return Collate()(examples).to_dict()


def count_labels(result):
    return {"labels": (result.label_ids != -100).sum()}


def stock(folder, path, collate, distributed=None, resume=None, **arguments):
    from transformers import Trainer, TrainingArguments

    from tools.recipes.with_trainer import make_bert

    ds = ShardDataset(path, batch_size=BATCH_SIZE, transform=bert_names, distributed=distributed)
    args = TrainingArguments(folder, num_train_epochs=EPOCHS, save_steps=4, use_cpu=True, report_to="none", **arguments)
    with watching(path) as seen:
        Trainer(make_bert(ds), args, data_collator=collate, train_dataset=ds).train(resume and str(resume))
    return seen["steps"]


def label_rows(output):
    return [row[row != -100].tolist() for row in output.label_ids]


def stock_indexed(folder, path, predict_on=ShardDataset.indexed, collate=None):
    """Trains a stock Trainer on a map-style view, and returns the labels of the rows that it then predicts."""
    from transformers import Trainer, TrainingArguments

    from tools.recipes.with_trainer import make_bert

    ds = ShardDataset(path, transform=bert_names)
    args = TrainingArguments(folder, num_train_epochs=1, save_strategy="no", use_cpu=True, report_to="none")
    trainer = Trainer(make_bert(ds), args, data_collator=collate or Collate(), train_dataset=ds.indexed())
    trainer.train()
    return label_rows(trainer.predict(predict_on(ds)))


def tag_rows(path, vocab_path):
    vocab = ShardReader(vocab_path).vocab["tag"]
    return [vocab.encode(record["tag"]) for record in ShardReader(path)]


def accumulating(folder, path, checkpoint=None):
    """The recipe's Trainer with a token budget, and three batches to an update."""
    from transformers import TrainingArguments

    from tools.recipes.with_trainer import SaveLoader, ShardTrainer, make_bert

    ds = ShardDataset(path, max_tokens=100)
    options = {"gradient_accumulation_steps": 3, "save_steps": 2, "resume_from_checkpoint": checkpoint}
    args = TrainingArguments(folder, num_train_epochs=EPOCHS, use_cpu=True, report_to="none", **options)
    with watching(path) as seen:
        ShardTrainer(make_bert(ds), args, train_dataset=ds, callbacks=[SaveLoader]).train(checkpoint)
    return seen


def as_one_rank(folder, path, checkpoint):
    """Resumes the recipe's Trainer with a dataset that is not split, as a job on one rank would have."""
    from transformers import TrainingArguments

    from tools.recipes.with_trainer import ShardTrainer, make_bert

    ds = ShardDataset(path, columns=["token", "tag"], batch_size=BATCH_SIZE, distributed=False)
    options = {"save_strategy": "no", "resume_from_checkpoint": str(checkpoint)}
    args = TrainingArguments(folder / "one", num_train_epochs=2, use_cpu=True, report_to="none", **options)
    ShardTrainer(make_bert(ds), args, train_dataset=ds).train(str(checkpoint))


def job(folder, even_path, train_path, dev_path):
    from transformers import BertForTokenClassification, TrainingArguments

    from tools.recipes import with_trainer

    result = {"whole": watch(with_trainer, train_path, dev_path, folder / "whole")}
    for name, done in SAVED.items():
        result[name] = watch(with_trainer, train_path, dev_path, folder / name, folder / "whole" / f"checkpoint-{done}")
    model = BertForTokenClassification.from_pretrained(folder / "whole" / f"checkpoint-{EPOCHS * STEPS}")
    result["accuracy alone"] = accuracy_alone(lambda tokens: model(tokens).logits, train_path, dev_path)

    args = TrainingArguments(folder, use_cpu=True, report_to="none")
    trainer = with_trainer.ShardTrainer(model, args, compute_metrics=count_labels)
    result["labels"] = trainer.evaluate(open_data(train_path, dev_path)[1])["eval_labels"]
    shuffled_dev = ShardDataset(dev_path, columns=["token", "tag"], vocab=open_data(train_path, dev_path)[0].vocab)
    result["predicted"] = label_rows(trainer.predict(shuffled_dev))
    result["stock, indexed"] = stock_indexed(folder / "indexed", train_path)

    result["budget"] = accumulating(folder / "budget", train_path)
    result["budget, resumed"] = accumulating(folder / "again", train_path, str(folder / "budget" / "checkpoint-2"))

    for name, done in SAVED.items():
        result[f"other ranks, {name}"] = outcome(
            as_one_rank, folder, train_path, folder / "whole" / f"checkpoint-{done}"
        )

    out = folder / "stock"
    result["stock"] = outcome(stock, out, even_path, as_dict)
    result["stock, default collator"] = outcome(stock, out, even_path, None)
    result["stock, no dispatch"] = outcome(stock, out, even_path, as_dict, **NO_DISPATCH)
    result["Batch"] = outcome(stock, out, even_path, Collate(), False)
    result["advised"] = stock(out, even_path, Collate(), False, **NO_DISPATCH)
    result["advised, resumed"] = stock(out, even_path, Collate(), False, out / "checkpoint-4", **NO_DISPATCH)
    return result


def job_alone(folder, train_path, dev_path):
    from tools.recipes import with_trainer

    return {
        "recipe": watch(with_trainer, train_path, dev_path, folder)["steps"],
        "stock": stock(folder, train_path, as_dict),
        "Batch": outcome(stock, folder, train_path, Collate()),
        "advised": stock(folder, train_path, Collate(), **NO_DISPATCH),
        "advised, resumed": stock(folder, train_path, Collate(), resume=folder / "checkpoint-16", **NO_DISPATCH),
    }


@pytest.fixture(scope="module")
def ranks(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("trainer")
    return launch.torchrun(job, folder, write_named(folder / "even", EVEN), *data)


@pytest.fixture(scope="module")
def alone(tmp_path_factory, data):
    return launch.alone(job_alone, tmp_path_factory.mktemp("alone"), *data)


def test_the_recipe_sees_each_example_once_an_epoch(ranks):
    assert_epochs(each(ranks, "whole", "steps"))


@pytest.mark.parametrize("name", SAVED)
def test_the_recipe_resumes(ranks, name):
    assert_resumed(each(ranks, "whole"), each(ranks, name), SAVED[name])


@pytest.mark.parametrize("name", SAVED)
def test_a_state_from_other_ranks_warns_as_it_is_loaded(ranks, name):
    for warnings in each(ranks, f"other ranks, {name}", "warnings"):
        assert "saved on 2 rank(s) and is loaded on 1" in warnings[0]


def test_the_recipe_takes_a_token_budget_and_accumulates_gradients(ranks):
    assert_epochs(each(ranks, "budget", "steps"))
    assert each(ranks, "budget, resumed", "steps") == [steps[6:] for steps in each(ranks, "budget", "steps")]
    assert each(ranks, "budget, resumed", "weights") == each(ranks, "budget", "weights")


def test_evaluation_counts_each_label_once(ranks, data):
    assert each(ranks, "labels") == [sum(len(record["tag"]) for record in ShardReader(data[1]))] * 2


def test_predictions_come_in_stored_order_from_the_recipe_and_from_a_stock_trainer(ranks, data):
    assert each(ranks, "predicted") == [tag_rows(data[1], data[0])] * 2
    assert each(ranks, "stock, indexed") == [tag_rows(data[0], data[0])] * 2


def test_predicting_on_a_shuffled_dataset_warns(tmp_path, data):
    with pytest.warns(ShardWarning, match=r"cannot be matched with their examples: predict on ds\.indexed"):
        stock_indexed(tmp_path, data[0], lambda ds: ds, as_dict)


def test_the_ranks_score_what_one_process_would(ranks):
    assert each(ranks, "whole", "accuracy") == pytest.approx(each(ranks, "accuracy alone"))


@pytest.mark.parametrize("case", ["stock", "stock, default collator", "stock, no dispatch"])
def test_a_stock_trainer_is_refused_on_every_rank(ranks, case):
    assert all("get_train_dataloader" in error for error in each(ranks, case, "error"))


def test_the_dispatcher_is_refused_a_batch(ranks, alone):
    assert all("dispatch_batches=False" in error for error in each(ranks + alone, "Batch", "error"))


def test_a_stock_trainer_can_split_the_data_itself(ranks):
    assert_epochs(each(ranks, "advised"), EVEN)
    assert each(ranks, "advised, resumed") == [steps[4:] for steps in each(ranks, "advised")]


@pytest.mark.parametrize("case", ["recipe", "stock", "advised"])
def test_one_process_sees_each_example_once_an_epoch(alone, case):
    assert_epochs(each(alone, case), TRAIN)


def test_a_stock_trainer_resumes_in_one_process(alone):
    assert alone[0]["advised, resumed"] == alone[0]["advised"][16:]
