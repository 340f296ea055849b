"""Tiny random models of many architectures go through pruning, packing, saving and loading."""

import copy

import pytest
import torch

import thinmat
from architectures import DIFFUSERS, TRANSFORMERS, example
from thinmat._compress import schedule
from thinmat._compress.batches import tensors_in

pytestmark = pytest.mark.filterwarnings("ignore")

PACKED = thinmat.SparseLinear, thinmat.GroupedLinear


@torch.no_grad()
def output_of(model, batch):
    torch.manual_seed(0)  # masked autoencoders draw their masks
    outputs = (each for each in tensors_in(model(**batch)) if each.is_floating_point())
    return next(each for each in outputs if each.dim())


def distance(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def packed_in(model):
    return {name for name, each in model.named_modules() if isinstance(each, PACKED)}


@pytest.mark.parametrize("name", [*TRANSFORMERS, *DIFFUSERS])
def test_the_same_model_comes_out(name, tmp_path, monkeypatch):
    model, batch = example(name)
    dense, crude = output_of(model, batch), copy.deepcopy(model)
    thresholds = thinmat.calibrate_thresholds(model, [batch], 0.5)
    thinmat.prune_model(crude, method="magnitude")

    verdicts, learn = [], schedule.Schedule.learn
    monkeypatch.setattr(schedule.Schedule, "learn", lambda *a: verdicts.append(learn(*a)) or verdicts[-1])
    report = thinmat.prune_model(model, calibration=[batch])
    assert verdicts == [True], "it was not calibrated block by block"
    assert thresholds.values.keys() >= {
        each.name for each in report.layers if each.pattern and len(each.shape) == 2
    }
    pruned = output_of(model, batch)
    assert 0 < distance(pruned, dense) < distance(output_of(crude, batch), dense)

    packing = thinmat.sparsify(model)
    with thinmat.record_kernels() as kernels:
        packed = output_of(model, batch)
    assert distance(packed, pruned) < 1e-4
    assert packed_in(model) == {each.name for each in report.layers if each.pattern}
    linear = [each for each in report.layers if len(each.shape) == 2]
    assert len(kernels) >= sum(0.5 if each.fusion else 1 for each in packing.layers if each.pattern) * 0.9
    assert sum(each.dense_bytes for each in linear if each.pattern) > 0.3 * sum(
        each.dense_bytes for each in linear
    )

    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path).eval()
    assert packed_in(loaded) == packed_in(model)
    assert distance(output_of(loaded, batch), packed) < 1e-5
