"""Small random decoders, a tokenizer of bytes, and text for them."""

import json
import random

import pytest
import torch

from thinmat import _cli

transformers = pytest.importorskip("transformers")

VOCABULARY = 256
_COMMON = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_SIZES = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "max_position_embeddings": 64}
_GATED = {**_SIZES, "intermediate_size": 48, "num_key_value_heads": 2}
SETTINGS = {
    "llama": {**_GATED, "tie_word_embeddings": True},
    "qwen2": {**_GATED, "use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    "qwen3": {**_GATED, "head_dim": 8},
    "mistral": {**_GATED, "sliding_window": 8},
    "opt": {**_SIZES, "ffn_dim": 48, "word_embed_proj_dim": 16},
    "gpt2": {"n_embd": 32, "n_layer": 3, "n_head": 4, "n_positions": 64},
    "gpt_neox": {**_SIZES, "intermediate_size": 48},
    "bloom": {"hidden_size": 32, "n_layer": 3, "n_head": 4},
    "mixtral": {**_GATED, "num_local_experts": 2},
}


def tiny_model(kind="llama", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **(_COMMON | SETTINGS[kind] | changes))
    return transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)


def save_tiny_model(folder, kind="llama", dtype=torch.float32, **changes):
    from tokenizers import Tokenizer, models, pre_tokenizers

    tiny_model(kind, **changes).to(dtype).save_pretrained(folder)
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


def tokens(windows, length=32, seed=0):
    return torch.randint(3, 40, (windows, length), generator=torch.Generator().manual_seed(seed))


def prose(words):
    vocabulary = ["half", "of", "the", "weights", "are", "zero", "and", "naïve", "kernels", "skip", "them.\n"]
    return " ".join(random.Random(0).choices(vocabulary, k=words))


def command(capsys, *arguments):
    """Runs thinmat here, and returns its JSON with the text that it printed."""
    capsys.readouterr()
    status = _cli.main([*map(str, arguments), "--json"])
    printed = capsys.readouterr()
    assert status == 0, printed.err
    return json.loads(printed.out) | {"text": printed.err}


def refusal(capsys, *arguments):
    """Runs thinmat here, and returns its one line of complaint."""
    capsys.readouterr()
    try:
        status = _cli.main(list(map(str, arguments)))
    except SystemExit as stop:
        status = stop.code
    printed = capsys.readouterr()
    assert (status, printed.out, printed.err.count("\n")) == (2, "", 1), printed
    return printed.err
