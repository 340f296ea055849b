"""Choosing a mask and its weights together: minimise (D - W) H (D - W).T over the D that have the pattern.

ADMM (as in Boža, "Fast and Effective Weight Update for Pruned Large Language Models", 2024) lets the mask
change while the weights adapt. Conjugate gradients then finish the weights under the last mask.
"""

import torch

from thinmat._compress.prune.kernels import keep_largest
from thinmat._compress.prune.pattern import Pattern

# How hard the free weights are tied to the sparse ones: loosely while the mask is in doubt, then firmly.
PENALTIES = (0.1, 0.25, 0.6, 1.5)
STEPS_PER_PENALTY = 5
GRADIENT_STEPS = 6


def _choose_mask(weight: torch.Tensor, hessian: torch.Tensor, pattern: Pattern) -> torch.Tensor:
    goal, sparse, dual = weight @ hessian, keep_largest(weight, pattern), torch.zeros_like(weight)
    for penalty in PENALTIES:
        tied = hessian.clone()
        tied.diagonal(0, -2, -1).add_(penalty)
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(tied))
        for _ in range(STEPS_PER_PENALTY):
            free = (goal - dual).add_(sparse, alpha=penalty) @ inverse
            sparse = keep_largest(free.add(dual, alpha=1 / penalty), pattern)
            dual.add_(free.sub_(sparse), alpha=penalty)
    return sparse


def _fit_kept(sparse: torch.Tensor, weight: torch.Tensor, hessian: torch.Tensor) -> torch.Tensor:
    """Each row is its own least-squares problem, and takes its own steps."""
    is_kept, tiny = sparse != 0, torch.finfo(torch.float32).tiny
    residual = ((weight - sparse) @ hessian) * is_kept
    direction, size = residual.clone(), residual.square().sum(-1, keepdim=True)
    for _ in range(GRADIENT_STEPS):
        image = (direction @ hessian) * is_kept
        step = size / (direction * image).sum(-1, keepdim=True).clamp(min=tiny)
        sparse.addcmul_(step, direction)
        residual.addcmul_(step, image, value=-1)
        size, before = residual.square().sum(-1, keepdim=True), size
        direction = residual.addcmul(size / before.clamp(min=tiny), direction)
    return sparse


def refit(weight: torch.Tensor, hessian: torch.Tensor, pattern: Pattern) -> torch.Tensor:
    """Both are fp32, and the Hessian is positive definite. They may be stacks."""
    # With a unit diagonal, magnitude is a fair score and one penalty suits every channel.
    norms = hessian.diagonal(0, -2, -1).sqrt().unsqueeze(-2)
    weight, hessian = weight * norms, hessian / norms / norms.mT
    return _fit_kept(_choose_mask(weight, hessian, pattern), weight, hessian) / norms
