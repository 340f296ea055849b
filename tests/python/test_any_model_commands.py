"""The commands take any kind of model, copy what they do not change, and judge it by a measure that fits."""

import json
import math

import pytest
import torch

import thinmat
from architectures import example
from thinmat._compress.data import read_data
from thinmat._compress.text import Sizes
from tiny_models import command, prose, refusal, save_tiny_model, transformers

from safetensors.torch import load_file, save_file  # isort: skip
from thinmat._integrations.source import Source  # isort: skip

pytestmark = pytest.mark.filterwarnings("ignore")
QUICK = ["--method", "magnitude", "--no-compare", "--device", "cpu"]
SMALL = ["--window", 32, "--samples", 8, "--eval-tokens", 128]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("thinmat._bench.timing.ROUNDS", 2)


def tensors_in(folder):
    return {
        key: each.clone() for file in folder.glob("*.safetensors") for key, each in load_file(file).items()
    }


def save_with_tokenizer(name, folder):
    """It has a token for each letter, and puts [ and ] around a text."""
    from tokenizers import Tokenizer, models, processors

    letters = ["~", "[", "]", *map(chr, range(0x100, 0x140)), *"\n .ïabcdefghijklmnopqrstuvwxyz", *"ABCDEFGH"]
    core = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    core.post_processor = processors.TemplateProcessing(single="[ $A ]", special_tokens=[("[", 1), ("]", 2)])
    specials = {"mask_token": "~", "cls_token": "[", "sep_token": "]"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, **specials).save_pretrained(folder)
    (model := example(name)[0]).save_pretrained(folder)
    (folder.parent / "text.txt").write_text(prose(400), encoding="utf-8")
    return model


def save_pictures(folder, count):
    image = pytest.importorskip("PIL.Image")
    for number in range(count):
        (folder / f"class {number % 2}").mkdir(parents=True, exist_ok=True)
        pixels = torch.randint(256, (20, 30, 3), dtype=torch.uint8).numpy()
        image.fromarray(pixels).convert("RGB" if number else "L").save(
            folder / f"class {number % 2}/{number}.PNG"
        )


@pytest.mark.parametrize(
    "name",
    [
        "Gemma3ForConditionalGeneration",  # renamed, with a tower
        "MixtralForCausalLM",  # stacked as it loads
        "BertForMaskedLM",
        "Mamba2ForCausalLM",  # its config holds Infinity
        "FluxTransformer2DModel",
    ],
)
def test_what_is_not_pruned_is_copied(tmp_path, capsys, name):
    model, source = example(name)[0].bfloat16(), tmp_path / "in"
    model.save_pretrained(source)
    before = tensors_in(source)
    # Vectors, routers and one linear layer are more precise than the rest.
    precise = [key for key in before if before[key].dim() == 1 or key.endswith("gate.weight")]
    precise += [key for key in before if key.endswith(("q_proj.weight", "to_q.weight"))][:1]
    before |= {key: torch.randn(before[key].shape) for key in precise}
    before["draft.weight"] = torch.randn(8, 8, dtype=torch.float64)
    save_file(before, next(source.glob("*.safetensors")), {"format": "pt"})
    (source / "1_Pooling").mkdir()
    others = ["LICENSE", "preprocessor_config.json", "1_Pooling/config.json"]
    for file in [*others, "pytorch_model.bin"]:
        (source / file).write_text("{}")

    report = command(capsys, "prune", source, "--out", "packed", *QUICK)
    command(capsys, "convert", "packed", "--to", "dense", "--out", "dense")
    after = tensors_in(tmp_path / "dense")
    assert {key: each.dtype for key, each in after.items()} == {
        key: each.dtype for key, each in before.items()
    }
    changed = [key for key in before if not after[key].equal(before[key])]
    pruned = sum(math.prod(each["shape"]) for each in report["layers"] if each["pattern"])
    assert sum(before[key].numel() for key in changed) == pruned > 0  # a stack is many tensors in the files
    for key in changed:
        largest = before[key].abs().unflatten(1, (-1, 4)).topk(2).values
        assert after[key].abs().unflatten(1, (-1, 4)).topk(2).values.equal(largest)
        assert after[key].equal(before[key] * (after[key] != 0))
    assert all((tmp_path / "dense" / file).exists() for file in others)
    assert not (tmp_path / "packed/pytorch_model.bin").exists()
    assert json.loads((tmp_path / "dense/config.json").read_text()) == json.loads(
        (source / "config.json").read_text()
    )


def test_force_keeps_the_documents_that_are_there(tmp_path, capsys):
    for folder in ("in", "out"):
        (save_tiny_model(tmp_path / folder) / "README.md").write_text(folder)
    (tmp_path / "out/chat_template.jinja").write_text("the old tokenizer's")
    assert (
        "keeps its own README.md" in command(capsys, "prune", "in", "--out", "out", "--force", *QUICK)["text"]
    )
    assert (tmp_path / "out/README.md").read_text() == "out"
    assert not (tmp_path / "out/chat_template.jinja").exists()


def test_a_language_model_needs_no_text(tmp_path, capsys, device):
    save_tiny_model(tmp_path / "in", initializer_range=0.1)
    results = command(capsys, "prune", "in", "--out", "out", "--samples", 8, "--device", device)
    assert (results["method"], results["calibration"]["own_text"], results["data"]) == (
        "refit",
        True,
        "own text",
    )
    assert results["dtype"] == "fp32"
    assert {each.dtype for each in tensors_in(tmp_path / "out").values() if each.is_floating_point()} == {
        torch.float32
    }
    distances = [each["kl_divergence"] for each in (*results["rounded"].values(), results["quality"])]
    assert 0 < distances[0] < distances[1] < distances[2]
    assert (
        "Quantising alone gives a better model in no more bytes: dense fp8 or dense int4" in results["text"]
    )


@pytest.mark.parametrize(
    ("name", "measures"),
    [
        ("BertForMaskedLM", {"perplexity", "baseline_perplexity", "kl_divergence", "top1_agreement"}),
        ("BertModel", {"relative_error", "cosine_similarity"}),
        ("T5ForConditionalGeneration", {"kl_divergence", "top1_agreement"}),
    ],
)
def test_other_models_that_read_text(tmp_path, capsys, device, name, measures):
    save_with_tokenizer(name, tmp_path / "in")
    flags = ["--calibration", "text.txt", "--device", device, *SMALL]
    results = command(capsys, "prune", "in", "--out", "out", *flags)
    assert results["quality"].keys() == measures | {"window", "tokens"}
    assert results["method"] == "refit"
    assert results["forward"]["speedup"] > 0
    if "perplexity" not in measures:
        assert "give a --baseline" in refusal(
            capsys, "eval", "out", "--text", "text.txt", "--window", 32, "--eval-tokens", 64
        )


def test_a_model_that_sees(tmp_path, capsys, device):
    model = example("ViTForImageClassification")[0]
    model.save_pretrained("in")
    size = dict.fromkeys(("height", "width"), model.config.image_size)
    processor = {"image_processor_type": "ViTImageProcessor", "size": size}
    (tmp_path / "in/preprocessor_config.json").write_text(json.dumps(processor))
    save_pictures(tmp_path / "pictures", 12)
    results = command(
        capsys,
        "prune",
        "in",
        "--out",
        "out",
        "--calibration",
        "pictures",
        "--eval",
        "./pictures/",
        "--device",
        device,
    )
    assert (results["calibration"], results["quality"]["pictures"]) == ({"pictures": 9}, 3)
    scores = command(capsys, "eval", "out", "--baseline", "in", "--data", "pictures", "--device", device)
    assert scores["pictures"] == 12
    assert scores["kl_divergence"] > 0
    (tmp_path / "pictures/broken.jpg").write_text("no picture")
    assert "cannot read the picture" in refusal(
        capsys, "eval", "out", "--baseline", "in", "--data", "pictures"
    )
    assert "takes a folder of pictures" in refusal(
        capsys, "prune", "in", "--out", "new", "--calibration", "a.txt"
    )


def test_a_model_that_hears_is_calibrated_from_python(tmp_path, capsys, device):
    model = example("Wav2Vec2ForCTC")[0]
    state = {key: each for key, each in model.state_dict().items() if "masked_spec_embed" not in key}
    assert len(state) < len(model.state_dict())  # only training uses it, and checkpoints often lack it
    model.save_pretrained("in", state_dict=state)
    results = command(capsys, "prune", "in", "--out", "out", "--device", device)
    assert (results["method"], results["data"]) == ("magnitude", "random")
    assert "calibrate this model from Python" in results["text"]
    for flags in (["--method", "refit"], ["--calibration", "a.txt"]):
        assert "from Python" in refusal(capsys, "prune", "in", "--out", "new", *flags)


def test_a_pipeline_has_its_denoiser_pruned_and_timed(tmp_path, capsys, monkeypatch):
    diffusers = pytest.importorskip("diffusers")
    monkeypatch.setattr("thinmat._bench.case.MOST_COPIES", 2)
    denoiser = example("DiTTransformer2DModel")[0]
    diffusers.DiTPipeline(denoiser, diffusers.AutoencoderKL(), diffusers.DDIMScheduler()).save_pretrained(
        "in"
    )
    results = command(capsys, "prune", "in", "--out", "out", "--device", "cpu")
    assert 0 < results["rounded"]["fp8"]["relative_error"] < results["quality"]["relative_error"]
    pipeline = diffusers.DiTPipeline.from_pretrained("out")
    assert any(isinstance(each, thinmat.SparseLinear) for each in pipeline.transformer.modules())
    pipeline.save_pretrained("again")
    timed = command(capsys, "bench", "again", "--time-ms", 1, "--device", "cpu")
    assert timed["logits_error"] < 1e-4 < timed["forward"]["speedup"]
    assert "causal language models" in refusal(capsys, "bench", "out", "--measure", "decode")


def test_a_perplexity_of_nan_is_a_failure(tmp_path, capsys):
    tensors = tensors_in(save_tiny_model(tmp_path / "in"))
    tensors["model.norm.weight"][0] = torch.nan
    save_file(tensors, "in/model.safetensors")
    (tmp_path / "text.txt").write_text(prose(100), encoding="utf-8")
    assert "perplexity is nan" in refusal(capsys, "eval", "in", "--text", "text.txt", "--eval-tokens", 64)


@pytest.mark.parametrize("name", ["LlavaForConditionalGeneration", "CLIPModel"])
def test_models_that_read_and_see_take_captions(tmp_path, capsys, name):
    model = save_with_tokenizer(name, tmp_path / "in")
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained("in")
    vision = model.config.vision_config
    pictures = transformers.CLIPImageProcessor(size=vision.image_size, crop_size=vision.image_size)
    if name == "CLIPModel":
        processor = transformers.CLIPProcessor(pictures, tokenizer)
    else:
        token = tokenizer.convert_ids_to_tokens(model.config.image_token_id)
        processor = transformers.LlavaProcessor(
            pictures,
            tokenizer,
            vision.patch_size,
            "default",
            image_token=token,
            num_additional_image_tokens=1,
        )
    processor.save_pretrained("in")
    save_pictures(tmp_path / "pictures", 4)
    for picture in list(tmp_path.rglob("*.PNG")):
        picture.with_suffix(".txt").write_text("a cat")
    results = command(capsys, "prune", "in", "--out", "out", "--calibration", "pictures", "--device", "cpu")
    towers = {"vision" in each["name"] for each in results["layers"] if each["pattern"]}
    assert towers == {True, False}
    assert results["quality"]["pictures"] == 1
    assert "perplexity" not in results["quality"]


def test_layers_that_are_split_as_they_load_come_back(tmp_path, capsys):
    model, batch = example("NomicBertModel")  # its files hold queries, keys and values as one matrix
    model.save_pretrained("in")
    command(capsys, "prune", "in", "--out", "out", "--skip", "*.k_proj", *QUICK)
    thinmat.prune_model(model, method="magnitude", skip=["*.k_proj"])
    torch.testing.assert_close(type(model).from_pretrained("out")(**batch)[0], model(**batch)[0])


@torch.no_grad()
def test_a_masked_language_model_is_scored_on_hidden_tokens_of_framed_windows(tmp_path, capsys):
    model, sizes = save_with_tokenizer("BertForMaskedLM", tmp_path / "in"), Sizes(32, 0, 4)
    (batch,) = read_data(Source("in"), None, "text", sizes, torch.device("cpu"), "text.txt").held_out
    ids, is_hidden = batch["input_ids"], batch["labels"] >= 0
    assert ids[:, [0, -1]].tolist() == [[1, 2]] * 4
    assert is_hidden.equal(ids == 0)
    assert is_hidden.sum(1).tolist() == [5] * 4
    flags = ["--text", "text.txt", "--window", 32, "--eval-tokens", 128, "--device", "cpu"]
    expected = model(**batch).loss.exp().item()
    assert command(capsys, "eval", "in", *flags)["perplexity"] == pytest.approx(expected, 1e-5)


def test_an_encoder_is_calibrated_on_framed_passages_of_many_lengths(tmp_path):
    save_with_tokenizer("BertModel", tmp_path / "in")

    def rows(share):
        data = read_data(Source("in"), "text.txt", "text", Sizes(62, 6, 0), torch.device("cpu"), share=share)
        return sorted(row for batch in data.batches for row in batch.tolist())

    everything = rows(slice(None))
    assert sorted(map(len, everything)) == [17] * 8 + [32] * 4 + [62] * 2
    assert {(row[0], row[-1]) for row in everything} == {(1, 2)}
    assert sorted(rows(slice(0, None, 2)) + rows(slice(1, None, 2))) == everything
