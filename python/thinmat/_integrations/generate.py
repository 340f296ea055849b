"""transformers' `generate`, with the host out of the way.

transformers prepares the inputs, the logits processors and the stopping criteria as usual, and then hands its
loop over. This one starts the model's next step before it asks whether to stop, so the GPU never waits.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from thinmat._compress.sampling import context_of

_CACHES = "cache", "past_key_values", "cache_params"
_KNOWN = {"attention_mask", "position_ids", "cache_position", "use_cache", "logits_to_keep", *_CACHES}


def generate(model: Any, inputs: Tensor | None = None, *, streamer: Any = None, **settings: Any) -> Any:
    """As `model.generate(inputs, ...)`, for a causal language model of transformers, packed or not.

    On a GPU each new token is one CUDA graph of compiled blocks. The first call in a process compiles them,
    unless `disable_compile=True`. It does greedy search and sampling, and raises ValueError for what it
    cannot do, such as beam search. The result has no cache, and nothing stays on the model or the GPU.
    """
    if not hasattr(model, "generate") or not hasattr(model, "generation_config"):
        raise TypeError(f"model is a {type(model).__name__}; expected a language model of transformers")
    for name in ("assistant_model", "synced_gpus", "token_healing", "custom_generate", *_CACHES):
        if (given := settings.pop(name, None)) is not None and given is not False:
            raise _refusal(f"the argument {name}")
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        raise _refusal("a learned prompt")  # peft adds it in transformers' own loop
    if settings.get("cache_implementation") == "paged":
        raise _refusal("a paged cache")
    if (tokenizer := settings.pop("tokenizer", None)) is not None:
        _resolve_stop_strings(model, tokenizer, settings)
    loop = functools.partial(_loop, streamer)
    return model.generate(inputs=inputs, streamer=streamer, custom_generate=loop, **settings)


def _resolve_stop_strings(model: Any, tokenizer: Any, settings: dict[str, Any]) -> None:
    """transformers drops the tokenizer when it is given a loop, so they become a criterion here."""
    import transformers

    configs = settings.get("generation_config"), model.generation_config
    usual = next((each.stop_strings for each in configs if each and each.stop_strings), None)
    if strings := settings.get("stop_strings", usual):
        criteria = [
            *(settings.get("stopping_criteria") or ()),
            transformers.StopStringCriteria(tokenizer, strings),
        ]
        settings |= {"stop_strings": None, "stopping_criteria": transformers.StoppingCriteriaList(criteria)}


def _refusal(what: str) -> ValueError:
    return ValueError(f"thinmat.generate does not take {what}; model.generate does")


def _check(model: Any, config: Any, arguments: dict[str, Any]) -> None:
    from thinmat._integrations.transformers.steps import why_not_static

    if (mode := config.get_generation_mode().value) not in ("greedy_search", "sample"):
        raise _refusal(mode.replace("_", " "))
    if reason := why_not_static(model):
        raise _refusal(reason)
    for name in ("output_attentions", "output_hidden_states", "prefill_chunk_size"):
        if getattr(config, name, None):
            raise _refusal(name)
    if config.cache_implementation not in (None, "dynamic", "static", "hybrid", "sliding_window"):
        raise _refusal(f"cache_implementation={config.cache_implementation!r}")
    for name, value in arguments.items():
        if name not in _KNOWN and value is not None and not (isinstance(value, dict) and not value):
            raise _refusal(f"the argument {name}")


def _loop(
    streamer: Any,
    model: Any,
    input_ids: Any,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **arguments: Any,
) -> Any:
    from transformers.generation.utils import GenerateDecoderOnlyOutput

    from thinmat._integrations.transformers.steps import Steps

    _check(model, config := generation_config, arguments)
    device, most = input_ids.device, stopping_criteria.max_length or 2**62
    steps = Steps(model, most, is_compiled=model.device.type == "cuda" and not config.disable_compile)
    logits = steps.prefill(input_ids, arguments.get("attention_mask"), arguments.get("position_ids"))
    is_open = torch.ones(len(input_ids), dtype=torch.bool, device=device)
    pads = any(hasattr(each, "eos_token_id") for each in stopping_criteria)
    keeps = config.return_dict_in_generate
    all_scores: Any = () if keeps and config.output_scores else None
    all_logits: Any = () if keeps and config.output_logits else None
    context, arrived = context_of(model, most - 1), torch.cuda.Event() if input_ids.is_cuda else None
    while True:
        scores = logits_processor(input_ids, logits := logits.to(device, copy=True))
        all_scores = None if all_scores is None else (*all_scores, scores)
        all_logits = None if all_logits is None else (*all_logits, logits)
        tokens = scores.softmax(-1).multinomial(1)[:, 0] if config.do_sample else scores.argmax(-1)
        if pads:
            tokens = torch.where(is_open, tokens, config._pad_token_tensor.to(device))
        input_ids = torch.cat([input_ids, tokens[:, None]], 1)
        is_open = is_open & ~stopping_criteria(input_ids, all_scores)
        news = torch.stack([tokens, is_open]).to("cpu", non_blocking=True)
        if arrived:
            arrived.record(torch.cuda.current_stream(device))
        if is_ahead := arrived and input_ids.shape[1] <= context:
            logits = steps.next(tokens)  # wasted if these were the last tokens
        if arrived:
            arrived.synchronize()
        if streamer is not None:
            streamer.put(news[0])
        if not news[1].any():
            break
        if not is_ahead:
            logits = steps.next(tokens)
    if streamer is not None:
        streamer.end()
    return GenerateDecoderOnlyOutput(input_ids, all_scores, all_logits) if keeps else input_ids
