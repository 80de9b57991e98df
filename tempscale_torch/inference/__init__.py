"""Running a model over batches, and extracting its logits and their targets."""
