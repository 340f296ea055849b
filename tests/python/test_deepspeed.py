"""thinmat.compat.deepspeed, on DeepSpeed's own cases and tolerances, and on its known faults."""

import hashlib
import itertools
import json
import random
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from block_reference import Product, masked_softmax, packed_from, random_mask, spread
from reference import randn
from thinmat.compat import deepspeed
from thinmat.compat.deepspeed import SparseAttentionUtils as Utils
from thinmat.compat.deepspeed.matmul import MatMul
from thinmat.compat.deepspeed.softmax import Softmax

TOLERANCES = {torch.float32: {"rtol": 5e-4, "atol": 5e-5}, torch.float16: {"rtol": 3e-2, "atol": 2e-3}}

# Config, arguments, length, and a digest of the layout that DeepSpeed (commit edaa72212) makes after seed 7.
LAYOUTS = (Path(__file__).parent / "data/deepspeed_layout_digests.jsonl").read_text().splitlines()


def assert_close(got, expected):
    torch.testing.assert_close(got.double(), expected, **TOLERANCES[got.dtype])


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("mode", ["sdd", "dsd", "dds"])
def test_matmul(device, dtype, mode):
    flips = list(itertools.product([False, True], repeat=2))
    cases = (
        itertools.product(flips, [16, 32, 64])
        if device.type == "cuda"
        else zip(flips, [16, 32, 64, 16], strict=True)
    )
    for (trans_a, trans_b), block in cases:
        case = Product(mode, trans_a, trans_b, block, (3, 2, 128, 256, 192), device, dtype, torch.rand)
        c = MatMul(case.mask.long(), block, mode, trans_a, trans_b)(
            case.a.requires_grad_(), case.b.requires_grad_()
        )
        c.backward(case.grad)
        for got, expected in zip((c, case.a.grad, case.b.grad), case.expected(), strict=True):
            assert_close(got, expected)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(("block", "width"), [(16, 256), (32, 576)])
def test_softmax_in_place(device, dtype, block, width):
    mask = random_mask(4, width // block, width // block)
    dense, dense_grad = (torch.rand(2, 4, width, width).to(device, dtype) for _ in range(2))
    padding = torch.where(random_mask(2, width), 0, -torch.inf).to(device, dtype)
    seen = random_mask(width, width).to(device, dtype) * 3
    x = packed_from(dense, mask, block).requires_grad_().clone()
    x.retain_grad()
    y = Softmax(mask.long(), block)(
        x, scale=0.4, key_padding_mask=padding, attn_mask=seen, attn_mask_mode="mul"
    )
    y.backward(packed_from(dense_grad, mask, block))

    logits = dense.double().requires_grad_()
    expected = masked_softmax(
        0.4 * logits + padding[:, None, None], spread(mask, block).to(device) & (seen != 0)
    )
    expected.backward(dense_grad.double())
    assert torch.equal(x, y)
    assert_close(y, packed_from(expected, mask, block))
    assert_close(x.grad, packed_from(logits.grad, mask, block))
    assert_close(width * x.grad, width * packed_from(logits.grad, mask, block))  # or atol would pass zeros


def test_operations_take_a_layout_without_heads_and_refuse_bad_settings():
    a, b = torch.rand(32, 8), torch.rand(8, 32)
    c = MatMul(torch.eye(2), 16, "sdd")(a[None], b)
    assert_close(c, torch.stack([a[:16] @ b[:, :16], a[16:] @ b[:, 16:]]).double())
    with pytest.raises(ValueError, match="expected 16, 32, 64 or 128"):
        MatMul(torch.eye(2), 12, "sdd")
    before = c.clone()
    with pytest.raises(ValueError, match="expected 'add' or 'mul'"):
        Softmax(torch.eye(2), 16)(c, attn_mask=torch.ones(32, 32), attn_mask_mode="multiply")
    assert torch.equal(c, before)


@pytest.mark.parametrize("line", LAYOUTS, ids=range(len(LAYOUTS)))
def test_configs_make_deepspeeds_layouts(line):
    name, arguments, length, digest = json.loads(line)
    random.seed(7)
    layout = getattr(deepspeed, name)(**arguments).make_layout(length)
    text = "\n\n".join("\n".join("".join(map(str, row)) for row in head) for head in layout.tolist())
    assert layout.dtype == torch.int64
    assert hashlib.sha256(text.encode()).hexdigest()[:16] == digest, f"{name}({arguments}) gave\n{text}"


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("Fixed", {"num_global_blocks": 2}),
        ("Variable", {"num_random_blocks": 3}),
        ("BigBird", {"num_random_blocks": 2}),
    ],
)
def test_unidirectional_stays_below_the_diagonal(name, arguments):
    layout = getattr(deepspeed, f"{name}SparsityConfig")(
        2, attention="unidirectional", **arguments
    ).make_layout(160)
    assert not layout.triu(1).any()
    assert layout.diagonal(dim1=1, dim2=2).all()


@pytest.mark.parametrize(
    ("name", "arguments", "words"),
    [
        ("Dense", {"block": 48}, "not a multiple of the block size"),
        ("Fixed", {"num_global_blocks": 3}, "not a multiple of num_global_blocks"),
        (
            "Fixed",
            {"attention": "unidirectional", "horizontal_global_attention": True},
            "needs bidirectional",
        ),
        ("Fixed", {"num_different_global_patterns": 2}, "need different_layout_per_head"),
        ("Fixed", {"num_different_global_patterns": 5, "different_layout_per_head": True}, "expected 1 to 4"),
        ("Variable", {"global_block_end_indices": [1, 2]}, "each start needs a later end"),
        ("BSLongformer", {"global_block_end_indices": [0]}, "each start needs a later end"),
        ("BigBird", {"num_random_blocks": 9}, "up to the 8 blocks"),
        ("LocalSlidingWindow", {"num_sliding_window_blocks": 9}, "up to the 8 blocks"),
    ],
)
def test_configs_refuse(name, arguments, words):
    with pytest.raises(ValueError, match=words):
        getattr(deepspeed, f"{name}SparsityConfig")(2, **arguments).make_layout(128)


class DiagonalConfig(deepspeed.SparsityConfig):
    def make_layout(self, seq_len):
        layout = self.setup_layout(seq_len)
        for head in range(self.num_layout_heads):
            layout[head].fill_diagonal_(1)
        return self.check_and_propagate_first_head_layout(layout)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_each_attention_module_keeps_its_own_layout(device, dtype):
    inputs = [torch.rand(2, 2, 96, 32).to(device, dtype).requires_grad_() for _ in range(3)]
    rpe, seen = (
        randn(2, 2, 96, 96, device=device, dtype=dtype),
        random_mask(96, 96, kept=0.8).to(device, dtype),
    )
    padding = torch.where(random_mask(2, 1, 1, 96, kept=0.8), 0, -torch.inf).to(device, dtype)
    grad, seen[5] = torch.rand_like(inputs[0]), 0
    for config in deepspeed.BigBirdSparsityConfig(2, different_layout_per_head=True), DiagonalConfig(2):
        module = deepspeed.SparseSelfAttention(config, max_seq_length=128).to(device)
        out = module(inputs[0], inputs[1].mT, inputs[2], rpe, padding, seen)
        q, k, v = wide = [each.detach().double().requires_grad_() for each in inputs]
        visible = spread(module.master_layout[:, :6, :6], 16) & (seen != 0)
        expected = masked_softmax(q @ k.mT / 32**0.5 + rpe + padding, visible) @ v
        assert_close(out, expected)
        gradients = torch.autograd.grad(out, inputs, grad), torch.autograd.grad(expected, wide, grad.double())
        for pair in zip(*gradients, strict=True):
            assert_close(*pair)


def test_attention_follows_a_loaded_layout_and_checks_the_length():
    x = torch.rand(1, 2, 64, 16)
    module, other = (
        deepspeed.SparseSelfAttention(kind(2), max_seq_length=64)
        for kind in (deepspeed.DenseSparsityConfig, DiagonalConfig)
    )
    assert not torch.equal(module(x, x, x), other(x, x, x))
    module.load_state_dict(other.state_dict())
    assert torch.equal(module(x, x, x), other(x, x, x))
    for length, words in (80, "above max_seq_length, 64"), (40, "not a multiple"):
        with pytest.raises(ValueError, match=words):
            module(*torch.rand(3, 1, 2, length, 16))


def test_the_bert_layer_is_not_stuck_at_2048():
    config = SimpleNamespace(hidden_size=32, num_attention_heads=2, max_position_embeddings=2112)
    layer, x = deepspeed.BertSparseSelfAttention(config, DiagonalConfig(2, 64)), torch.rand(1, 2112, 32)
    torch.testing.assert_close(layer(x, torch.zeros(1, 1, 1, 2112))[:, -64:], layer(x[:, -64:], None))


def assert_dense_config_changes_nothing(model, ids, mask):
    with torch.no_grad():
        expected = model(ids, attention_mask=mask)[0]
        config = deepspeed.DenseSparsityConfig(model.config.num_attention_heads)
        Utils.replace_model_self_attention_with_sparse_self_attention(model, 600, config)
        added, ids, mask, *_ = Utils.pad_to_block_size(
            16, ids, mask, None, None, None, model.config.pad_token_id, None
        )
        got = Utils.unpad_sequence_output(added, model(ids, attention_mask=mask)[0])
    assert added > 0
    assert (
        sum(isinstance(each, deepspeed.SparseSelfAttention) for each in model.modules())
        == model.config.num_hidden_layers
    )
    real = mask[:, :-added].bool()
    assert_close(got[real], expected[real].double())


def small_model(name, **settings):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    config = getattr(transformers, f"{name}Config")(
        **sizes, vocab_size=50, max_position_embeddings=34, initializer_range=0.3, **settings
    )
    return getattr(transformers, f"{name}ForMaskedLM")(config).eval()


@pytest.mark.parametrize(("name", "implementation"), [("Bert", "eager"), ("Roberta", "sdpa")])
def test_stock_models_convert(device, name, implementation):
    ids, mask = torch.randint(3, 50, (2, 21), device=device), torch.arange(21) < torch.tensor([[21], [9]])
    model = small_model(name, attn_implementation=implementation).to(device)
    assert_dense_config_changes_nothing(model, ids, mask.long().to(device))
    assert model(torch.full((1, 592), 7, device=device))[0].isfinite().all()


@pytest.mark.download
def test_a_pretrained_bert_keeps_its_outputs():
    transformers, name = pytest.importorskip("transformers"), "sentence-transformers/all-MiniLM-L6-v2"
    texts = [
        "Most of the blocks of this matrix are empty, so there is no need to multiply them at all.",
        "Short.",
    ]
    batch = transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    assert_dense_config_changes_nothing(
        transformers.BertModel.from_pretrained(name), batch.input_ids, batch.attention_mask
    )


def test_a_refused_model_is_left_as_it_was():
    model = small_model("Bert")
    with pytest.raises(ValueError, match="has 3 heads, and the model has 2"):
        Utils.replace_model_self_attention_with_sparse_self_attention(
            model, 99, deepspeed.DenseSparsityConfig(3)
        )
    assert model.config.max_position_embeddings == 34


def test_robertas_positions_repeat_after_its_reserved_rows():
    model = small_model("Roberta")
    old = model.roberta.embeddings.position_embeddings.weight
    new = Utils.extend_position_embedding(model, 70).roberta.embeddings.position_embeddings.weight
    assert torch.equal(new, torch.cat([old, old[2:], old[2:8]]))


def test_padding_and_the_tokenizer():
    table, ones = torch.nn.Embedding(9, 4), torch.ones(1, 14, dtype=torch.int64)
    added, *tensors, embedded = Utils.pad_to_block_size(16, ones, ones, ones, ones, table(ones), 7, table)
    assert (added, [each[0, -3:].tolist() for each in tensors]) == (
        2,
        [[1, 7, 7], [1, 0, 0], [1, 0, 0], [1, 7, 7]],
    )
    assert torch.equal(embedded, table(tensors[0]))
    tokenizer = Utils.update_tokenizer_model_max_length(SimpleNamespace(init_kwargs={}), 4096)
    assert tokenizer.model_max_length == tokenizer.init_kwargs["model_max_length"] == 4096


@pytest.mark.parametrize("rpe", [None, torch.zeros(1, 2, 64, 64)])
def test_unidirectional_attention_never_sees_the_future(rpe):
    attend = deepspeed.SparseSelfAttention(deepspeed.LocalSlidingWindowSparsityConfig(2), max_seq_length=64)
    q, k, v = torch.randn(3, 1, 2, 64, 16)
    visible = spread(attend.master_layout, 16).tril()
    assert_close(attend(q, k, v, rpe), masked_softmax(q.double() @ k.double().mT / 4, visible) @ v.double())


def test_softmax_makes_an_operation_that_saved_its_input_raise():
    x = torch.randn(1, 1, 16, 16, requires_grad=True)
    y = Softmax(torch.ones(1, 1, 1), 16)(x.exp())
    with pytest.raises(RuntimeError, match="inplace"):
        y.square().sum().backward()


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64])
def test_mode_add_casts_any_mask(dtype):
    x, mask = torch.randn(1, 1, 16, 16), random_mask(16, 16)
    assert_close(
        Softmax(torch.ones(1, 1, 1), 16)(x.clone(), attn_mask=mask.to(dtype)), (x.double() + mask).softmax(-1)
    )


def test_each_name_is_also_in_deepspeeds_module_for_it():
    modules = {
        "SparseSelfAttention": "sparse_self_attention",
        "BertSparseSelfAttention": "bert_sparse_self_attention",
        "SparseAttentionUtils": "sparse_attention_utils",
        "MatMul": "matmul",
        "Softmax": "softmax",
    }
    for name in deepspeed.__all__:
        assert getattr(getattr(deepspeed, modules.get(name, "sparsity_config")), name) is getattr(
            deepspeed, name
        )
