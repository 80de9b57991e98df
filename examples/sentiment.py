"""Calibrate DistilBERT on SST-2: fit on the even rows, and evaluate on the odd rows.

Usage: python examples/sentiment.py sst2_dev.tsv   (a header, then: sentence, tab, 0 or 1)
"""

import sys
from pathlib import Path

from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

from tempscale_torch import TemperatureScaler

MODEL_NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def main(path: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL_NAME)
    model = AutoModelForSequenceClassification.from_pretrained(MODEL_NAME)
    lines = Path(path).read_text(encoding="utf-8").splitlines()[1:]
    pairs = (line.rsplit("\t", 1) for line in lines)
    examples = [{**tokenizer(text), "label": int(label)} for text, label in pairs]
    collator = DataCollatorWithPadding(tokenizer)
    val_loader, test_loader = (
        DataLoader(examples[start::2], batch_size=32, collate_fn=collator) for start in (0, 1)
    )

    scaler = TemperatureScaler(model).fit(val_loader).eval()
    before, after = scaler.evaluate(test_loader)

    print(scaler.result)
    print(f"held-out NLL {before.nll:.3f} -> {after.nll:.3f}")
    print(f"held-out ECE {before.ece:.3f} -> {after.ece:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
