"""Timings of Frit beside its peers."""
