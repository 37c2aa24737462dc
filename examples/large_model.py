"""Fine-tunes a language model that does not fit in one rank's memory.

torchrun --nproc-per-node 4 examples/large_model.py text.txt --memory-cap 2500
"""

import argparse
import resource
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import torchdist as td

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path, help="one example on each line")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--output", type=Path, default=Path("runs/large_model"))
parser.add_argument("--checkpoints", help="a directory or a bucket's URL (default: the output)")
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--batch-size", type=int, default=8)
parser.add_argument("--save-every", type=int, default=200, help="batches")
parser.add_argument("--memory-cap", type=int, help="MiB for each rank, to stand for a smaller device")
parser.add_argument("--mirrored", action="store_true", help="keep the whole model on each rank, to compare")
args = td.add_arguments(parser).parse_args()

strategy = td.from_arguments(args)
torch.manual_seed(0)
with strategy.chief_first(local=True):  # one download for each host
    tokenizer = AutoTokenizer.from_pretrained(args.model)
tokenizer.pad_token = tokenizer.eos_token
with strategy.building():
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.get_default_dtype()).train()
optimizer = torch.optim.AdamW(model.parameters(), 5e-5, fused=True)
model, optimizer = strategy.prepare(model, optimizer, shard_weights=not args.mirrored)

if args.memory_cap and strategy.device.type == "cuda":
    total = torch.cuda.get_device_properties(strategy.device).total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, (args.memory_cap << 20) / total))
elif args.memory_cap:
    resource.setrlimit(resource.RLIMIT_DATA, (args.memory_cap << 20,) * 2)


def collate(lines: list[str]) -> dict[str, torch.Tensor]:
    ended = [line + tokenizer.eos_token for line in lines]
    batch = tokenizer(ended, padding=True, truncation=True, max_length=64, return_tensors="pt")
    ids, mask = batch["input_ids"], batch["attention_mask"]
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


lines = [line for line in args.text.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
loader = strategy.distribute(DataLoader(lines, args.batch_size, shuffle=True, collate_fn=collate))
checkpointer = td.Checkpointer(
    args.checkpoints or args.output, model=model, optimizer=optimizer, loader=loader, every=args.save_every
)
checkpointer.restore()

with checkpointer.watch():
    for epoch in loader.epochs(args.epochs):
        for batch in loader:
            loss = model(**batch, use_cache=False).loss
            strategy.backward(loss)
            strategy.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            mean = strategy.reduce(loss)
            strategy.print(f"epoch {epoch}, step {checkpointer.steps}: loss {mean:.6f}", flush=True)
            checkpointer.step()

weights = strategy.state_dict(model, chief_only=True)
if strategy.is_chief:
    model.save_pretrained(args.output / "model", state_dict=weights)
    tokenizer.save_pretrained(args.output / "model")
