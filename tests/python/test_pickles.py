"""Whole models, pickled by this release and by the first."""

import io
import pickletools
import subprocess
import sys
import zipfile
from pathlib import Path

import torch

import thinmat
from tiny_models import tiny_model, tokens

FIRST = Path(__file__).parent / "data/model_v1.pt"


def assert_whole(stored):
    with torch.no_grad():
        torch.testing.assert_close(stored["model"](stored["x"]), stored["y"])
        torch.testing.assert_close(stored["attention"](*[stored["q"]] * 3), stored["o"])
    assert isinstance(stored["thresholds"], thinmat.Thresholds)
    assert "linear layers are sparse" in str(stored["report"])
    assert isinstance(stored["sparsity"], thinmat.SparsityReport)
    assert stored["quantizer"].quantization_config.version == 1
    stored["model"].load_state_dict(stored["model"].state_dict())  # which calls a pickled hook


def pickled_again(value):
    """The copy, and the modules of ours that the pickle names."""
    torch.save(value, file := io.BytesIO())
    with zipfile.ZipFile(file) as archive:
        steps = pickletools.genops(archive.read("archive/data.pkl"))
    modules = {argument.split()[0] for step, argument, _ in steps if step.name == "GLOBAL"}
    file.seek(0)
    return torch.load(file, weights_only=False), {each for each in modules if each.startswith("thinmat")}


def test_the_first_release_loads_and_is_saved_under_public_names():
    assert_whole(stored := torch.load(FIRST, weights_only=False))
    again, modules = pickled_again(stored)
    assert_whole(again)
    assert {"thinmat", "thinmat.serialization"} < modules
    assert not [name for name in modules if "._" in name]


def test_it_loads_before_thinmat_is_imported():
    subprocess.run(
        [sys.executable, "-c", f"import torch; torch.load({str(FIRST)!r}, weights_only=False)"], check=True
    )


def test_a_packed_language_model():
    thinmat.prune_model(model := tiny_model())
    thinmat.sparsify(model)
    again, modules = pickled_again(model)
    assert modules == {"thinmat", "thinmat.serialization"}
    assert torch.equal(again(tokens(2)).logits, model(tokens(2)).logits)
