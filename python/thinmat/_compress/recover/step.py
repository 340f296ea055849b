"""One step of distillation, made as fast as the model and the device allow."""

import contextlib
import functools
import math
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from thinmat._backend.devices import free_bytes
from thinmat._backend.private import tree_map_only
from thinmat._compress.batches import Batch, calibrating, tensors_in
from thinmat._compress.capture import Replayed
from thinmat._compress.decoding import attending
from thinmat._compress.recover.copies import Target, working_copy
from thinmat._compress.recover.feeds import Feed
from thinmat._compress.recover.losses import Loss, Reader, divergence
from thinmat._compress.recover.optimizer import Optimizer
from thinmat._compress.recover.world import World, as_tree, shape_of, some_rows
from thinmat._compress.replay import find_blocks

MOST_GRAPHS = 8  # one for each shape of batch


def _call(block: nn.Module, args: Any, kwargs: Any) -> Any:
    """Blocks that are alike share this function's compiled code."""
    return type(block).forward(block, *args, **kwargs)


def _blocks_of(model: nn.Module) -> list[nn.Module]:
    blocks = (each for each in find_blocks(model).values() if each is not model)
    return [each for each in blocks if type(each).forward is not nn.Module.forward]


class Stepper(contextlib.ExitStack):
    """Holds the copies of both models and the optimiser. Call `start` inside a `with`."""

    def start(
        self,
        models: list[nn.Module],
        targets: list[Target],
        feed: Feed,
        world: World,
        moves: bool,
        compiles: bool,
    ) -> None:
        self.world, self.device = world, world.device
        self.dtype = torch.bfloat16 if self.device.type == "cuda" else torch.float32
        self.graphs: dict[str, tuple[Batch, Replayed]] = {}
        self.callback(self._release)
        self.call, self.recomputes = _call, False
        self.readers = [self._reader(*each) for each in zip(models, (targets, []), strict=True)]
        example = self._on_device(some_rows(feed.examples[0], slice(1)))
        with torch.no_grad(), Loss.autocast(self.device):
            self.loss = Loss(self.readers[0], self.readers[1], world, example)
        self.optimizer = Optimizer(self.readers[0].model, targets, world, moves)
        self.numbers = torch.zeros(2, device=self.device)

        shapes = len(set(map(shape_of, feed.examples)))
        self.captures = world.size == 1 and shapes <= MOST_GRAPHS
        largest = max(feed.examples, key=lambda each: sum(map(torch.numel, tensors_in(as_tree(each)))))
        largest = self._on_device(world.share_of(largest)[0])
        if self.captures and not any(
            isinstance(each, Mapping) and "mask" in str([*each]) for each in feed.examples
        ):
            self._drop_masks(some_rows(largest, slice(1)))
        self._fit_memory(largest)
        if compiles and shapes == 1:
            self._compile(largest)

    def _release(self) -> None:
        """The copies and the graphs refer back to this object, so they would wait for the collector."""
        self.graphs.clear()
        for name in ("readers", "loss", "optimizer"):
            vars(self).pop(name, None)

    def _reader(self, model: nn.Module, targets: list[Target]) -> Reader:
        # FSDP2 moves one block at a time, so a model need never be whole on the device.
        copy = working_copy(model, self.device if self.world.size == 1 else None, self.dtype, targets)
        self.enter_context(calibrating(copy))
        reader, blocks = Reader(copy, self.device), _blocks_of(copy)
        for block in blocks:
            if "forward" not in vars(block):
                block.forward = functools.partial(self._run_block, block)
                self.callback(delattr, block, "forward")
        if self.world.size > 1:
            self.world.shard([*blocks, reader])
        return reader

    def _run_block(self, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.call(block, args, kwargs)
        if self.is_compiled and args and isinstance(args[0], torch.Tensor) and args[0].is_floating_point():
            # The first block then looks like the others.
            args = (args[0] if args[0].requires_grad else args[0].detach().requires_grad_(), *args[1:])
        if self.recomputes:
            return checkpoint(self.call, block, args, kwargs, use_reentrant=False, preserve_rng_state=False)
        return self.call(block, args, kwargs)

    @property
    def is_compiled(self) -> bool:
        return self.call is not _call

    @property
    def graph_count(self) -> int:
        return sum(step.graph is not None for _, step in self.graphs.values())

    @property
    def is_captured(self) -> bool:
        return 0 < self.graph_count == len(self.graphs)

    def _on_device(self, batch: Batch) -> Batch:
        def convert(tensor: torch.Tensor) -> torch.Tensor:
            is_exact = not tensor.is_floating_point() or (tensor.dtype == torch.float32 and tensor.dim() < 3)
            return tensor.detach().to(self.device, None if is_exact else self.dtype, copy=True)

        copy: Batch = tree_map_only(torch.Tensor, convert, as_tree(batch))
        return copy

    @torch.no_grad()
    def _drop_masks(self, batch: Batch) -> None:
        """During a capture transformers builds masks that it otherwise omits, and attention is slow."""
        for reader in self.readers:
            if getattr(getattr(reader.model, "config", None), "_attn_implementation", None) != "sdpa":
                continue
            plain = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS["sdpa"]
            with Loss.autocast(self.device), contextlib.ExitStack() as trial:
                expected = tensors_in(reader(batch))
                trial.enter_context(attending(reader.model, plain))
                with contextlib.suppress(Exception):  # of any kind, from a model that attends in its own way
                    if all(map(torch.equal, tensors_in(reader(batch)), expected)):
                        self.push(trial.pop_all())

    def _fit_memory(self, batch: Batch) -> None:
        """Blocks are computed again in the backward pass if what they keep would not fit."""
        if (free := free_bytes(self.device)) == math.inf:
            return
        kept: list[int] = []
        weights = {each.shape for each in self.readers[0].parameters()}

        def count(tensor: torch.Tensor) -> Any:
            kept.append(0 if tensor.shape in weights or tensor.shape[::-1] in weights else tensor.nbytes)

        hooks = torch.autograd.graph.saved_tensors_hooks(count, lambda nothing: nothing)
        with hooks, torch.enable_grad(), Loss.autocast(self.device):
            self.readers[0](batch)
        gradients = sum(each.momentum.nbytes for each in self.optimizer.matrices)
        spare = 0.8 * free - gradients
        self.recomputes = any(self.world.each(sum(kept) * (2 if self.captures else 1) > spare))

    def _compile(self, batch: Batch) -> None:
        """Only a block and the loss, which takes seconds where the whole model would take minutes."""
        self.world.tell("compiling a block")
        self.call = torch.compile(_call, dynamic=False)
        self.loss.divergence = torch.compile(divergence, dynamic=False)
        try:
            with torch.enable_grad():
                self.loss(batch, 1.0, learns=True)
        except Exception as error:  # of many kinds, from a missing C compiler to a fault of PyTorch's
            if self.world.size > 1:  # the others may be waiting in the middle of a pass
                raise
            self.world.tell(f"going on without the compiler: {str(error).strip().partition(chr(10))[0]}")
            self.call, self.loss.divergence = _call, divergence
        self.optimizer.forget_gradients()

    def _work(self, batch: Batch, share: float) -> None:
        is_capturing = (
            self.is_compiled and self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        )
        self.optimizer.forget_gradients()
        with (
            torch.compiler.set_stance("eager_on_recompile") if is_capturing else contextlib.nullcontext(),
            torch.enable_grad(),
        ):
            loss = self.world.sum(self.loss(batch, share, learns=True))
        self.numbers.copy_(torch.stack([loss, self.optimizer.step()]))

    def learn(self, whole: Batch) -> float:
        """Takes a step, and returns the loss before it."""
        batch, share = self.world.share_of(whole)
        if not self.captures:
            self._work(self._on_device(batch), share)
        else:
            if (shape := shape_of(batch)) not in self.graphs:
                fixed, last = self._on_device(batch), [None, *(each for _, each in self.graphs.values())][-1]
                step = Replayed(functools.partial(self._work, fixed, share), self.device, "training", last)
                self.graphs[shape] = fixed, step
            fixed, step = self.graphs[shape]
            for old, new in zip(tensors_in(fixed), tensors_in(as_tree(batch)), strict=True):
                old.copy_(new.detach())
            step()
        loss, norm = self.numbers.tolist()
        if not math.isfinite(loss + norm):
            self._stop(batch, "gradient" if math.isfinite(loss) else "loss")
        return float(loss)

    def score(self, batches: list[Batch]) -> float:
        losses = []
        for batch, share in map(self.world.share_of, batches):
            with torch.set_grad_enabled(self.is_compiled):  # or it would compile again
                losses.append(float(self.world.sum(self.loss(self._on_device(batch), share, learns=False))))
            if not math.isfinite(losses[-1]):
                self._stop(batch, "held-out loss")
        return sum(losses) / len(losses)

    @torch.no_grad()
    def _stop(self, batch: Batch, what: str) -> None:
        """Raises an error that names the first place where NaN or infinity appears."""
        batch, self.call, causes = self._on_device(batch), _call, []
        if not all(each.isfinite().all() for each in tensors_in(batch)):
            causes.append("the batch holds NaN or infinity")

        def look(place: str, _: object, __: object, output: Any) -> None:
            # A mask may hold -inf.
            if any((each.isnan() | (each == torch.inf)).any() for each in tensors_in(output)):
                causes.append(f"NaN or infinity first comes out of {place}")

        for whose, reader in zip(("teacher", "model"), reversed(self.readers), strict=True):
            for name, module in reader.model.named_modules():
                place = f"the {whose}'s {name}" if name else f"the {whose}"
                module.register_forward_hook(functools.partial(look, place))
            with Loss.autocast(self.device):
                reader(batch)
        found = [each for some in self.world.each(causes) for each in some]
        cause = found[0] if found else "every layer's output is finite, so the head or the gradient overflows"
        raise RuntimeError(f"the {what} is not finite: {cause}. The model is left as it was")
