"""thinmat.generate, beside transformers' own."""

import copy
import functools
import re

import pytest
import torch

import architectures
import thinmat
from test_architectures import distance
from thinmat._bench import speed
from thinmat._bench.dense_fusion import fused_like
from thinmat._integrations.transformers import step_attention, steps
from tiny_models import save_tiny_model, tiny_model, tokens, transformers

pytestmark = pytest.mark.filterwarnings("ignore")


def padded(device="cpu"):
    mask = torch.ones(2, 10, dtype=torch.long)
    mask[0, :3] = 0
    return {"input_ids": tokens(2, 10).to(device), "attention_mask": mask.to(device), "pad_token_id": 0}


def both(model, **settings):
    results = []
    for generate in (functools.partial(thinmat.generate, model), model.generate):
        torch.manual_seed(1)
        results.append(generate(**settings))
    return results


def full_layout(places, *_):
    return thinmat.BlockLayout.from_mask(torch.ones(1, places // 64), 64)


def traced_graphs(monkeypatch):
    """Steps are then traced but not compiled, which is quick. Gives the list that their graphs will join."""
    graphs = []
    torch.compiler.reset()
    tracing = torch.compile(
        steps._call_block, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    monkeypatch.setattr(steps, "_compiled_call", lambda: tracing)
    return graphs


def assert_same_logits(model, **settings):
    settings |= {"return_dict_in_generate": True, "output_logits": True, **padded(model.device)}
    ours, theirs = both(model, **settings)
    assert torch.equal(ours.sequences, theirs.sequences)
    assert distance(torch.stack(ours.logits), torch.stack(theirs.logits)) < 1e-4


@pytest.mark.parametrize(
    "name", [each for each in architectures.TRANSFORMERS if "CausalLM" in each or "LMHead" in each]
)
def test_an_architecture_gives_its_logits_or_is_refused(name, device):
    model = architectures.example(name)[0].to(device)
    if steps.why_not_static(model):
        assert re.search("Mpt|XLNet|Gemma3n|Gemma4|amba|Rwkv|Recurrent|Next|Lfm2", name)
        with pytest.raises(ValueError, match=r"model\.generate does"):
            thinmat.generate(model, **padded(device), max_new_tokens=2)
    else:
        assert_same_logits(model, max_new_tokens=5, disable_compile=True)


def test_a_prompt_attends_sparsely_and_its_steps_do_not(device, capsys):
    model = tiny_model(hidden_size=64, max_position_embeddings=256, initializer_range=0.2)
    model.to(device, torch.float16 if device.type == "cuda" else torch.float32)
    report = thinmat.sparsify_attention(model, keep=0.3, block=16, min_tokens=64)
    mask = torch.ones(2, 240, dtype=torch.long, device=device)
    mask[0, :20] = 0
    settings = {"return_dict_in_generate": True, "output_logits": True, "attention_mask": mask}
    settings |= {"max_new_tokens": 4, "prefix_allowed_tokens_fn": lambda *_: [7]}  # so that neither strays
    ours, theirs = both(model, input_ids=tokens(2, 240).to(device), **settings)
    assert distance(torch.stack(ours.logits), torch.stack(theirs.logits)) < 30 * torch.finfo(model.dtype).eps
    assert (report.sparse_calls, set(report.dense_calls)) == (6, {"short"})
    assert report.kept < 0.9
    assert "decoding" not in capsys.readouterr().err  # which would say that it is not compiled or captured


def test_the_cache_grows(device, monkeypatch):
    monkeypatch.setattr(steps, "SPARE_PLACES", 1)
    model = tiny_model("qwen2", initializer_range=0.2, max_position_embeddings=128).to(device)
    assert_same_logits(model, max_new_tokens=60, min_new_tokens=60)


@pytest.mark.gpu
@torch.no_grad()
def test_a_short_cache_uses_the_attention_kernel_only_beside_packed_layers():
    model, ids = tiny_model(hidden_size=256, initializer_range=0.05).half().cuda(), tokens(1, 9).cuda()
    thinmat.prune_model(model, method="magnitude")
    expected = copy.deepcopy(model).double()(ids).logits[:, -1]
    for is_packed in (False, True):
        if is_packed:
            thinmat.sparsify(model)
        decoder = steps.Steps(model, 9, is_compiled=False)
        decoder.prefill(ids[:, :-1])
        with thinmat.record_kernels() as kernels:
            assert distance(decoder.next(ids[:, -1]), expected) < 5e-3
        assert any("split_attention" in each for each in kernels) == is_packed


@pytest.mark.parametrize("is_compiled", [False, True])
@torch.no_grad()
def test_16_bit_steps_use_the_attention_kernel(device, is_compiled, monkeypatch, capsys):
    """With padding, a sliding window, shared key heads and a cache that grows."""
    monkeypatch.setattr(steps, "SPARE_PLACES", 1)
    monkeypatch.setattr(step_attention, "LEAST_DENSE_PLACES", 0)
    if device.type == "cpu":  # it stands in for a GPU
        monkeypatch.setattr(steps, "layout_for", full_layout)
        traced_graphs(monkeypatch)
    model = tiny_model("qwen2", initializer_range=0.1, max_position_embeddings=128).half()
    ids, mask = tokens(2, 68), torch.ones(2, 68, dtype=torch.long)
    mask[0, :20] = 0
    expected = copy.deepcopy(model).double()(ids, attention_mask=mask).logits
    decoder = steps.Steps(model.to(device), 68, is_compiled)
    decoder.prefill(ids[:, :60], mask[:, :60])
    with thinmat.record_kernels() as kernels:
        errors = [
            distance(decoder.next(ids[:, at].to(device)).cpu(), expected[:, at]) for at in range(60, 68)
        ]
    assert max(errors) < 5e-3
    runs = 8 if device.type == "cpu" else 4  # each size of the cache runs once, and is captured
    assert sum("attention" in each for each in kernels) == 3 * runs
    assert "slow" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "settings",
    [
        {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "top_k": 20, "num_return_sequences": 2},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "bad_words_ids": [[5]]},
        {"do_sample": True, "eos_token_id": list(range(3, 60)), "min_new_tokens": 2},
        {"max_new_tokens": 1},
    ],
)
def test_settings(device, settings):
    model = tiny_model().to(device)
    model.generation_config.update(**{"max_new_tokens": 20, "disable_compile": True} | settings)
    assert torch.equal(*both(model, **padded(device)))


def test_streamers_stop_strings_and_hooks(device, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(save_tiny_model(tmp_path))
    tokenizer.backend_tokenizer.decoder = pytest.importorskip("tokenizers").decoders.ByteLevel()
    model, calls = tiny_model(initializer_range=0.2).to(device), []
    settings = {"inputs": tokens(1, 5).to(device), "max_new_tokens": 20, "disable_compile": True}
    whole = model.generate(**settings)[0]
    last = next(at for at in range(8, 25) if tokenizer.decode(whole[at]).isalnum())

    class Streamer(list):
        def put(self, new):
            self.extend(new.flatten().tolist())

        def end(self):
            self.append(None)

    settings |= {"tokenizer": tokenizer, "stop_strings": [tokenizer.decode(whole[last])]}
    ours, theirs = both(model, **settings, streamer=(streamer := Streamer()))
    assert torch.equal(ours, theirs)
    assert ours.numel() <= last + 1
    assert streamer == [*ours[0].tolist(), None] * 2
    model.model.norm.register_forward_hook(lambda *_: calls.append(1))
    thinmat.generate(model, tokens(1, 5).to(device), max_new_tokens=6, min_new_tokens=6)
    assert len(calls) == 6


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"prompt_lookup_num_tokens": 2}, "assisted"),
        ({"output_hidden_states": True}, "output_hidden_states"),
        ({"past_key_values": transformers.DynamicCache()}, "past_key_values"),
        ({"inputs_embeds": torch.zeros(1, 4, 32)}, "inputs_embeds"),
    ],
)
def test_refusals(settings, words):
    with pytest.raises(ValueError, match=words):
        thinmat.generate(tiny_model(), tokens(1, 4), max_new_tokens=2, **settings)


@pytest.mark.parametrize("kind", ["PromptTuningConfig", "PrefixTuningConfig"])
def test_a_learned_prompt_is_refused(kind):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(
        tiny_model(), getattr(peft, kind)(task_type="CAUSAL_LM", num_virtual_tokens=2)
    )
    with pytest.raises(ValueError, match="learned prompt"):
        thinmat.generate(model, tokens(1, 4), max_new_tokens=2)


def test_autocast():
    model = tiny_model(initializer_range=0.1)
    settings = {"return_dict_in_generate": True, "output_logits": True, "sequence_bias": [[[5], 99.0]]}
    with torch.autocast("cpu", torch.bfloat16):
        results = both(model, **padded(), **settings, max_new_tokens=4)
    assert distance(*(torch.stack(each.logits) for each in results)) < 0.03


@torch.no_grad()
def test_one_compilation_serves_every_block_and_the_benchmark_checks_it(monkeypatch):
    graphs, sparse = traced_graphs(monkeypatch), tiny_model(initializer_range=0.1, hidden_size=128)
    thinmat.prune_model(sparse, method="magnitude")
    dense = copy.deepcopy(sparse)
    expected = dense(ids := tokens(2, 8)).logits
    thinmat.sparsify(sparse)
    with fused_like(dense, sparse):
        for model in (sparse, dense):
            decoder = steps.Steps(model, 8, is_compiled=True)
            decoder.prefill(ids[:, :5])
            assert max(distance(decoder.next(ids[:, at]), expected[:, at]) for at in (5, 6, 7)) < 1e-5
    rotary, sparse_block, norm, dense_block = (each.code for each in graphs)
    assert (".cos()" in rotary, "rsqrt" in norm) == (True, True)
    assert sparse_block.count("thinmat.fused_linear") == 2
    assert dense_block.count("_nn.linear(") == 4
    monkeypatch.setattr(
        steps,
        "_compiled_call",
        lambda: lambda part, args, kwargs: steps._call_block(part, (-args[0], *args[1:]), kwargs),
    )
    with pytest.raises(RuntimeError, match="from the eager ones"):
        speed._decode(sparse, is_compiled=True)


@torch.no_grad()
def test_a_new_layout_needs_no_new_compilation(monkeypatch):
    graphs, model = traced_graphs(monkeypatch), tiny_model().half()
    monkeypatch.setattr(steps, "layout_for", full_layout)
    for most in (64, 64, 128, 192, 256):
        decoder = steps.Steps(model, most, is_compiled=True)
        decoder.next(decoder.prefill(tokens(1, 5)).argmax(-1))
    assert sum("thinmat.attention" in each.code for each in graphs) == 2, "the first size, and then any"


@pytest.mark.gpu
def test_a_packed_model_decodes_as_a_graph(capfd):
    model = tiny_model(hidden_size=256, initializer_range=0.05).cuda().half()
    thinmat.prune_model(model, method="magnitude")
    thinmat.sparsify(model)
    settings = {"return_dict_in_generate": True, "output_logits": True, "min_new_tokens": 30}
    with thinmat.record_kernels() as kernels:
        ours = thinmat.generate(model, tokens(1, 5).cuda(), max_new_tokens=30, **settings)
    layers = [each for each in kernels if "attention" not in each and "layout" not in each]
    assert len(layers) == 3 * 3 * 4, "the prompt, the first step and its capture"
    assert len(kernels) == len(layers) + 2 * 3 + 1, "attention in the step and its capture, and one layout"
    assert "slow" not in capfd.readouterr().err
    assert distance(torch.stack(ours.logits, 1), model(ours.sequences).logits[:, 4:-1]) < 0.01
