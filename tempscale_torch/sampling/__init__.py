"""Drawing tokens. Every backend is a function of the logits, a `SamplingParams` and random bits."""
