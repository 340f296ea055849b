"""diffusers: checkpoints (docs/reference/formats.md)."""
