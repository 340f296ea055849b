"""diffusers: checkpoints (docs/formats.md)."""
