"""The modules that wrap a model and calibrate its logits."""
