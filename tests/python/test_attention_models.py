"""Models of transformers, attending by a pattern."""

import inspect
from functools import partial

import pytest
import torch

import thinmat
from thinmat import patterns

transformers = pytest.importorskip("transformers")

SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
LENGTH, BLOCK = 70, 16
WINDOW = partial(patterns.sliding_window, window=3)


def make_model(device, kind=None, **config):
    thinmat.register_attention("banded", WINDOW, BLOCK)
    if kind is None:
        kind, config = transformers.LlamaForCausalLM, {"num_key_value_heads": 2} | config
    model = kind(kind.config_class(**SIZES, initializer_range=0.2, attn_implementation="banded", **config))
    return model.to(device, torch.float16 if device.type == "cuda" else torch.float32).eval()


def make_inputs(device):
    real = torch.arange(LENGTH, device=device) >= torch.tensor([[0], [21]], device=device)
    return torch.randint(50, (2, LENGTH), device=device), real


def densely(model, tokens, real, causal=True):
    """The first output of the same model under the token-by-token mask."""
    blocks = (real.cumsum(1) - 1).clamp(min=0) // BLOCK  # counted from the first real token
    seen = WINDOW(-(-LENGTH // BLOCK)).to(real.device)[blocks[:, :, None], blocks[:, None]]
    seen = (seen.tril() if causal else seen)[:, None] & real[:, None, None]
    model.set_attn_implementation("sdpa")
    output = model(tokens, attention_mask=seen | torch.eye(LENGTH, dtype=torch.bool, device=real.device))[0]
    model.set_attn_implementation("banded")
    return output


def assert_close(got, expected):
    tolerance = 1e-4 if got.dtype == torch.float32 else 3e-2
    torch.testing.assert_close(got, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("cache", ["none", "dynamic", "static"])
@torch.no_grad()
def test_prefill_whole_or_in_chunks(device, cache, padded):
    model, (tokens, real) = make_model(device), make_inputs(device)
    real |= not padded
    past = transformers.DynamicCache() if cache == "dynamic" else transformers.StaticCache(model.config, 100)
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    options = {"use_cache": False} if cache == "none" else {keyword: past}
    with thinmat.record_kernels() as kernels:
        parts = [
            model(tokens[:, start:end], attention_mask=real[:, :end] if padded else None, **options).logits
            for start, end in ([(0, LENGTH)] if cache == "none" else [(0, 53), (53, LENGTH)])
        ]
    assert kernels
    assert "dense" not in kernels
    assert_close(torch.cat(parts, 1)[real], densely(model, tokens, real)[real])


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(
    "pattern",
    [
        WINDOW,
        patterns.bigbird,
        lambda blocks: patterns.longformer(blocks, min(blocks, 9), global_blocks=[blocks - 1]),
        lambda blocks: torch.stack([patterns.sliding_window(blocks, 1 + head) for head in range(4)]),
    ],
)
@torch.no_grad()
def test_generation_computes_the_model_of_the_forward_pass(device, cache, pattern):
    model, (tokens, real) = make_model(device), make_inputs(device)
    thinmat.register_attention("banded", pattern, BLOCK)
    options = {
        "max_new_tokens": 18,
        "min_new_tokens": 18,
        "do_sample": False,
        "cache_implementation": cache,
        "pad_token_id": 0,
    }
    options |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    got = model.generate(tokens, attention_mask=real.long(), **options)
    for sequence, logits, shown in zip(got.sequences, torch.stack(got.logits, 1), real, strict=True):
        alone = sequence[None, int((~shown).sum()) : -1]
        assert_close(logits.to(model.dtype), model(alone).logits[0, -18:])


@torch.no_grad()
def test_a_decoding_step_compiles_whole():
    model, (_, real) = make_model(torch.device("cpu")), make_inputs("cpu")
    attend = transformers.AttentionInterface()["banded"]
    layer, q, k = model.model.layers[0].self_attn, torch.randn(2, 4, 1, 8), torch.randn(2, 2, LENGTH, 8)
    compiled = torch.compile(lambda *given: attend(layer, *given)[0], fullgraph=True, backend="eager")
    assert_close(compiled(q, k, k, real), attend(layer, q, k, k, real)[0])


@torch.no_grad()
def test_padding_does_not_move_an_encoders_pattern():
    model, (tokens, real) = make_model(torch.device("cpu"), transformers.BertModel), make_inputs("cpu")
    thinmat.register_attention(
        "banded", lambda blocks: patterns.longformer(blocks, 1, global_blocks=[blocks - 1]), BLOCK
    )
    assert_close(model(tokens, attention_mask=real.flip(1))[0][1, :-21], model(tokens[1:, :-21])[0][0])


def test_an_encoder_trains():
    model, (tokens, real) = make_model(torch.device("cpu"), transformers.BertModel), make_inputs("cpu")
    outputs = model(tokens, attention_mask=real)[0][real], densely(model, tokens, real, causal=False)[real]
    assert_close(*outputs)
    weight = model.encoder.layer[0].attention.self.key.weight
    assert_close(*(torch.autograd.grad(each[:, 0].sum(), weight)[0] for each in outputs))
    with pytest.raises(NotImplementedError, match="dropout"):
        model.train()(tokens)


def test_a_layer_with_its_own_window_says_that_it_is_dense():
    model = make_model(
        torch.device("cpu"), transformers.MistralForCausalLM, num_key_value_heads=2, sliding_window=9
    )
    tokens, _ = make_inputs("cpu")
    with pytest.warns(UserWarning, match="attends densely"):
        got = model(tokens).logits
    model.set_attn_implementation("sdpa")
    assert_close(got, model(tokens).logits)


def test_bad_registrations():
    for name in "sdpa", "eager", "some/kernel":
        with pytest.raises(ValueError, match="is not free"):
            thinmat.register_attention(name, WINDOW)
    with pytest.raises(TypeError, match="expected a function"):
        thinmat.register_attention("banded", WINDOW(4))
    model = make_model(torch.device("cpu"))
    thinmat.register_attention("banded", lambda blocks: WINDOW(4), BLOCK)
    with pytest.raises(ValueError, match=r"pattern\(64\) gave \[4, 4\]"):
        model(make_inputs("cpu")[0])
