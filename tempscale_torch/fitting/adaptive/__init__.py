"""Adaptive scaling: a temperature that depends on the row and on the logit gap."""
