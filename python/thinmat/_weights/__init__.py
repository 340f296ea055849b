"""Packed weights and block layouts: their formats, descriptors and stored forms."""
