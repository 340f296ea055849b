"""Functions on tensors, with their gradients."""
