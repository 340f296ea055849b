"""`thinmat prune` keeps weights in files, and not in memory."""

from pathlib import Path

import pytest

import thinmat
from thinmat._checkpoint.journal import FolderJournal
from thinmat._cli import prune
from tiny_models import command, prose, save_tiny_model


def memory_of(model):
    """The bytes that the system could not drop: those not mapped from a file, and pages that were written."""
    tensors = [each._data if isinstance(each, thinmat.PackedWeight) else each for each in model.parameters()]
    left, is_ours, total = {each.data_ptr(): each.nbytes for each in tensors if each.is_cpu}, False, 0
    for line in Path("/proc/self/smaps").read_text().splitlines():
        first, *rest = line.split()
        if not first.endswith(":"):
            start, end = (int(each, 16) for each in first.split("-"))
            mapped = [at for at in left if start <= at < end and rest[3] != "0"]
            is_ours = bool([left.pop(at) for at in mapped])
        elif first == "Anonymous:" and is_ours:
            total += 1024 * int(rest[0])
    return total + sum(left.values())


@pytest.mark.parametrize("flags", ["--method magnitude", "--method refit", "--method wanda --dtype int8"])
def test_memory_holds_one_block(tmp_path, capsys, monkeypatch, flags, device):
    folder = save_tiny_model(tmp_path / "in", "gpt2", n_layer=6, n_embd=64)
    (text := tmp_path / "text.txt").write_text(prose(400))
    models, held, block_bytes = [], [], 12 * 64 * 64 * 4
    densify, record, save = prune.densify, FolderJournal.record, prune.save
    monkeypatch.setattr(prune, "densify", lambda model: models.append(model) or densify(model))
    monkeypatch.setattr(FolderJournal, "record", lambda *a: held.append(memory_of(models[0])) or record(*a))
    monkeypatch.setattr(prune, "save", lambda *a: held.append(memory_of(models[0])) or save(*a))
    data = ["--calibration", text, "--samples", 4] * ("magnitude" not in flags)
    options = [*flags.split(), *data, "--no-compare", "--device", device]
    command(capsys, "prune", folder, "--out", tmp_path / "out", *options)
    assert held == [block_bytes] * 6 + [0]
