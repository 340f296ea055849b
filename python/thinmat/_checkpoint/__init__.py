"""Reading and writing a model's folder (docs/reference/formats.md)."""
