"""Generate text with distilgpt2 through Hugging Face `generate`, at a fixed seed."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tempscale_torch import TokenSampler

MODEL_NAME = "distilbert/distilgpt2"


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL_NAME)
    model = AutoModelForCausalLM.from_pretrained(MODEL_NAME)
    sampler = TokenSampler(temperature=0.8, top_p=0.9)
    torch.manual_seed(0)
    tokens = model.generate(
        **tokenizer("Once upon a time, the old lighthouse keeper", return_tensors="pt"),
        **sampler.generate_kwargs(),
        max_new_tokens=30,
        pad_token_id=tokenizer.eos_token_id,
    )
    print(sampler)
    print(tokenizer.decode(tokens[0]))


if __name__ == "__main__":
    main()
