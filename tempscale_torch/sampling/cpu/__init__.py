"""The CPU sampling backend."""
