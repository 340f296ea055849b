"""Block-sparse tensors seen as dense ones, without thinmat's index."""

import torch


def random_mask(*shape, kept=0.5):
    return torch.rand(shape) < kept


def spread(mask, block):
    """A mask of elements, from one of blocks."""
    return mask.bool().repeat_interleave(block, -1).repeat_interleave(block, -2)


def packed_from(dense, mask, block):
    """[batch, blocks, block, block] from [batch, heads, M, N], for a mask of blocks with heads."""
    blocks = dense.unflatten(3, (-1, block)).unflatten(2, (-1, block)).transpose(3, 4)
    return blocks[:, mask.bool().to(dense.device)]


def block_weight(rows, columns, block, device="cpu", dtype=torch.float16, kept=0.4):
    """Masked by multiplication, so that half of its zeros are -0.0."""
    mask = spread(random_mask(-(-rows // block), -(-columns // block), kept=kept), block)[:rows, :columns]
    return (torch.randn(rows, columns) * mask / columns**0.5).to(device, dtype)


def masked_softmax(scores, visible):
    """A row with nothing visible is zeros."""
    visible = visible.to(scores.device) & (scores > -torch.inf)
    anything = visible.any(-1, keepdim=True)
    return torch.where(anything, scores.masked_fill(~visible, -torch.inf), 0).softmax(-1) * anything


class Product:
    """Operands for one mode, as they are passed and as dense fp64, and what they should give."""

    def __init__(self, mode, trans_a, trans_b, block, sizes, device, dtype, draw=torch.randn, kept=0.5):
        batch, heads, m, n, k = sizes
        shapes = [(m, n), (k, m) if trans_a else (m, k), (n, k) if trans_b else (k, n)]
        rows, columns = shapes[mode.index("s")]
        self.mask = random_mask(heads, rows // block, columns // block, kept=kept)
        self.mode, self.block, self.flips = mode, block, (trans_a, trans_b)
        self.dense = [draw(batch, heads, *shape).to(dtype).to(device, torch.float64) for shape in shapes]
        self.dense[mode.index("s")] *= spread(self.mask, block).to(device)
        self.grad, self.a, self.b = (self._as_passed(at, self.dense[at]).to(dtype) for at in range(3))

    def _as_passed(self, at, dense):
        return packed_from(dense, self.mask, self.block) if self.mode[at] == "s" else dense

    def expected(self, of=lambda values: values):
        """The result, and the gradients of a and b."""
        grad, *inputs = (of(each).detach() for each in self.dense)
        a, b = (
            each.requires_grad_().mT if flip else each.requires_grad_()
            for each, flip in zip(inputs, self.flips, strict=True)
        )
        c = a @ b
        results = [c.detach(), *torch.autograd.grad(c, inputs, grad)]
        return [self._as_passed(at, each) for at, each in enumerate(results)]
