"""transformers: checkpoints (docs/reference/formats.md) and attention."""
