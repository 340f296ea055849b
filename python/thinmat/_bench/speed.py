"""Timing whole models. Dense and sparse get the same treatment, and take turns."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch

from thinmat._backend.console import tell
from thinmat._bench.compare import forward_pass
from thinmat._bench.timing import Turn, take_turns, wall_clock
from thinmat._compress.batches import Batch, device_of
from thinmat._compress.quality import main_output, run_seeded
from thinmat._compress.sampling import context_of
from thinmat._integrations.generate import generate
from thinmat._integrations.transformers.steps import Steps, accepted, compiling_blocks, why_not_static
from thinmat._models.survey import packed_layers

PROMPT_TOKENS = 32
PREFILL_TOKENS = {"cuda": 4096, "cpu": 256}
NEW_TOKENS = {"cuda": 128, "cpu": 8}


def _tokens(model: Any, count: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    vocabulary = model.config.get_text_config().vocab_size
    return torch.randint(vocabulary, (1, count), generator=generator).to(device_of(model))


def _lengths(model: Any) -> tuple[int, int]:
    """The prompt's tokens, and the new ones."""
    total = context_of(model, PROMPT_TOKENS + NEW_TOKENS[device_of(model).type])
    prompt = min(PROMPT_TOKENS, total // 2) if total <= PROMPT_TOKENS + 4 else PROMPT_TOKENS
    return prompt, total - prompt


def relative_error(got: torch.Tensor, expected: torch.Tensor) -> float:
    return float((got.float() - expected.float()).norm() / expected.float().norm())


def prompt_of(model: Any) -> torch.Tensor:
    return _tokens(model, _lengths(model)[0])


def output_error(model: Any, baseline: Any, batch: Batch) -> float:
    return relative_error(*(main_output(run_seeded(each, batch))[1] for each in (model, baseline)))


def most_logit_error(model: Any) -> float:
    """Deep models magnify the rounding of activations, so this tells only a wrong result from a right one.

    Unrelated logits are 1.4 apart. With x in fp8, 32 random blocks take any change of rounding to about 0.5.
    """
    return 0.8 if any(layer.weight.quantizes_x for layer in packed_layers(model).values()) else 0.15


def _check(model: Any, logits: torch.Tensor, eager: torch.Tensor) -> None:
    if not (error := relative_error(logits, eager)) <= most_logit_error(model):
        raise RuntimeError(f"its logits are {error:.0%} from the eager ones")


def _prefill(model: Any, is_compiled: bool) -> tuple[Turn, str]:
    device = device_of(model)
    tokens = _tokens(model, context_of(model, PREFILL_TOKENS[device.type]))
    arguments = accepted(model, use_cache=False, logits_to_keep=1)
    compiling = compiling_blocks(model) if is_compiled else contextlib.nullcontext

    def work() -> Any:
        with compiling():
            return model(tokens, **arguments).logits

    if is_compiled:
        _check(model, work(), model(tokens, **arguments).logits)
    repeats = 3 if tokens.is_cuda else 1  # so that the host runs ahead
    how = f"{tokens.numel()} tokens, " + ("compiled" if is_compiled else "eager")
    return lambda: wall_clock(work, device, repeats), how


def _decode(model: Any, is_compiled: bool) -> tuple[Turn, str]:
    """The step of thinmat.generate, with greedy search."""
    prompt, new_tokens = prompt_of(model), _lengths(model)[1]
    steps = Steps(model, prompt.numel() + new_tokens, is_compiled)
    steps.prefill(prompt[:, :-1])
    logits = steps.next(prompt[:, -1])
    if is_compiled and not steps.step.compiling:  # then neither side may be
        raise RuntimeError("this model's step could not be compiled")
    _check(model, logits, model(prompt, **accepted(model, use_cache=False)).logits[:, -1])

    def turn() -> float:
        us = wall_clock(lambda: steps.next(logits.argmax(-1)), prompt.device, new_tokens)
        steps.rewind(new_tokens)
        return us

    return turn, "a token, " + _words_for(steps.is_graph, is_compiled)


def _generate(model: Any, is_compiled: bool) -> tuple[Turn, str]:
    """A whole call, with its prompt and its capture."""
    prompt, new_tokens = prompt_of(model), _lengths(model)[1]
    settings = {
        "max_new_tokens": new_tokens,
        "min_new_tokens": new_tokens,
        "do_sample": False,
        "num_beams": 1,
    }
    settings |= {"pad_token_id": 0, "attention_mask": torch.ones_like(prompt)}  # type: ignore[dict-item]
    is_ours = not why_not_static(model)

    def work() -> None:
        if is_ours:
            generate(model, prompt, disable_compile=not is_compiled, **settings)
        else:
            model.generate(prompt, **settings)

    how = "a token of " + (f"thinmat.generate, {_words_for(False, is_compiled)}" if is_ours else "generate")
    return lambda: wall_clock(work, prompt.device) / new_tokens, how


def _words_for(is_graph: bool, is_compiled: bool) -> str:
    return ("compiled" if is_compiled else "eager") + (", as a CUDA graph" if is_graph else "")


def _turns(what: str, models: Mapping[str, Any], compiles: bool) -> dict[str, tuple[Turn, str]]:
    make = {"prefill": _prefill, "decode": _decode, "generate": _generate}[what]
    if what == "decode" and any(map(why_not_static, models.values())):
        make = _generate
    if compiles and all(device_of(model).type == "cuda" for model in models.values()):
        try:
            return {name: make(model, True) for name, model in models.items()}
        except Exception as error:  # compilers refuse some architectures, in many ways
            tell(f"{what} is timed without the compiler: {repr(error)[:200]}")
    return {name: make(model, False) for name, model in models.items()}


@torch.no_grad()
def measure_speed(
    what: str, dense: Any, sparse: Any, batch: Batch | None = None, compiles_prefill: bool = False
) -> dict[str, Any]:
    """`what` is prefill, decode or generate for a language model, or forward for any model on `batch`."""
    models = {"dense": dense, "sparse": sparse}
    if what == "forward" and batch is not None:
        turns = {name: (forward_pass(model, batch), "one batch, eager") for name, model in models.items()}
    else:
        turns = _turns(what, models, compiles_prefill or what != "prefill")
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
