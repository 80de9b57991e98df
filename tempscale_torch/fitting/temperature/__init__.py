"""The fit of one temperature. `reference.py` defines it; the other modules compute it faster."""
