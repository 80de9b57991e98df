"""Calibrate distilgpt2 on the start of a text, and report perplexity on the rest.

Usage: python examples/language_model.py wikitext2_valid.txt [TOKENS_PER_SPLIT]
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tempscale_torch import TemperatureScaler

MODEL_NAME = "distilbert/distilgpt2"
SEQUENCE_LENGTH, BATCH_SIZE = 256, 2


def main(path: str, tokens_per_split: int = 16384) -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL_NAME)
    model = AutoModelForCausalLM.from_pretrained(MODEL_NAME)
    token_ids = tokenizer(Path(path).read_text(encoding="utf-8"), verbose=False).input_ids
    splits = torch.tensor(token_ids[: 2 * tokens_per_split]).view(2, -1, SEQUENCE_LENGTH)
    val_batches, test_batches = (split.split(BATCH_SIZE) for split in splits)

    scaler = TemperatureScaler(model, task="causal_lm").fit(val_batches).eval()
    before, after = scaler.evaluate(test_batches)

    print(scaler.result)
    print(f"held-out perplexity {before.perplexity:.2f} -> {after.perplexity:.2f}")
    print(f"held-out ECE {before.ece:.3f} -> {after.ece:.3f}")


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
