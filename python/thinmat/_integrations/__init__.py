"""What other libraries must be taught. None of them is imported until a user imports it."""

from thinmat._integrations import accelerate, experts, peft, sparse_inputs, thresholds, training

# Each acts once its library is imported.
__all__ = ["accelerate", "experts", "peft", "sparse_inputs", "thresholds", "training"]
