"""The private names of Inductor. Importing this loads the compiler, which takes seconds."""

from torch._inductor import config


def offer_graph_pass(graph_pass: object) -> None:
    """It then sees each graph of aten operations that this process compiles, unless another has the place."""
    config.post_grad_custom_pre_pass = config.post_grad_custom_pre_pass or graph_pass  # type: ignore[assignment]
