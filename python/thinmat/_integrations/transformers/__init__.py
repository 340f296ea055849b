"""transformers: checkpoints (docs/formats.md) and attention."""
