"""Affine scaling: per-class parameters applied after a temperature."""
