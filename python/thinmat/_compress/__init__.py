"""What needs data: reading text, calibrating, pruning, and comparing a model with its baseline."""
