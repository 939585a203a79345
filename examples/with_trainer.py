"""Fine-tune BERT on IMDB with sparse gradients, in Hugging Face's Trainer:

torchrun --nproc-per-node 2 examples/with_trainer.py --data DIR
"""

import argparse
import random
import sys
from pathlib import Path

import torch
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BatchEncoding,
    EvalPrediction,
    Trainer,
    TrainingArguments,
    set_seed,
)

from loaders.imdb import LABELS, Reviews, imdb
from sparsegrad.integrations.transformers import SparsegradCallback


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", required=True, type=Path, help="the folder that holds the unpacked aclImdb")
    add("--model", default="google-bert/bert-base-uncased", help="a name on the Hub, or a folder")
    add("--density", default=0.01, type=float, help="the share of the gradient to send")
    add("--max-steps", default=-1, type=int, help="the length of the run, in place of 3 epochs")
    add("--max-tokens", default=128, type=int, help="where each review is cut off")
    add("--test-reviews", type=int, help="test on a sample of this size, in place of all")
    add("--output", help="a folder for checkpoints")
    add("--resume", help="a checkpoint folder to go on from")
    return parser.parse_args()


def accuracy(result: EvalPrediction) -> dict[str, float]:
    return {"accuracy": (result.predictions.argmax(1) == result.label_ids).mean()}


def main(arguments: argparse.Namespace) -> None:
    set_seed(0)
    try:
        train_set, test_set = imdb(arguments.data)
        if arguments.test_reviews:
            test_set = random.sample(test_set, min(arguments.test_reviews, len(test_set)))
        tokenizer = AutoTokenizer.from_pretrained(arguments.model)
        model = AutoModelForSequenceClassification.from_pretrained(
            arguments.model, num_labels=len(LABELS)
        )
    except (OSError, ValueError) as error:
        sys.exit(f"with_trainer.py: error: {error}")

    def collate(reviews: Reviews) -> BatchEncoding:
        texts, labels = map(list, zip(*reviews, strict=True))
        batch = tokenizer(
            texts,
            padding=True,
            truncation=True,
            max_length=arguments.max_tokens,
            return_tensors="pt",
        )
        batch["labels"] = torch.tensor(labels)
        return batch

    sparse = SparsegradCallback(density=arguments.density, local_clip=1.0)
    trainer = Trainer(
        model,
        TrainingArguments(
            output_dir=arguments.output or ".",
            save_strategy="epoch" if arguments.output else "no",
            max_steps=arguments.max_steps,
            max_grad_norm=0,  # local_clip does this job without discarding what is owed
            average_tokens_across_devices=False,  # it would multiply this loss by the world size
            use_cpu=not torch.cuda.is_available(),
            report_to="none",
        ),
        data_collator=collate,
        train_dataset=train_set,
        compute_metrics=accuracy,
        callbacks=[sparse],
    )
    trainer.train(resume_from_checkpoint=arguments.resume)

    metrics = trainer.evaluate(test_set)
    trainer.accelerator.print(sparse.state.stats)
    trainer.accelerator.print(f"test accuracy: {metrics['eval_accuracy']:.2%}")
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main(parse_arguments())
