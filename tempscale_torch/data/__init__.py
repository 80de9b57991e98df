"""Validation of logits and targets of any task and shape, and per-row statistics of them."""
