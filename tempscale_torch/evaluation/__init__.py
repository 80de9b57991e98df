"""Measuring calibration: reports, diagrams and held-out comparisons."""
