"""sparsify_attention, on tiny random models of transformers and diffusers."""

import copy
import pickle

import pytest
import torch

import thinmat
from architectures import of_transformers
from tiny_models import tiny_model, tokens, transformers

SMALL = {"min_tokens": 100, "block": 16}
EXACT = {"error": 0, **SMALL}


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def placed(thing, device):
    if isinstance(thing, dict):
        return {name: placed(each, device) for name, each in thing.items()}
    is_float = isinstance(thing, torch.nn.Module) or thing.is_floating_point()
    return thing.to(device).to(torch.float16) if is_float and device.type == "cuda" else thing.to(device)


def assert_same(got, expected):
    assert (got - expected).float().norm() < (1e-2 if got.is_cuda else 1e-4) * expected.float().norm()


def decoder(device, kind="llama", **changes):
    return placed(tiny_model(kind, max_position_embeddings=512, **changes), device)


def test_a_decoder_is_sparse_alone_and_until_undone(device):
    model, ids = decoder(device), tokens(2, 333).to(device)
    twin = type(model)(model.config).to(device, model.dtype)  # shares the config
    dense, twins = model(ids).logits, twin(ids).logits
    thinmat.sparsify_attention(model, keep=0.9, **SMALL)
    report = thinmat.sparsify_attention(model, keep=0.2, fill=False, **SMALL)
    sparse = model(ids).logits
    assert not torch.equal(sparse, dense)
    assert torch.equal(twin(ids).logits, twins)
    model(ids[:, :50])
    assert (report.sparse_calls, report.dense_calls) == (3, {"short": 3})
    assert 0.2 < report.kept < 0.7
    assert 0 < report.error <= report.worst_error
    assert "3 of 6 attention calls were sparse" in str(report)
    assert "3 dense: short input" in str(report)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    report.undo()
    assert torch.equal(model(ids).logits, dense)
    assert model.config._attn_implementation == "sdpa"
    assert all(torch.equal(each(ids).logits, sparse) for each in copies)
    assert report.sparse_calls == 3


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(("pad", "least"), [(0, 100), (75, 100), (0, 999)])
def test_generating_with_padding_and_caches(device, cache, pad, least):
    model, ids = decoder(device), tokens(2, 250).to(device)
    real = (torch.arange(250) >= torch.tensor([[0], [pad]])).long().to(device)
    options = {"max_new_tokens": 2, "cache_implementation": cache, "disable_compile": True}
    options |= {"attention_mask": real, "output_logits": True, "return_dict_in_generate": True}
    dense = torch.stack(model.generate(ids, **options).logits)
    report = thinmat.sparsify_attention(model, 0, min_tokens=least)
    assert_same(torch.stack(model.generate(ids, **options).logits), dense)
    assert report.sparse_calls == 6 - report.dense_calls["short"] == (3 if least < 250 else 0)


def test_a_prompt_in_chunks(device):
    model, ids = decoder(device), tokens(1, 300).to(device)
    dense = model(ids).logits[:, 130:]
    report = thinmat.sparsify_attention(model, **EXACT)
    assert_same(model(ids[:, 130:], None, None, model(ids[:, :130]).past_key_values).logits, dense)
    assert report.sparse_calls == 6


@pytest.mark.parametrize("pad", [0, 9])
def test_layers_that_take_only_the_last_queries(pad):
    if not hasattr(transformers, "Gemma4ForCausalLM"):
        pytest.skip("this release of transformers lacks Gemma 4")
    layers = {"num_hidden_layers": 2, "num_kv_shared_layers": 1, "layer_types": ["full_attention"] * 2}
    model = of_transformers("Gemma4ForCausalLM", global_head_dim=8, **layers)
    inputs = {
        "input_ids": tokens(1, 60),
        "attention_mask": torch.arange(60)[None] >= pad,
        "logits_to_keep": 5,
    }
    dense = model(**inputs).logits
    report = thinmat.sparsify_attention(model, 0, min_tokens=50)
    assert_same(model(**inputs).logits, dense)
    assert report.sparse_calls


def test_windows_and_causal_training_run_densely(device):
    model, ids = decoder(device, "qwen2"), tokens(2, 200).to(device)
    real = (torch.arange(200, device=device) < 190).expand(2, -1)
    dense = model(ids, real).logits[:, :190]
    report = thinmat.sparsify_attention(model, **EXACT)
    assert_same(model(ids, real).logits[:, :190], dense)
    assert (report.sparse_calls, report.dense_calls) == (1, {"mask": 2})
    report.reset()
    assert_same(model.train()(ids, real).logits[:, :190], dense)
    assert (report.sparse_calls, report.dense_calls) == (0, {"mask": 2, "training": 1})


def test_an_encoder_and_its_cross_attention(device):
    sizes = {
        "encoder_layers": 1,
        "decoder_layers": 1,
        "encoder_attention_heads": 2,
        "decoder_attention_heads": 2,
    }
    config = transformers.BartConfig(
        vocab_size=50, d_model=32, encoder_ffn_dim=32, decoder_ffn_dim=32, **sizes
    )
    model, ids = placed(transformers.BartModel(config).eval(), device), tokens(2, 200).to(device)
    inputs = ids, torch.arange(200, device=device) < torch.tensor([[200], [77]], device=device), ids[:, :120]
    dense = model(*inputs)[0]
    report = thinmat.sparsify_attention(model, **EXACT)
    assert_same(model(*inputs)[0], dense)
    assert (report.sparse_calls, report.dense_calls) == (2, {"cross": 1})


def orders_taken(monkeypatch):
    from thinmat._models import attention

    seen, attend = [], attention.attend_within
    monkeypatch.setattr(
        attention, "attend_within", lambda *a, **k: seen.append(k["tiles"]) or attend(*a, **k)
    )
    return seen


def test_an_image_is_taken_in_tiles(device, monkeypatch):
    config = transformers.Dinov2Config(
        hidden_size=32, num_hidden_layers=1, num_attention_heads=2, patch_size=2
    )
    model, pixels = (
        placed(transformers.Dinov2Model(config).eval(), device),
        placed(torch.randn(1, 3, 24, 40), device),
    )
    dense, seen = model(pixels)[0], orders_taken(monkeypatch)
    thinmat.sparsify_attention(model, **EXACT)
    assert_same(model(pixels)[0], dense)
    assert seen[0].start == 1
    assert seen[0].order[:10].tolist() == [*range(0, 160, 20), 1, 21]


def test_what_cannot_be_done_is_refused():
    with pytest.raises(TypeError, match="auto_attention"):
        thinmat.sparsify_attention(torch.nn.Linear(2, 2))
    with pytest.raises(NotImplementedError, match="attention interface"):
        thinmat.sparsify_attention(tiny_model("bloom"))
    with pytest.raises(ValueError, match="dense_steps is 10"):
        thinmat.sparsify_attention(tiny_model(), dense_steps=10)


def denoiser(name, device, layers=1):
    """The model, its inputs late in a diffusion, where its grid starts, and its other calls."""
    diffusers = pytest.importorskip("diffusers")
    heads = {"num_attention_heads": 2, "attention_head_dim": 16, "in_channels": 4, "num_layers": layers}
    inputs = {"hidden_states": torch.randn(2, 4, 5, 14, 18), "encoder_hidden_states": torch.randn(2, 12, 16)}
    inputs |= {"timestep": torch.tensor([500, 500])}
    pooled, start, others = {"pooled_projections": torch.randn(2, 8)}, 0, {}
    if name == "wan":
        model = diffusers.WanTransformer3DModel(**heads, out_channels=4, text_dim=16, freq_dim=16, ffn_dim=32)
        others = {"cross": 1}
    elif name == "flux":
        model = diffusers.FluxTransformer2DModel(
            **heads,
            num_single_layers=1,
            joint_attention_dim=16,
            pooled_projection_dim=8,
            axes_dims_rope=(4, 6, 6),
        )
        places = torch.cartesian_prod(*map(torch.arange, (1, 15, 21))).float()
        inputs |= pooled | {"hidden_states": torch.randn(2, 315, 4), "timestep": torch.tensor([0.5, 0.5])}
        inputs, start = inputs | {"img_ids": places, "txt_ids": torch.zeros(12, 3)}, 12
    else:
        model = diffusers.HunyuanVideoTransformer3DModel(
            **heads,
            out_channels=4,
            num_single_layers=1,
            num_refiner_layers=1,
            text_embed_dim=16,
            pooled_projection_dim=8,
            rope_axes_dim=(4, 6, 6),
            guidance_embeds=False,
        )
        inputs |= pooled | {"encoder_attention_mask": torch.arange(12) < torch.tensor([[12], [5]])}
        others = {"short": 1}
    return placed(model.eval(), device), placed(inputs, device), start, others


@pytest.mark.parametrize("name", ["wan", "flux", "hunyuan_video"])
def test_a_denoiser(device, name, monkeypatch):
    model, inputs, start, others = denoiser(name, device)
    dense, seen, calls = model(**inputs)[0], orders_taken(monkeypatch), 1 if name == "wan" else 2
    report = thinmat.sparsify_attention(model, **EXACT)
    assert_same(model(**inputs)[0], dense)
    assert (report.sparse_calls, report.dense_calls) == (calls, others)
    assert (seen[0].start, len(seen[0].order)) == (start, 315)

    report = thinmat.sparsify_attention(model, keep=0.3, **SMALL)
    sparse = model(**inputs)[0]
    assert not torch.equal(sparse, dense)
    assert 0.3 <= report.kept < 0.5
    assert torch.equal(copy.deepcopy(model)(**inputs)[0], sparse)
    first = model(**inputs | {"timestep": 2 * inputs["timestep"]})[0]
    assert (report.sparse_calls, report.dense_calls["first_steps"]) == (calls, calls)
    report.undo()
    assert torch.equal(model(**inputs)[0], dense)
    assert torch.equal(model(**inputs | {"timestep": 2 * inputs["timestep"]})[0], first)


def test_a_pipeline_starts_each_run_densely():
    model = denoiser("wan", torch.device("cpu"))[0]
    from diffusers import FlowMatchEulerDiscreteScheduler, WanPipeline

    pipeline = WanPipeline(None, None, None, FlowMatchEulerDiscreteScheduler(shift=20), model)
    pipeline.set_progress_bar_config(disable=True)
    report = thinmat.sparsify_attention(pipeline, dense_steps=0.25, **SMALL)
    sizes = {"height": 112, "width": 144, "num_frames": 9, "num_inference_steps": 4}
    for _ in range(2):
        pipeline(prompt_embeds=torch.randn(1, 12, 16), guidance_scale=1, output_type="latent", **sizes)
    assert (report.sparse_calls, report.dense_calls) == (6, {"cross": 8, "first_steps": 2})


def test_one_compiled_graph_serves_every_step(device):
    model, inputs, *_ = denoiser("wan", device)
    steps = [inputs | {"timestep": inputs["timestep"] * factor} for factor in (2, 1)]
    report = thinmat.sparsify_attention(model, keep=0.3, **SMALL)
    expected = [model(**each)[0] for each in steps]
    report.reset()
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for step, result, stance in zip(steps, expected, ("default", "fail_on_recompile"), strict=True):
        with torch.compiler.set_stance(stance):
            assert_same(compiled(**step)[0], result)
    assert (report.sparse_calls, report.dense_calls) == (1, {"cross": 2, "first_steps": 1})


def test_repeated_blocks_share_one_compiled_graph(device):
    model, inputs, *_ = denoiser("wan", device, layers=3)
    report, graphs = thinmat.sparsify_attention(model, keep=0.3, **SMALL), []
    torch.compiler.reset()
    model.compile_repeated_blocks(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    model(**inputs)
    assert (len(graphs), report.sparse_calls) == (1, 3)


def test_a_decoder_compiles(device):
    model, ids = decoder(device, num_hidden_layers=1), tokens(1, 200).to(device)
    report = thinmat.sparsify_attention(model, keep=0.3, **SMALL)
    torch.compiler.reset()
    assert_same(torch.compile(model, fullgraph=True, backend="aot_eager")(ids).logits, model(ids).logits)
    assert report.sparse_calls == 2
