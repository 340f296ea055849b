"""Modules whose packed layers run as one product."""

import abc
import copy
import functools
import gc
import inspect
import io
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import architectures
import thinmat
from reference import randn, two_four
from test_architectures import distance, output_of
from tiny_models import tiny_model, tokens, transformers


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(64, 64) for _ in range(3))
        for layer in (self.a, self.b, self.c):
            layer.weight.data = two_four(64, 64, dtype=torch.float32)
        self.act, self.relu, self.norm, self.edits = nn.GELU(), nn.ReLU(inplace=True), nn.LayerNorm(64), False


# Each docstring has the number of products that a call should make.
class Attention(Layers):
    """1"""

    def forward(self, x):
        q = self.norm(self.a(x).view(-1, 64)) * 2
        k, v = self.b(x).view(-1), self.c(x).view(x.size(0), -1)
        q.mul_(3)
        return q.flatten() + k * v.flatten()


class Gated(Layers):
    """2"""

    def forward(self, x):
        return self.c(self.act(self.a(x)) * self.b(x))


class GatedInSteps(Layers):
    """2"""

    def forward(self, x):
        up = self.b(x)
        x = self.a(x)
        x = F.gelu(x, approximate="tanh")
        x = up * x
        return self.c(x)


class KeepsTheGate(Layers):
    """1"""

    def forward(self, x):
        gate = self.a(x)
        y = F.silu(gate) * self.b(x)
        if y.numel():
            y += gate
        return y


class Clips(Layers):
    """1"""

    def __init__(self):
        super().__init__()
        self.act = nn.ReLU6()

    def forward(self, x):
        return self.act(self.a(x)) * self.b(x)


class EditsX(Layers):
    """3"""

    def forward(self, x):
        a = self.a(x)
        x *= 2
        b = self.b(x)
        y = x.add_(1)
        return a + b + self.c(x) + y


class EditsAnAlias(Layers):
    """3"""

    def forward(self, x):
        alias = x.view(-1)
        a = self.a(x)
        alias = self.relu(alias)
        return a + self.b(x) + torch.neg(alias, out=alias).view_as(x) + self.c(x)


class EditsSometimes(Layers):
    """2"""

    def forward(self, x):
        a = self.a(x)
        if self.edits:
            x[0] = 0
        return a + self.b(x) * self.c(x)


class EditsFirst(Layers):
    """2"""

    def forward(self, x):
        return x.mul_(2).sum() + self.a(x) + self.b(x)


class Rebinds(Layers):
    """3"""

    def forward(self, x):
        x = self.a(x)
        x = self.b(x)
        return self.c(x) if x.numel() else self.a(x)


class Inherits(Attention):
    """1"""

    def forward(self, x, *, scale=2):
        self.__last = x
        a = self.a(x) + self.b(x) + self.c(x)
        return a * scale + self._Inherits__last + len(super().extra_repr())


class ReadsLocals(Layers):
    """2"""

    def forward(self, x):
        gate = self.a(x)
        y = F.silu(gate) * self.b(x)
        return y + locals()["gate"]


class KeepsAGlobal(Layers):
    """2"""

    def forward(self, x):
        global last_gate
        last_gate = self.a(x)
        y = F.silu(last_gate) * self.b(x)
        return y + globals()["last_gate"]


class AsksForItsClass(Rebinds):
    """5"""

    def forward(self, x):
        return self.a(x) + self.b(x) + super(self.__class__, self).forward(x)


def naming_arguments(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(**inspect.signature(function).bind(*args).arguments) if args else unset

    if not function:
        unset = None  # its cell stays empty
    return wrapper


class Decorated(Layers):
    """1"""

    @naming_arguments
    @torch.no_grad()
    def forward(self, x):
        return self.a(x) + self.b(x)


class Registry(abc.ABCMeta):
    def __init__(cls, name, *rest):
        assert name not in vars(Registry), "it is registered already"
        setattr(Registry, name, cls)


class Registered(Layers, metaclass=Registry):
    """2"""

    def forward(self, x):
        return self.a(x) + self.b(x)


def pair(kind, device="cpu"):
    """The packed module, and the dense one in fp64."""
    dense = kind().eval().half()
    sparse = copy.deepcopy(dense).to(device, torch.float32 if str(device) == "cpu" else torch.half)
    thinmat.sparsify(sparse, include=["a", "b", "c"])
    return sparse, dense.double().to(device)


def products_of(sparse, dense, tokens=3, run=None):
    x = randn(tokens, 64, device=dense.norm.weight.device, dtype=sparse.norm.weight.dtype) * 4
    with torch.inference_mode(), thinmat.record_kernels() as kernels:
        assert distance((run or sparse)(x.clone()), dense(x.double())) < (3e-3 if x.is_cuda else 1e-5)
    return len(kernels)


@pytest.mark.parametrize("kind", [*Layers.__subclasses__(), Inherits, AsksForItsClass])
@pytest.mark.parametrize("tokens", [1, 3])
def test_what_is_traced(kind, tokens, device):
    sparse, dense = pair(kind, device)
    sparse.edits = dense.edits = True
    assert products_of(sparse, dense, tokens) == int(kind.__doc__)
    assert isinstance(sparse, kind)
    assert repr(sparse).startswith(f"{kind.__name__}(")


def doubling(_, __, y):
    return 2 * y


def negating(layer):
    before = layer.forward
    layer.forward = lambda x: -before(x)


CHANGES = {
    "hook": lambda module: module.a.register_forward_hook(doubling),
    "pre-hook": lambda module: module.b.register_forward_pre_hook(lambda _, given: given[0].mul_(2)),
    "hook between": lambda module: [
        each.register_forward_hook(doubling) for each in (module.act, module.norm)
    ],
    "own forward": lambda module: negating(module.b),
    "adapter": lambda module: setattr(module, "b", nn.Sequential(module.b, nn.Tanh())),
}


@pytest.mark.parametrize("kind", [Attention, Gated])
@pytest.mark.parametrize("change", CHANGES)
def test_a_layer_that_does_more_runs_apart(kind, change):
    modules = pair(kind)
    for each in modules:
        CHANGES[change](each)
    assert products_of(*modules) == 3


def test_each_call_sees_the_module_as_it_is(monkeypatch):
    sparse, dense = modules = pair(Gated)
    with nn.modules.module.register_module_forward_hook(doubling):
        assert products_of(*modules) == 3
    dense.a.weight.data, dense.b.bias = two_four(64, 64, dtype=torch.float32).double(), None
    sparse.a.weight, sparse.b.bias = nn.Parameter(thinmat.pack(dense.a.weight.float()), False), None
    assert products_of(*modules) == 2
    sparse.b.weight = nn.Parameter(thinmat.pack(dense.b.weight.float(), "block16"), False)
    assert products_of(*modules) == 3

    sparse, dense = modules = pair(Gated)
    sparse.act.approximate = dense.act.approximate = "tanh"
    assert products_of(*modules) == 3
    sparse.act = dense.act = nn.SiLU()
    assert products_of(*modules) == 3
    thinmat.sparsify(sparse)
    assert products_of(*modules) == 2
    monkeypatch.setattr(Gated, "forward", lambda self, x: self.a(x))
    assert products_of(*modules) == 1


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap():
    sparse, dense = pair(Gated)
    assert products_of(sparse, dense, run=torch.vmap(sparse)) == 2 * 3


def test_gradients():
    (sparse, dense), x = pair(Gated), randn(3, 64, dtype=torch.float32).requires_grad_()
    got = torch.autograd.grad(sparse(x).square().sum(), (x, sparse.a.bias))
    expected = torch.autograd.grad(dense(x.double()).square().sum(), (x, dense.a.bias))
    assert max(map(distance, got, expected)) < 1e-5


def test_a_forward_that_enables_gradients():
    class Forces(Gated):
        def forward(self, x):
            with torch.enable_grad():
                x = x.requires_grad_()
                y = self.act(self.a(x)) * self.b(x)
                return torch.autograd.grad((y + x).sum(), x)[0]

    (sparse, dense), x = pair(Forces), torch.randn(3, 64)
    with torch.no_grad():
        assert distance(sparse(x), dense(x.double())) < 1e-5


@pytest.mark.parametrize("form", [{}, {"dtype": torch.int8, "quantize_x": True}])
@pytest.mark.parametrize("strict", [False, True])
def test_a_program_exported_without_gradients_has_them(form, strict):
    (sparse, _), x = pair(Gated), torch.randn(3, 64)
    thinmat.sparsify(sparse, **form)
    with torch.no_grad():
        program = torch.export.export(sparse, (x,), strict=strict).module()
    x.requires_grad_()
    assert distance(*(torch.autograd.grad(each(x).sum(), x)[0] for each in (program, sparse))) < 1e-5


def test_an_activation_of_the_user_s_own_is_called():
    class Counting(nn.SiLU):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    sparse, dense = pair(Gated)
    sparse.act, dense.act = Counting(), nn.SiLU()
    thinmat.sparsify(sparse)
    assert (products_of(sparse, dense), sparse.act.calls) == (2, 1)


def test_an_activation_s_hooks_are_not_copied():
    (sparse, dense), lock = pair(Gated), threading.Lock()
    with sparse.act.register_forward_hook(functools.partial(print, lock)):
        thinmat.sparsify(sparse)
    assert products_of(sparse, dense) == 2


def test_a_copy_keeps_a_class_that_was_made_from_the_fused_one():
    sparse, dense = modules = pair(Gated)
    for each in modules:

        class Negated(type(each)):
            def forward(self, x):
                return -super().forward(x)

        each.__class__ = Negated
    assert products_of(copy.deepcopy(sparse), dense) == 2


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
@pytest.mark.filterwarnings("ignore")
def test_a_scripted_child():
    sparse, dense = pair(Gated)
    sparse.norm = torch.jit.script(sparse.norm)
    thinmat.sparsify(sparse)
    assert products_of(sparse, dense) == 2


def test_copies_are_fused_and_apart_and_nothing_is_left_behind():
    sparse, dense = pair(Gated)
    torch.save(sparse, file := io.BytesIO())
    copies = copy.deepcopy(sparse), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    sparse.a.weight.copy_(torch.zeros(64, 64))
    assert [products_of(each, dense) for each in (*copies, copies[0].half().float())] == [2, 2, 2]
    thinmat.densify(copies[1])
    assert (type(copies[1]), products_of(copies[1], dense)) == (Gated, 0)
    gc.collect()
    gc.disable()
    try:
        alive = weakref.ref(sparse)
        del sparse
        assert alive() is None
    finally:
        gc.enable()


def test_threads_do_not_meet():
    (sparse, dense), barrier, errors = pair(Attention), threading.Barrier(2), []

    class Waits(nn.LayerNorm):
        def forward(self, x):
            barrier.wait(10)
            return super().forward(x)

    sparse.norm = Waits(64)

    @torch.no_grad()
    def work(x):
        errors.append(distance(sparse(x), dense(x.double())))

    threads = [threading.Thread(target=work, args=(torch.randn(2, 64),)) for _ in range(2)]
    for each in [each.start for each in threads] + [each.join for each in threads]:
        each()
    assert len(errors) == 2
    assert max(errors) < 1e-5


def test_source_that_is_not_what_runs_is_not_used(tmp_path):
    text = "def forward(self, x):\n    return self.a(x) + self.b(x)\n"
    (path := tmp_path / "edited.py").write_text(text.replace("+", "-"))
    exec(compile(text, str(path), "exec"), scope := {})
    assert products_of(*pair(type("Edited", (nn.Module,), {"__init__": _like_layers, **scope}))) == 2


def _like_layers(self):
    vars(self).update(vars(Layers()))


def test_many_tokens_share_only_the_rounding(monkeypatch):
    (sparse, _), x = pair(Attention), torch.randn(600, 64)
    thinmat.sparsify(sparse, dtype=torch.int8, quantize_x=True)
    with torch.no_grad(), thinmat.record_kernels() as kernels:
        y = sparse(x)
    assert len(kernels) == 4
    assert torch.equal(y, sparse(x))


def llama():
    model = tiny_model(hidden_size=128, num_hidden_layers=2)
    thinmat.prune_model(model, method="magnitude")
    return model, copy.deepcopy(model).double(), thinmat.sparsify(model)


@torch.no_grad()
def test_a_checkpoint_keeps_its_keys_and_loads_fused(tmp_path):
    model, dense, report = llama()
    assert [each.fusion for each in report.layers[:7]] == [
        *(f"joined with {a}_proj and {b}_proj" for a, b in ("kv", "qv", "qk")),
        *(None, "gated (silu) with up_proj", "gated (silu) with gate_proj", None),
    ]
    assert "joined with k_proj and v_proj" in str(report)
    assert dict(model.named_modules()).keys() == dict(dense.named_modules()).keys()
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    with thinmat.record_kernels() as kernels:
        assert distance(loaded(tokens(2)).logits, dense(tokens(2)).logits) < 1e-5
    assert len(kernels) == 8


@torch.no_grad()
def test_it_compiles_whole():
    (model, dense, _), graphs = llama(), []
    torch._dynamo.reset()
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    assert distance(compiled(tokens(2), use_cache=False).logits, dense(tokens(2)).logits) < 1e-5
    assert graphs[0].code.count("thinmat.fused_linear") == 4


def test_lora_on_one_of_the_layers():
    peft = pytest.importorskip("peft")
    (model, dense, _), logits = llama(), []
    for each in (dense.float(), model):
        torch.manual_seed(0)
        adapted = peft.get_peft_model(each, peft.LoraConfig(target_modules=["v_proj", "up_proj"]))
        for name, parameter in adapted.named_parameters():
            if "lora" in name:
                parameter.data = architectures.noise(*parameter.shape) / 10
        logits.append(output_of(adapted, {"input_ids": tokens(2)}))
    assert distance(*logits) < 1e-5


# How many layers are fused in two blocks. The sweep of all architectures is too narrow for joined layers.
FUSED = {f"{name}ForCausalLM": 10 for name in ("Qwen3", "Gemma2", "Olmo2", "Cohere", "Lfm2")}
FUSED |= {f"{name}ForCausalLM": 6 for name in ("Phi", "OPT", "GPTJ", "Mixtral")}
FUSED |= {"BertForMaskedLM": 6, "ViTForImageClassification": 6, "T5ForConditionalGeneration": 12}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", FUSED)
def test_architectures(name, monkeypatch):
    for setting in (architectures.SIZES[architectures.WIDTH] + " head_dim d_kv").split():
        monkeypatch.setitem(architectures.SMALL, setting, 2 * architectures.SMALL[setting])
    model, batch = architectures.example(name)
    thinmat.prune_model(model, method="magnitude")
    expected, report = output_of(model, batch), thinmat.sparsify(model)
    assert distance(output_of(model, batch), expected) < 1e-4
    assert sum(each.fusion is not None for each in report.layers) == FUSED[name]
