"""Text and pictures, as the commands read them."""

import gzip
import json
import shutil
import sys
import types

import pytest
import torch

from thinmat._compress.data import read_data
from thinmat._compress.documents import read_text
from thinmat._compress.text import Sizes
from tiny_models import prose, save_tiny_model

from thinmat._integrations.source import Source  # isort: skip

pytest.importorskip("charset_normalizer")

CPU = torch.device("cpu")
ROWS = ["naïve = one", "two\nlines\u2028 日本"]
JSON_LINES = "\n\n".join(json.dumps({"id": 1, "text": row}, ensure_ascii=False) for row in ROWS) + "\n \n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\n\n".join(ROWS)),
        ("a.jsonl", JSON_LINES),
        ("a", "\n" + JSON_LINES),
        ("a.json.gz", JSON_LINES),
        ("a.json", json.dumps([{"text": ROWS[0]}, {"text": None}, ROWS[1]], ensure_ascii=False, indent=2)),
    ],
    ids=["plain", "jsonl", "unnamed", "gzip", "array"],
)
def test_text_as_people_save_it(tmp_path, encoding, newline, name, content):
    data = content.replace("\n", newline).encode(encoding)
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    assert read_text(str(tmp_path / name), "text", 1000) == "\n\n".join(ROWS)


def test_only_the_start_of_a_long_text_is_read(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "0123456789"}\n' * 5000 + "broken")
    assert read_text(str(tmp_path / "a.jsonl"), "text", 100) == "\n\n".join(["0123456789"] * 9)


def test_a_data_set(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(RuntimeError, match="pip install datasets"):
        read_text("hf:owner/name", "text", 100)

    def load_dataset(*args, **kwargs):
        return iter([{"body": repr((args, kwargs["split"]))}, {"body": "more"}])

    monkeypatch.setitem(sys.modules, "datasets", types.SimpleNamespace(load_dataset=load_dataset))
    assert read_text("hf:owner/name", "body", 100) == "(('owner/name', None), 'train')\n\nmore"
    assert read_text("hf:owner/name:raw:test", "body", 10) == "(('owner/name', 'raw'), 'test')"


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        ("El niño comió mañana en España, ¿verdad? “Sí”, también.\n", "cp1252"),
        ("It costs £5 – or €6.\n", "utf-8"),  # noqa: RUF001
        ("Здравствуйте", "utf-16-le"),
    ],
)
def test_encodings_that_are_easily_mistaken(tmp_path, content, encoding):
    (tmp_path / "a.txt").write_bytes((content * 20).encode(encoding))
    assert read_text(str(tmp_path / "a.txt"), "text", 10**4) == content * 20


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_long_file_is_never_cut_inside_a_character_or_a_row(tmp_path, encoding):
    rows = [f"{number} 日本語の文章 😀 です" for number in range(9000)]
    (tmp_path / "a.txt").write_bytes("\n".join(rows).encode(encoding))
    array = json.dumps([{"other": "word " * 9, "text": row} for row in rows], ensure_ascii=False)
    (tmp_path / "a.json").write_bytes(array.encode(encoding))
    assert read_text(str(tmp_path / "a.txt"), "text", 50_000) == "\n".join(rows)[:50_000]
    assert read_text(str(tmp_path / "a.json"), "text", 20_000)[:19_998] == "\n\n".join(rows)[:19_998]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return Source(str(save_tiny_model(tmp_path_factory.mktemp("llama"))))


def test_conversations_go_through_the_chat_template(source, tmp_path, monkeypatch):
    template = "{% for each in messages %}<{{ each.role }}>{{ each.content }}{% endfor %}"
    monkeypatch.setattr(source.tokenizer, "chat_template", template)
    rows = [
        {"messages": [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}]},
        {"conversations": [{"from": "human", "value": "Who?"}, {"from": "gpt", "value": "Me."}]},
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    found = read_text(str(tmp_path / "a.jsonl"), "text", 100, tokenizer=source.tokenizer)
    assert found == "<user>Why?<assistant>So.\n\n<user>Who?<assistant>Me."


def test_held_out_text_may_be_cut_from_the_middle_of_the_calibration_text(source, tmp_path):
    whole = " ".join(f"w{number}" for number in range(400))
    (tmp_path / "a.txt").write_text(whole)
    (tmp_path / "b.txt").write_text(whole[700:])
    names = [str(tmp_path / name) for name in ("a.txt", "b.txt")]
    batches = read_data(source, names[0], "text", Sizes(256, 4, 2), CPU, names[1]).batches
    windows = torch.tensor(source.tokenizer(whole).input_ids[: 7 * 256]).view(7, 256)
    assert torch.cat(batches).equal(windows[[0, 1, 5, 6]])


def test_scoring_tokenises_only_what_it_needs(source, tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text(prose(50_000), encoding="utf-8")
    expected = source.tokenizer(prose(200)).input_ids[:256]
    lengths, kind = [], type(source.tokenizer)
    call = kind.__call__
    monkeypatch.setattr(
        kind, "__call__", lambda self, text, **k: lengths.append(len(text)) or call(self, text, **k)
    )
    held_out = read_data(source, None, "text", Sizes(32, 0, 8), CPU, str(tmp_path / "a.txt")).held_out
    assert torch.cat(held_out).flatten().tolist() == expected
    assert sum(lengths) < 4000


@pytest.mark.parametrize("other", ["./a.txt", "link.txt", "copy.txt", "head.txt"])
def test_held_out_text_is_held_out_under_any_name(source, tmp_path, monkeypatch, other):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text(prose(100), encoding="utf-8")
    (tmp_path / "head.txt").write_text(prose(50), encoding="utf-8")
    (tmp_path / "link.txt").symlink_to("a.txt")
    shutil.copy("a.txt", "copy.txt")
    batches, held_out = map(torch.cat, read_data(source, "a.txt", "text", Sizes(32, 10, 4), CPU, other))
    assert len(torch.cat([batches, held_out]).unique(dim=0)) == 14
