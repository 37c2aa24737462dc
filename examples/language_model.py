"""Fine-tunes a Hugging Face causal language model on a text file. Run it with python or torchrun."""

import argparse
import contextlib
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

import torchdist as td

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path, help="one example on each line")
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--output", type=Path, default=Path("runs/language_model"))
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--batch-size", type=int, default=8)
parser.add_argument("--accumulate", type=int, default=2, help="batches in each update")
parser.add_argument("--save-every", type=int, default=200, help="batches")
parser.add_argument("--no-dropout", action="store_true", help="so that any replicas give the same weights")
args = td.add_arguments(parser).parse_args()

strategy = td.from_arguments(args)
torch.manual_seed(0)
with strategy.chief_first(local=True):  # one download for each host
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model).train(not args.no_dropout)
tokenizer.pad_token = tokenizer.eos_token


def collate(lines: list[str]) -> dict[str, torch.Tensor]:
    ended = [line + tokenizer.eos_token for line in lines]
    batch = tokenizer(ended, padding=True, truncation=True, max_length=128, return_tensors="pt")
    ids, mask = batch["input_ids"], batch["attention_mask"]
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


lines = [line for line in args.text.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
loader = strategy.distribute(DataLoader(lines, args.batch_size, shuffle=True, collate_fn=collate))
model, optimizer = strategy.prepare(model, torch.optim.AdamW(model.parameters(), 5e-5), shard_update=True)
updates = args.epochs * len(loader) // args.accumulate
scheduler = get_linear_schedule_with_warmup(optimizer, updates // 10, updates)
checkpointer = td.Checkpointer(
    args.output, model=model, optimizer=optimizer, scheduler=scheduler, loader=loader, every=args.save_every
)
checkpointer.restore()

with checkpointer.watch():
    for epoch in loader.epochs(args.epochs):
        for batch in loader:
            tokens = batch["attention_mask"][:, 1:].sum()  # the loss is a mean over these
            is_last = (checkpointer.steps + 1) % args.accumulate == 0
            with contextlib.nullcontext() if is_last else strategy.no_sync():
                loss = model(**batch).loss
                strategy.backward(loss / args.accumulate)
            if is_last:
                strategy.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
                strategy.print(f"epoch {epoch}: loss {strategy.reduce(loss, count=tokens):.4f}")
            checkpointer.step()

weights = strategy.state_dict(model)
if strategy.is_chief:
    model.save_pretrained(args.output / "model", state_dict=weights)
    tokenizer.save_pretrained(args.output / "model")
