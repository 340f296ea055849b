"""Fused block-sparse attention."""
