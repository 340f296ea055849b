"""Timing whole models. Dense and sparse get the same treatment, and take turns."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import transformers

from thinmat._backend.console import tell
from thinmat._bench.compare import forward_pass
from thinmat._bench.timing import Turn, captured, take_turns, wall_clock
from thinmat._compress.batches import Batch, device_of
from thinmat._compress.quality import main_output, run_seeded
from thinmat._compress.replay import find_blocks, intercepted
from thinmat._compress.sampling import context_of

PROMPT_TOKENS = 32
PREFILL_TOKENS = {"cuda": 2048, "cpu": 256}
NEW_TOKENS = {"cuda": 128, "cpu": 8}


def _tokens(model: Any, count: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    vocabulary = model.config.get_text_config().vocab_size
    return torch.randint(vocabulary, (1, count), generator=generator).to(device_of(model))


def _accepted(model: Any, **arguments: Any) -> dict[str, Any]:
    """Architectures and releases of transformers differ in which of these they take."""
    parameters = inspect.signature(model.forward).parameters
    return {name: value for name, value in arguments.items() if name in parameters}


def _lengths(model: Any) -> tuple[int, int]:
    """The prompt's tokens, and the new ones."""
    total = context_of(model, PROMPT_TOKENS + NEW_TOKENS[device_of(model).type])
    prompt = min(PROMPT_TOKENS, total // 2) if total <= PROMPT_TOKENS + 4 else PROMPT_TOKENS
    return prompt, total - prompt


def prefill(model: Any) -> tuple[Turn, str]:
    device = device_of(model)
    tokens = _tokens(model, context_of(model, PREFILL_TOKENS[device.type]))
    arguments = _accepted(model, use_cache=False, logits_to_keep=1)
    return lambda: wall_clock(lambda: model(tokens, **arguments), device), f"{tokens.numel()} tokens, eager"


@contextlib.contextmanager
def _compiled_blocks(model: Any, cache: Any) -> Iterator[None]:
    """Each block sees a cache of its own layer alone. All then look alike, and share one compilation."""
    blocks = list(find_blocks(model).values())
    numbered: dict[Any, object] = {
        each: each.layer_idx for block in blocks for each in block.modules() if hasattr(each, "layer_idx")
    }
    compiled = torch.compile(
        lambda block, args, kwargs: type(block).forward(block, *args, **kwargs), dynamic=False
    )

    def run(index: int, _: object, /, *args: Any, **kwargs: Any) -> Any:
        own = copy.copy(cache)
        own.layers = [cache.layers[index]]
        args = tuple(own if each is cache else each for each in args)
        return compiled(
            blocks[index], args, {key: own if each is cache else each for key, each in kwargs.items()}
        )

    try:
        for each in numbered:
            each.layer_idx = 0
        with intercepted(blocks, run):
            yield
    finally:
        for each, number in numbered.items():
            each.layer_idx = number


class Decoder:
    """Greedy decoding of one sequence, with all its state at fixed addresses."""

    def __init__(self, model: Any) -> None:
        self.model, (prompt, self.new_tokens) = model, _lengths(model)
        self.prompt = _tokens(model, prompt)
        self.cache = transformers.StaticCache(config=model.config, max_cache_len=prompt + self.new_tokens)
        self.token, self.position = self.prompt[:, :1].clone(), self.prompt[0, :1].clone()

    def _forward(self, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        places = _accepted(self.model, position_ids=positions[None], cache_position=positions)
        cache = _accepted(self.model, cache=self.cache, cache_params=self.cache) or {
            "past_key_values": self.cache
        }
        logits: torch.Tensor = self.model(tokens, use_cache=True, **cache, **places).logits
        return logits[:, -1]

    def restart(self) -> None:
        self.cache.reset()
        self._forward(self.prompt, torch.arange(self.prompt.numel(), device=self.prompt.device))
        self.token.copy_(self.prompt[:, :1])
        self.position.fill_(self.prompt.numel())

    def step(self) -> None:
        self.logits = self._forward(self.token, self.position)
        self.token.copy_(self.logits.argmax(-1, keepdim=True))
        self.position += 1

    def first_logits(self, step: Callable[[], object]) -> torch.Tensor:
        self.restart()
        step()
        return self.logits.float().clone()


def relative_error(got: torch.Tensor, expected: torch.Tensor) -> float:
    return float((got.float() - expected.float()).norm() / expected.float().norm())


def prompt_of(model: Any) -> torch.Tensor:
    return _tokens(model, _lengths(model)[0])


def output_error(model: Any, baseline: Any, batch: Batch) -> float:
    return relative_error(*(main_output(run_seeded(each, batch))[1] for each in (model, baseline)))


# Deep models magnify the rounding of 16-bit activations, so this tells only a wrong result from a right one.
MOST_LOGIT_ERROR = 0.15


def compiled_step(decoder: Decoder) -> Callable[[], object]:
    """The step with its small operations fused, and on a GPU as a CUDA graph. It is checked against eager."""
    expected = decoder.first_logits(decoder.step)

    def step() -> None:
        with _compiled_blocks(decoder.model, decoder.cache):
            decoder.step()

    decoder.restart()
    step()
    replay = captured(step) if decoder.token.is_cuda else step
    if not (error := relative_error(decoder.first_logits(replay), expected)) <= MOST_LOGIT_ERROR:
        raise RuntimeError(f"its logits are {error:.0%} from the eager ones")
    return replay


def decode(model: Any, *, is_compiled: bool) -> tuple[Turn, str]:
    decoder = Decoder(model)
    step = compiled_step(decoder) if is_compiled else decoder.step

    def turn() -> float:
        decoder.restart()
        return wall_clock(step, device_of(model), decoder.new_tokens)

    return turn, "a token, " + ("compiled, as a CUDA graph" if is_compiled else "eager")


def generate(model: Any) -> tuple[Turn, str]:
    """transformers compiles the whole model on a GPU, which takes minutes for a large one."""
    prompt_tokens, new_tokens = _lengths(model)
    prompt, device = _tokens(model, prompt_tokens), device_of(model)
    settings = {
        "max_new_tokens": new_tokens,
        "min_new_tokens": new_tokens,
        "do_sample": False,
        "pad_token_id": 0,
    }

    def work() -> None:
        model.generate(
            prompt, attention_mask=torch.ones_like(prompt), cache_implementation="static", **settings
        )

    work()
    how = "a token, static cache, " + ("compiled" if device.type == "cuda" else "eager")
    return lambda: wall_clock(work, device) / new_tokens, how


def _decode_turns(models: Mapping[str, Any]) -> dict[str, tuple[Turn, str]]:
    if all(device_of(model).type == "cuda" for model in models.values()):
        try:
            return {name: decode(model, is_compiled=True) for name, model in models.items()}
        except Exception as error:  # compilers and graph capture refuse some architectures, in many ways
            tell(f"decoding is timed eagerly, as it cannot be a CUDA graph: {repr(error)[:200]}")
    return {name: decode(model, is_compiled=False) for name, model in models.items()}


@torch.no_grad()
def measure_speed(what: str, dense: Any, sparse: Any, batch: Batch | None = None) -> dict[str, Any]:
    """`what` is prefill, decode or generate for a language model, or forward for any model on `batch`."""
    models = {"dense": dense, "sparse": sparse}
    if what == "forward" and batch is not None:
        turns = {name: (forward_pass(model, batch), "one batch, eager") for name, model in models.items()}
    elif what == "decode":
        turns = _decode_turns(models)
    else:
        turns = {name: (prefill if what == "prefill" else generate)(model) for name, model in models.items()}
    for turn, _ in turns.values():
        turn()  # warms up
    results: dict[str, Any] = {"how": turns["sparse"][1]}
    for name, timing in take_turns({name: turn for name, (turn, _) in turns.items()}, seconds=3).items():
        results |= {f"{name}_ms": timing.us / 1e3, f"{name}_spread": timing.spread}
    return results | {"speedup": results["dense_ms"] / results["sparse_ms"]}


def speed_row(what: str, speed: Mapping[str, Any]) -> list[object]:
    """(what, dense, sparse, ratio)"""
    times = [
        f"{speed[f'{name}_ms']:.2f} ms +-{speed[f'{name}_spread'] / 2:.0%}" for name in ("dense", "sparse")
    ]
    return [f"{what}, {speed['how']}", *times, f"{speed['speedup']:.2f}x as fast"]
