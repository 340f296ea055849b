"""Reading and writing a model's folder (docs/formats.md)."""
