"""A tiny language model with its tokenizer, and text for it."""

import random

import torch

WORDS = ["<end>", *"abcdefghij"]


def save_model(folder, dropout=0.0):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "<end>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", pad_token="<end>").save_pretrained(
        folder
    )
    config = GPT2Config(vocab_size=len(WORDS), n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    config.resid_pdrop = config.embd_pdrop = config.attn_pdrop = dropout
    torch.manual_seed(0)  # its loss is in float32, whose rounding Adam magnifies more for some weights
    GPT2LMHeadModel(config).double().save_pretrained(folder)


def save_text(path):
    draw = random.Random(0)
    path.write_text("\n".join(" ".join(draw.choices(WORDS[1:], k=draw.randint(2, 9))) for _ in range(41)))
