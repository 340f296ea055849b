"""Runs the manual's Python examples, and follows its links."""

import contextlib
import re
import runpy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask

import thinmat
from reference import two_four
from tiny_models import tiny_model, tokens, transformers

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def examples_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def reader_has(page, device):
    """What the examples take for granted. Each gets a new model, so that it also works alone."""
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    model = tiny_model(hidden_size=64, intermediate_size=64, head_dim=16).to(device, dtype).requires_grad_()
    if page.stem in ("eight-bit", "distributed"):
        thinmat.prune_model(model, method="magnitude")
    weight, ids = two_four(64, 64, device, dtype=dtype), tokens(8).to(device)
    linear = nn.Linear(64, 64, device=device, dtype=dtype)
    x, (q, k, v) = torch.randn_like(weight[:3]), torch.randn(3, 1, 2, 256, 16, device=device, dtype=dtype)
    return {
        **{"torch": torch, "thinmat": thinmat, "AutoModelForCausalLM": transformers.AutoModelForCausalLM},
        **{"DistributedDataParallel": nn.parallel.DistributedDataParallel, "device": device, "model": model},
        **{"ids": ids, "prompt": ids[:1, :4], "batches": ids.split(4), "other_batches": ids.split(2)},
        **{"weight": weight, "bias": linear.bias.detach(), "x": x, "linear": linear, "predictor": linear},
        **{"gate": weight, "up": weight, "down_t": weight, "q": q, "k": k, "v": v, "length": 256, "size": 16},
        **{"values": (100 * weight).to(torch.int8), "weight_scale": torch.tensor([0.01], device=device)},
    }


@contextlib.contextmanager
def extras_for(page, names, tmp_path):
    device = names["device"]
    if page.stem == "pruning":
        thinmat.prune_model(model := tiny_model().to(names["weight"].dtype), method="magnitude")
        thinmat.sparsify(model)
        thinmat.save_model(model, "pruned")
    if page.stem == "attention":
        yield {"block_mask": create_block_mask(lambda _, __, i, j: i >= j, 1, 1, 2048, 2048, device)}
    elif page.stem == "distributed":
        dist.init_process_group("gloo", (tmp_path / "store").as_uri(), world_size=1, rank=0)
        try:
            yield {"mesh": dist.init_device_mesh("cpu", (1,))}
        finally:
            dist.destroy_process_group()
    else:
        yield {"graph": torch.cuda.CUDAGraph()} if device.type == "cuda" else {}


@pytest.mark.parametrize(
    "page", [page for page in PAGES[1:] if examples_of(page)], ids=lambda page: page.stem
)
def test_examples_run(page, device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    names = reader_has(page, torch.device("cpu") if page.stem == "distributed" else device)
    with extras_for(page, names, tmp_path) as extras:
        names |= extras
        for example in examples_of(page):
            if "torch.cuda" not in example or device.type == "cuda":
                exec(compile(example, page.name, "exec"), names)
                if page.stem != "activation-sparsity":  # whose examples build on each other
                    names["model"] = reader_has(page, names["device"])["model"]


def test_the_readme_packs_a_small_gpt2(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", lambda _: tiny_model("gpt2"))
    (example,) = examples_of(PAGES[0])
    exec(example, {})
    assert "12 of 13 linear layers are sparse" in capsys.readouterr().out
    assert isinstance(
        transformers.GPT2LMHeadModel.from_pretrained("gpt2-2of4").transformer.h[0].mlp.c_fc,
        thinmat.SparseLinear,
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_performance_tables_match_the_results():
    assert runpy.run_path(str(ROOT / "scripts/performance_tables.py"))["main"](check=True) == 0
