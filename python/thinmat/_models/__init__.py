"""One survey of a model's weights, one swap of layers, and the verbs that are built on them."""
