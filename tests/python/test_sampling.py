"""A language model writing its own text."""

import random

import pytest
import torch

from thinmat._compress import sampling
from thinmat._compress.sampling import Writer, draw, sample_text, writes_text
from tiny_models import save_tiny_model, tiny_model, transformers

OTHERS = {
    "mamba": {"hidden_size": 16, "num_hidden_layers": 2, "state_size": 4},
    "lfm2": {
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "intermediate_size": 32,
        "layer_types": ["conv", "full_attention"],
    },
}


def opinionated(kind):
    """Its predictions depend strongly on what came before."""
    if kind in OTHERS:
        config = transformers.AutoConfig.for_model(kind, vocab_size=256, eos_token_id=2, **OTHERS[kind])
        model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    else:
        model = tiny_model(kind)
    for weight in model.parameters():
        if weight.dim() > 1:
            weight.normal_(std=0.3)
    return model


def test_tokens_are_drawn_with_their_probabilities(device):
    logits = torch.randn(700) * 3
    logits[-5:] = -torch.inf
    uniform = (torch.arange(20_000) + 0.5) / 20_000
    tokens = draw(logits.expand(len(uniform), -1).to(device), uniform[:, None].to(device))
    shares = tokens.flatten().bincount(minlength=700).cpu() / len(uniform)
    assert (shares - logits.double().softmax(0)).abs().max() < 1e-4
    assert not shares[-5:].any()


@pytest.mark.parametrize(
    ("kind", "is_static"),
    [("llama", True), ("mistral", True), ("gpt2", True), ("bloom", False), ("mamba", False), ("lfm2", False)],
)
def test_each_token_comes_from_the_models_own_prediction(kind, is_static, device, monkeypatch):
    monkeypatch.setattr("thinmat._compress.decoding.PLACES_PER_GRAPH", 8)
    monkeypatch.setattr(sampling, "MOST_ROWS", 2)
    model = opinionated(kind).to(device)
    model.generation_config.repetition_penalty = 5.0
    with Writer(model, 24) as writer:
        tokens = writer.write(range(3))
        assert bool(writer.cache_bytes) == is_static
        if is_static and device.type == "cuda":
            assert all(each.graph is not None for each in writer.decoder.graphs.values())
    uniform = torch.stack([writer._plan(each)[1] for each in range(3)])
    logits = model(tokens.to(device)).logits[:, 1:-1].double().cpu()
    logits[..., 2] = -torch.inf
    expected = (logits.softmax(-1).cumsum(-1) <= uniform[:, 2:, None]).sum(-1)
    assert (tokens[:, 2:] == expected).float().mean() > 0.95


def test_sampling_is_seeded_and_disturbs_nothing():
    model = opinionated("llama").train()
    before = torch.get_rng_state(), random.getstate(), model.config.to_dict()
    tokens = sample_text(model, 4, 16)
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1:] == (random.getstate(), model.config.to_dict())
    assert model.training
    assert model.config._attn_implementation == "sdpa"
    assert torch.equal(tokens[:2], sample_text(model, 2, 16))
    assert not torch.equal(tokens, sample_text(model, 4, 16, seed=1))


def test_the_stored_tokenizer_gives_varied_openings_and_chat_turns(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(save_tiny_model(tmp_path))
    tokenizer.chat_template = "<user>{{ messages[0].content }}<bot>"
    tokenizer.save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    texts = ["".join(tokenizer.convert_ids_to_tokens(row)) for row in sample_text(model, 100, 40).tolist()]
    assert len({text[:12] for text in texts}) > 50
    for start in ("<user>", ("class", "import", "def"), "The"):
        assert any(text.startswith(start) for text in texts)


def test_only_causal_language_models_write():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 32}
    bert = transformers.BertLMHeadModel(transformers.BertConfig(**sizes))
    xlnet = transformers.XLNetLMHeadModel(
        transformers.XLNetConfig(vocab_size=32, d_model=8, n_layer=1, n_head=1, d_inner=8)
    )
    music = transformers.MusicgenForCausalLM(
        transformers.MusicgenDecoderConfig(**sizes, ffn_dim=8, pad_token_id=0, bos_token_id=0)
    )
    assert not any(map(writes_text, [bert, xlnet, music, tiny_model().model, torch.nn.Linear(2, 2)]))
    with pytest.raises(TypeError, match="not a causal language model"):
        sample_text(bert, 1, 8)
    with pytest.raises(ValueError, match="longer than the model's context"):
        sample_text(tiny_model(), 1, 65)


@pytest.mark.gpu
def test_a_writer_keeps_within_the_memory_that_the_process_may_use():
    model = tiny_model(vocab_size=2**15).cuda()
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 2**29
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        with sampling.Writer(model, 8) as writer:
            assert writer.most_rows < sampling.MOST_ROWS / 4
            assert writer.write(range(writer.most_rows)).shape == (writer.most_rows, 8)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
