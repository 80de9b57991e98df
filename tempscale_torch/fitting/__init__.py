"""Checked rows in; fitted parameters out."""
