"""Pruning weights and models, with or without calibration data."""
