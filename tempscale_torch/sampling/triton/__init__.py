"""The Triton sampling backend."""
