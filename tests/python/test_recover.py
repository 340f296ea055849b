"""Distilling a pruned model from its dense self."""

import copy
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import thinmat
from thinmat._compress.recover import feeds, losses, run, step
from thinmat._compress.recover.grids import best_scales, in_8_bits, in_int4
from thinmat._compress.recover.optimizer import two_largest
from thinmat._weights.formats import ROUNDINGS, find_format
from tiny_models import tiny_model, tokens, transformers

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
TEXT = list(tokens(48, 16).split(4))  # the last batch is held out


def pair(teacher=None, pattern="2:4", packs=True, **settings):
    """A pruned model and its teacher, whose weights are large enough for pruning to hurt."""
    teacher = (teacher or tiny_model(num_hidden_layers=2, initializer_range=0.15)).eval()
    model = copy.deepcopy(teacher)
    sparsity = None if pattern == "2:4" else 0.4
    thinmat.prune_model(model, pattern, method="magnitude", sparsity=sparsity)
    if packs:
        thinmat.sparsify(model, pattern=pattern, **settings)
    return model, teacher


def short_pair():
    """Writing takes a forward pass for each token of a window."""
    return pair(tiny_model(num_hidden_layers=1, max_position_embeddings=16, initializer_range=0.15))


def state_of(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def same(model, state):
    return all(torch.equal(each.float(), state[name].float()) for name, each in model.state_dict().items())


@torch.no_grad()
def kl(model, teacher, batch, mask=None):
    arguments = batch if isinstance(batch, dict) else {"input_ids": batch.to(model.device)}
    q, p = (each(**arguments).logits.double().log_softmax(-1) for each in (model, teacher))
    terms = (p.exp() * (p - q)).sum(-1)
    return float(terms.mean() if mask is None else terms[mask.bool()].mean())


def formats(model):
    return [repr(each.weight) for each in model.modules() if isinstance(each, thinmat.SparseLinear)]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"dtype": torch.float8_e4m3fn},
        {"dtype": torch.int8, "quantize_x": True},
        {"dtype": torch.int4, "group_size": 32},
        {"pattern": "block16"},
    ],
    ids=str,
)
def test_a_packed_model_gets_closer_and_keeps_its_format(settings, device):
    model, teacher = pair(**settings)
    for each in (model, teacher):
        each.to(torch.bfloat16 if device.type == "cuda" else torch.float32).to(device)
    before, kinds, dense = kl(model, teacher, TEXT[-1]), formats(model), state_of(teacher)
    sizes = [each.nbytes for each in model.parameters()]
    result = thinmat.recover(model, teacher, TEXT, steps=40)
    after = kl(model, teacher, TEXT[-1])
    assert after < 0.8 * before
    tolerance = 0.05 if device.type == "cuda" else 0.01 if settings.get("quantize_x") else 1e-4
    assert (result.loss_before, result.loss_after) == pytest.approx((before, after), rel=tolerance)
    assert (result.steps, result.tokens, result.captured) == (40, 40 * 64, device.type == "cuda")
    assert kinds == formats(model) != []
    assert sizes == [each.nbytes for each in model.parameters()]
    assert same(teacher, dense)


@pytest.mark.parametrize(
    "settings", [{"dtype": torch.int4, "group_size": 32}, {"dtype": torch.int8, "quantize_x": True}], ids=str
)
def test_recovery_quantises_and_ends_as_it_scored(settings, device):
    (model, teacher), (early, _) = pair(), pair(**settings)
    for each in (model, early, teacher):
        each.to(torch.bfloat16 if device.type == "cuda" else torch.float32).to(device)
    before = kl(early, teacher, TEXT[-1])
    tolerance = 0.05 if device.type == "cuda" else 1e-3 if "quantize_x" in settings else 1e-4
    result = thinmat.recover(model, teacher, TEXT, steps=40, **settings)
    after = kl(model, teacher, TEXT[-1])
    assert (result.loss_before, result.loss_after) == pytest.approx((before, after), rel=tolerance)
    assert formats(model) == formats(early)
    assert after < 0.8 * before


def test_int4_trains_unrounded_at_first_but_is_always_scored_rounded():
    plain, int4 = (thinmat.recover(*pair(), TEXT, steps=30, dtype=each).curve for each in (None, torch.int4))
    assert [a[2] == b[2] for a, b in zip(plain[1:], int4[1:], strict=True)] == [True, False, False]
    assert all(a[1] != b[1] for a, b in zip(plain, int4, strict=True))


def test_a_run_that_does_harm_only_rounds():
    (model, teacher), (expected, _) = pair(), pair(dtype=torch.int4)
    thinmat.recover(model, teacher, TEXT, steps=10, rate=0.3, dtype=torch.int4)
    assert same(model, state_of(expected))


@pytest.mark.parametrize(("pattern", "mask"), [("2:4", "moving"), ("2:4", "fixed"), ("1:4", "moving")])
def test_dense_layers_with_zeros_keep_their_pattern(pattern, mask):
    teacher = tiny_model("gpt2", n_layer=1, initializer_range=0.15)
    model = copy.deepcopy(teacher).train()
    thinmat.prune_model(model, pattern, method="magnitude")
    weight, embedding = model.transformer.h[0].mlp.c_fc.weight, model.transformer.wte.weight.clone()
    old, chance = weight.clone(), torch.get_rng_state()
    with torch.inference_mode():
        thinmat.recover(model, teacher, TEXT, steps=40, mask=mask)
    assert ((weight.T.reshape(-1, 4) != 0).sum(1) == int(pattern[0])).all()
    assert not torch.equal(old, weight)
    assert torch.equal(old != 0, weight != 0) == ((pattern, mask) != ("2:4", "moving"))
    assert torch.equal(embedding, model.transformer.wte.weight)
    assert torch.equal(chance, torch.get_rng_state())
    assert model.training
    assert not any(each.requires_grad for each in model.parameters())


def test_a_language_model_needs_no_data(device, tmp_path):
    model, teacher = short_pair()
    text = torch.randint(256, (64, 16))
    before = kl(model, teacher, text)
    result = thinmat.recover(model, teacher, tokens=12_000, device=device)
    assert kl(model, teacher, text) < 0.8 * before
    assert result.written_tokens >= result.tokens / run.PASSES
    pytest.importorskip("matplotlib")
    result.plot(tmp_path / "curve.png")
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")


def test_a_budget_of_time_ends_the_run_and_progress_shows_what_is_left(monkeypatch, capsys):
    clock = iter(range(10**6))
    for module in ("run", "model"):
        monkeypatch.setattr(
            f"thinmat._compress.recover.{module}.time", SimpleNamespace(monotonic=lambda: next(clock) / 4)
        )
    result = thinmat.recover(*short_pair(), seconds=60)
    assert 60 <= result.seconds < 62
    assert result.written_tokens
    assert result.steps > 10
    assert result.loss_after < result.loss_before
    assert ": held-out KL " in (shown := capsys.readouterr().err)
    assert " left\n" in shown


def test_a_slow_capture_does_not_cut_the_warm_up_short(monkeypatch):
    clock, rates, learn = SimpleNamespace(monotonic=lambda: clock.now, now=0.0), [], step.Stepper.learn

    def slow_at_first(self, batch):
        clock.now += 0.5 if rates else 10
        rates.append(float(self.optimizer.rate))
        return learn(self, batch)

    monkeypatch.setattr(step.Stepper, "learn", slow_at_first)
    monkeypatch.setattr(step.Stepper, "graph_count", property(lambda _: min(len(rates), 1)))
    for module in ("run", "model"):
        monkeypatch.setattr(f"thinmat._compress.recover.{module}.time", clock)
    thinmat.recover(*short_pair(), TEXT, seconds=40)
    assert len(rates) == 61
    assert rates[:6] == sorted(rates[:6])
    assert rates[1] < max(rates) / 2


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("gemma2", {"final_logit_softcapping": 1.5, "head_dim": 16}), ("cohere", {"logit_scale": 0.4})],
)
def test_chunked_kl_has_the_gradient_of_the_whole(kind, settings, monkeypatch):
    monkeypatch.setitem(losses.CHUNK_LOGITS, "cpu", 64 * 8)
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=64, num_key_value_heads=2, initializer_range=0.2, **SIZES, **settings
    )
    config._attn_implementation = "eager"
    model, teacher = pair(transformers.AutoModelForCausalLM.from_config(config), packs=False)
    readers = [losses.Reader(each, torch.device("cpu")) for each in (model, teacher)]
    with torch.no_grad():
        loss = losses.Loss(*readers, run.World(None, torch.device("cpu")), TEXT[0])
    assert all(each.head.weight is not None for each in readers)
    exact = copy.deepcopy(model).double()
    loss(TEXT[0], 1.0, learns=True)
    q, p = (each(TEXT[0]).logits.log_softmax(-1) for each in (exact, teacher.double()))
    (p.exp() * (p - q)).sum(-1).mean().backward()
    ours, expected = (each.model.layers[0].mlp.up_proj.weight.grad for each in (model, exact))
    assert (ours - expected).norm() < 1e-4 * expected.norm()


def test_an_encoder_decoder_is_scored_without_its_padding():
    config = transformers.T5Config(
        vocab_size=64, d_model=32, d_kv=16, d_ff=64, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    model, teacher = pair(transformers.T5ForConditionalGeneration(config))
    mask = (torch.arange(16) < torch.tensor([[16], [9], [4], [12]])).long()
    data = [{"input_ids": each, "labels": each.masked_fill(mask == 0, -100)} for each in TEXT]
    before = kl(model, teacher, data[-1], mask)
    result = thinmat.recover(model, teacher, data, steps=30)
    assert result.loss_before == pytest.approx(before, rel=1e-4)
    assert kl(model, teacher, data[-1], mask) < 0.8 * before


def other_kind(kind):
    if kind == "encoder":
        config = transformers.BertConfig(vocab_size=64, initializer_range=0.1, **SIZES)
        mask = (torch.arange(16) < torch.tensor([[16], [9], [4], [12]])).long()
        return transformers.BertModel(config), [{"input_ids": each, "attention_mask": mask} for each in TEXT]
    if kind == "vision":
        config = transformers.ViTConfig(image_size=8, patch_size=4, initializer_range=0.1, **SIZES)
        return transformers.ViTModel(config), list(torch.randn(20, 8, 3, 8, 8))
    if kind == "diffusion":
        model = pytest.importorskip("diffusers").DiTTransformer2DModel(2, 16, 4, num_layers=1, sample_size=4)
        labels = {"timestep": torch.arange(8) * 100, "class_labels": torch.arange(8)}
        return model, [{"hidden_states": each, **labels} for each in torch.randn(20, 8, 4, 4, 4)]
    layers = nn.Linear(30, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 32)
    return nn.Sequential(*layers), list(torch.randn(20, 32, 30))


@pytest.mark.parametrize("kind", ["encoder", "vision", "diffusion", "plain"])
def test_other_models_learn_the_teachers_outputs(kind, device):
    teacher, data = other_kind(kind)
    model, teacher = pair(teacher)

    @torch.no_grad()
    def error():
        outputs = [
            each(**data[-1]) if isinstance(data[-1], dict) else each(data[-1]) for each in (model, teacher)
        ]
        return float(torch.dist(*(each if kind == "plain" else each[0] for each in outputs)))

    before = error()
    result = thinmat.recover(model, teacher, data, steps=40, device=device)
    assert error() < 0.95 * before
    assert result.measure == "relative squared error"


def test_a_run_that_does_harm_changes_nothing():
    model, teacher = pair()
    before = state_of(model)
    result = thinmat.recover(model, teacher, TEXT, steps=10, rate=0.3)
    assert result.curve[-1][1] > result.loss_before == result.loss_after
    assert same(model, before)
    assert "the training was dropped" in str(result)


def test_a_layer_that_the_data_never_reaches_is_left_alone():
    teacher = tiny_model(num_hidden_layers=1, initializer_range=0.15)
    teacher.spare = nn.Linear(32, 32)
    model, teacher = pair(teacher, dtype=torch.int8)
    before = state_of(model.spare)
    thinmat.recover(model, teacher, TEXT, steps=20)
    assert same(model.spare, before)


def test_nan_stops_the_run_with_its_cause():
    teacher, data = other_kind("plain")
    model, teacher = pair(teacher)
    before, spoilt = state_of(model), copy.deepcopy(data)
    spoilt[3][0, 0] = torch.nan
    with pytest.raises(RuntimeError, match="loss is not finite: the batch holds NaN"):
        thinmat.recover(model, teacher, spoilt, steps=30)
    teacher[3].weight.data[0, 0] = torch.nan
    with pytest.raises(RuntimeError, match="first comes out of the teacher's 3"):
        thinmat.recover(model, teacher, data, steps=30)
    assert same(model, before)


def test_bad_requests_are_refused():
    model, teacher = pair()
    for arguments, settings, message in [
        ((model, model), {}, "its own teacher"),
        ((copy.deepcopy(teacher), teacher), {}, "no pruned layer"),
        ((model, teacher), {"steps": 0}, "steps is 0"),
        ((model, teacher), {"seconds": 1, "tokens": 1}, "not both"),
        ((model, teacher), {"dtype": torch.float16}, "dtype is torch.float16"),
        ((model, teacher), {"group_size": 64}, "only for the dtype int4"),
        (pair(packs=False), {"dtype": torch.int4}, "2:4 layers that are packed"),
        ((model, teacher, []), {}, "no batches"),
        ((model, teacher, TEXT[0][:1]), {}, "one row"),
        ((model, tiny_model(vocab_size=128), TEXT), {}, "the teacher's are"),
        (pair(other_kind("plain")[0]), {}, "needs data"),
    ]:
        with pytest.raises(ValueError, match=message):
            thinmat.recover(*arguments, **settings)


@pytest.mark.parametrize(("dtype", "last"), [(None, 13), (torch.int4, 10), (torch.int4, 13)], ids=str)
def test_a_killed_run_ends_where_an_unbroken_one_does(dtype, last, tmp_path, monkeypatch, capsys):
    (unbroken, teacher), (model, _) = short_pair(), short_pair()
    expected = thinmat.recover(unbroken, teacher, steps=24, dtype=dtype)
    monkeypatch.setattr(run, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(run, "SAVING_SHARE", float("inf"))
    learn, taken = step.Stepper.learn, []

    def learn_until_killed(self, batch):
        taken.append(batch)
        if len(taken) == last + 1:
            raise KeyboardInterrupt
        return learn(self, batch)

    monkeypatch.setattr(step.Stepper, "learn", learn_until_killed)
    with pytest.raises(KeyboardInterrupt):
        thinmat.recover(model, teacher, steps=24, dtype=dtype, resume=tmp_path)
    monkeypatch.setattr(run, "Writer", None)  # the text is not written again
    assert thinmat.recover(model, teacher, steps=24, dtype=dtype, resume=tmp_path).curve == expected.curve
    assert f"resuming an interrupted run at step {last}" in capsys.readouterr().err
    assert len(taken) == 25
    assert same(model, state_of(unbroken))
    assert thinmat.recover(*pair(), TEXT, steps=2, resume=tmp_path).steps == 2


def shared_runs(group):
    """Rows and matrices that do not divide evenly, padding, and a held-out batch of one row."""
    model, teacher = pair(tiny_model(num_hidden_layers=2, intermediate_size=47, initializer_range=0.15))
    curves = [thinmat.recover(model, teacher, steps=22, process_group=group).curve]
    if group is not None:
        with pytest.raises(ValueError, match="the same data"):
            thinmat.recover(model, teacher, TEXT[group.rank() :: 2], process_group=group)
    teacher, data = other_kind("encoder")
    encoder, teacher = pair(teacher)
    data = [{name: each[: 1 if batch is data[-1] else 3] for name, each in batch.items()} for batch in data]
    curves.append(thinmat.recover(encoder, teacher, data, steps=12, process_group=group).curve)
    small, teacher = pair(tiny_model(num_hidden_layers=1, intermediate_size=47, initializer_range=0.15))
    curves.append(thinmat.recover(small, teacher, TEXT, steps=4, dtype=torch.int4, process_group=group).curve)
    assert kl(small, teacher, TEXT[-1]) == pytest.approx(curves[-1][-1][1], rel=1e-4)
    with torch.no_grad():
        return [curve[-1] for curve in curves], model(TEXT[0]).logits, encoder(TEXT[0]).last_hidden_state


def test_two_processes_give_the_result_of_one(tmp_path):
    processes = [
        subprocess.Popen(
            [sys.executable, __file__, str(rank), tmp_path], env=os.environ | {"OMP_NUM_THREADS": "1"}
        )
        for rank in range(2)
    ]
    try:
        expected = shared_runs(None)
        assert [each.wait(120) for each in processes] == [0, 0]
    finally:
        for each in processes:
            each.kill()
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), expected, rtol=1e-3, atol=1e-3)


class Uncapturable(TorchDispatchMode):
    """Notes operations that wait for a GPU, or copy from the host."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if any(word in str(function) for word in ("local_scalar", "nonzero", "lift_fresh", "masked_select")):
            self.seen.append(function)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int4])
def test_a_step_never_waits_for_the_device(dtype, monkeypatch):
    work, mode = step.Stepper._work, Uncapturable()

    def watched(*arguments):
        with mode:
            work(*arguments)

    monkeypatch.setattr(step.Stepper, "_work", watched)
    thinmat.recover(*pair(dtype=dtype), TEXT, steps=2)
    assert not mode.seen


def test_blocks_share_one_compilation_and_give_the_eager_result(device, monkeypatch):
    expected = thinmat.recover(*pair(), TEXT, steps=12, device=device)
    graphs, compile_ = [], torch.compile
    torch.compiler.reset()

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("inductor" if device.type == "cuda" else "aot_eager")(
            graph, inputs
        )

    monkeypatch.setattr(
        torch, "compile", lambda f, **given: compile_(f, **given, fullgraph=True, backend=counting)
    )
    monkeypatch.setattr(run, "COMPILES_FROM_STEPS", {device.type: 1})
    result = thinmat.recover(*pair(), TEXT, steps=12, device=device)
    assert (result.compiled, result.captured) == (True, device.type == "cuda")
    assert len(graphs) == 3  # the teacher's block, the student's, and the loss
    assert result.loss_after == pytest.approx(
        expected.loss_after, rel=0.05 if device.type == "cuda" else 1e-3
    )


def test_a_broken_compiler_only_costs_speed(monkeypatch, capsys):
    monkeypatch.setattr(torch, "compile", lambda *_, **__: lambda *_: 1 / 0)
    monkeypatch.setattr(run, "COMPILES_FROM_STEPS", {"cpu": 1})
    result = thinmat.recover(*pair(), TEXT, steps=10)
    assert result.loss_after < result.loss_before
    assert not result.compiled
    assert "without the compiler: division by zero" in capsys.readouterr().err


@pytest.mark.gpu
def test_a_model_that_waits_for_the_gpu_trains_eagerly(capsys):
    teacher, data = other_kind("plain")
    teacher[2].register_forward_hook(lambda _, __, y: y * bool(y.isfinite().all()))
    result = thinmat.recover(*pair(teacher), data, steps=20, device="cuda")
    assert result.loss_after < result.loss_before
    assert not result.captured
    assert "training runs without a CUDA graph" in capsys.readouterr().err
    assert torch.randn(4, device="cuda").isfinite().all()


def test_recomputing_blocks_changes_no_result(device, monkeypatch):
    expected = thinmat.recover(*pair(), TEXT, steps=10, device=device)
    monkeypatch.setattr(step, "free_bytes", lambda _: 0)
    result = thinmat.recover(*pair(), TEXT, steps=10, device=device)
    assert (result.recomputed, expected.recomputed) == (True, False)
    assert result.loss_after == pytest.approx(
        expected.loss_after, rel=0.02 if device.type == "cuda" else 1e-6
    )


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8])
def test_training_sees_the_mask_and_the_rounding_that_packing_gives(dtype):
    weight = torch.randn(8, 30)
    pruned = weight * two_largest(weight.abs())
    assert torch.equal(pruned, thinmat.prune(weight, "2:4"))
    torch.testing.assert_close(
        in_8_bits(pruned, ROUNDINGS[dtype]), thinmat.pack(pruned, dtype=dtype).unpack()
    )


@pytest.mark.parametrize("group_size", [32, -1])
def test_chosen_int4_scales_lose_less_and_pack_as_they_trained(group_size):
    weight, importance = thinmat.prune(torch.randn(64, 72)), torch.rand(72) ** 4
    weight[0] = 0
    rounding = find_format("2:4", torch.int4, group_size=group_size).rounding
    scale = best_scales(weight, importance, rounding, torch.float32)
    chosen = thinmat.pack(weight, dtype=torch.int4, scale=scale, group_size=group_size).unpack()
    nearest = thinmat.pack(weight, dtype=torch.int4, group_size=group_size).unpack()
    torch.testing.assert_close(in_int4(weight, scale, rounding), chosen)
    ours, plain = ((each - weight).double().square() @ importance.double() for each in (chosen, nearest))
    assert (ours <= plain * 1.0001).all()
    assert ours.sum() < 0.75 * plain.sum()


def test_passages_are_framed_varied_and_apart_from_the_held_out_text():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", *(f"w{each}" for each in range(1000))]
    tokenizer = transformers.BertTokenizer({word: index for index, word in enumerate(words)})
    feed = feeds.from_passages(nn.Identity(), torch.arange(6, 1006), tokenizer, 32, 400, 0)
    batches = [feed.batch(each) for each in range(6)]
    assert {each.shape[1] for each in batches} == {16, 24, 32}
    assert all((each[:, 0] == 2).all() and (each[:, -1] == 3).all() for each in batches)
    assert torch.equal(batches[4], feed.batch(4))
    assert not torch.equal(batches[0], batches[3])
    for batch, is_held_out in [
        *((each, False) for each in batches),
        *((each, True) for each in feed.held_out),
    ]:
        runs = batch[:, 2:][(batch.diff()[:, 1:] == 1) & (batch.diff()[:, :-1] == 1)]
        assert ((runs >= 956) == is_held_out).all()


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), sys.argv[2]
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.save(shared_runs(torch.distributed.group.WORLD), f"{folder}/{rank}.pt")
    torch.distributed.destroy_process_group()
