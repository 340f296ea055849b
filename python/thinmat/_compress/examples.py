"""Random arguments for a model of transformers or diffusers, guessed from its signature and its config."""

import contextlib
import inspect
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from thinmat._compress.batches import device_of, inferring, run_batch
from thinmat._compress.quality import main_output
from thinmat._compress.sampling import context_of, writes_text

TOKENS = {"cuda": 2048, "cpu": 256}
LATENT_SIDE = {"cuda": 64, "cpu": 16}
PROMPT_TOKENS = 32
AUDIO_SAMPLES = 16_000
PROMPT_WIDTHS = (
    *("caption_channels", "joint_attention_dim", "encoder_hid_dim"),
    *("cross_attention_dim", "text_embed_dim", "text_dim"),
)

# For each argument, the shapes to try. Those of integers are lists, and those of floats tuples.
Shapes = dict[str, list[Sequence[int]]]


def _setting(config: Any, *names: str, usual: int = 0) -> int:
    """The first of these that the config has, or that one inside it has."""
    settings = config if isinstance(config, Mapping) else config.to_dict()
    inner = [each for each in settings.values() if isinstance(each, Mapping)]
    for name, each in itertools.product(names, [settings, *inner]):
        value = each.get(name)
        if (
            isinstance(value := value[0] if value and isinstance(value, list | tuple) else value, int)
            and value > 0
        ):
            return value
    return usual


def _transformers_shapes(model: Any, arguments: Mapping[str, Any]) -> Shapes:
    config = model.config
    side, colours = _setting(config, "image_size", usual=224), _setting(config, "num_channels", usual=3)
    bands = _setting(
        config, "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", usual=80
    )
    frames = 2 * _setting(config, "max_source_positions", usual=256)
    video = (1, _setting(config, "num_frames", usual=8), colours, side, side)
    known: Shapes = {
        "input_ids": [[1, context_of(model, TOKENS[device_of(model).type])]],
        "pixel_values": [(1, colours, side, side), video],
        "pixel_values_videos": [video],
        "input_values": [
            (1, AUDIO_SAMPLES),
            (1, 1, AUDIO_SAMPLES),
            (1, _setting(config, "max_length"), bands),
        ],
        "input_features": [(1, bands, frames), (1, frames, bands)],
    }
    names = model.main_input_name if isinstance(model.main_input_name, list) else [model.main_input_name]
    if not writes_text(model) and {"input_ids", "pixel_values"} <= arguments.keys():
        names = ["input_ids", "pixel_values"]
    shapes = {name: known.get(name, []) for name in names}
    if config.is_encoder_decoder and "decoder_input_ids" in arguments:
        shapes["decoder_input_ids"] = [
            [1, min(PROMPT_TOKENS, _setting(config, "max_target_positions", usual=99))]
        ]
    return shapes


def _diffusers_shapes(model: Any, arguments: Mapping[str, Any]) -> Shapes:
    config, most = model.config, LATENT_SIDE[device_of(model).type]
    width, side = _setting(config, "in_channels", usual=4), _setting(config, "sample_size", usual=most)
    latents: list[Sequence[int]] = [
        (1, width, side, side),
        (1, width, 1, side, side),
        (1, 1, width, side, side),
    ]
    latents = (
        [(1, side * side, width)]
        if "img_ids" in arguments
        else [*latents, (1, side, width), (1, width, side)]
    )
    prompt = _setting(config, "max_text_seq_length", usual=PROMPT_TOKENS)
    known: Shapes = {
        "hidden_states": latents,
        "sample": latents,
        "timestep": [[1]],
        "img_ids": [(side * side, 3)],
        "txt_ids": [(prompt, 3)],
    }
    if widths := [each for name in PROMPT_WIDTHS if (each := _setting(config, name))]:
        known["encoder_hidden_states"] = [(1, prompt, each) for each in widths]
    if pooled := _setting(config, "pooled_projection_dim"):
        known["pooled_projections"] = [(1, pooled)]
    if config.get("guidance_embeds"):
        known["guidance"] = [(1,)]
    if _setting(config, "num_class_embeds", "num_embeds_ada_norm"):
        known["class_labels"] = [[1]]
    return {name: each for name, each in known.items() if name in arguments}


def _guesses(model: Any) -> Iterator[dict[str, torch.Tensor]]:
    arguments, generator = inspect.signature(model.forward).parameters, torch.Generator().manual_seed(0)
    is_diffusion = isinstance(model.config, Mapping)
    shapes = (_diffusers_shapes if is_diffusion else _transformers_shapes)(model, arguments)
    vocabulary = 1 if is_diffusion else getattr(model.config.get_text_config(), "vocab_size", None) or 1

    def random(name: str, shape: Sequence[int]) -> torch.Tensor:
        if isinstance(shape, tuple):
            return torch.randn(shape, generator=generator).to(model.dtype)
        ids = torch.randint(vocabulary, list(shape), generator=generator)
        end = None if is_diffusion else getattr(model.config.get_text_config(), "eos_token_id", None)
        if name == "input_ids" and isinstance(end, int) and 0 <= end < vocabulary:
            ids[:, -1] = end  # where some classifiers look
        return ids

    for choice in itertools.product(*shapes.values()):
        yield {name: random(name, shape) for name, shape in zip(shapes, choice, strict=True)}


def example_batch(model: Any) -> dict[str, torch.Tensor] | None:
    """The first guess that the model runs on, or None."""
    with inferring(model):
        for batch in _guesses(model):
            with contextlib.suppress(Exception):  # a wrong guess fails in any way at all
                run_batch(model, batch)
                return batch
    return None


def is_unused(model: Any, names: Sequence[str]) -> bool:
    """Whether these vectors serve only training, as some that checkpoints leave out do. It zeroes them."""
    state = model.state_dict()
    tensors = [state.get(name) for name in names]
    if not all(each is not None and each.dim() <= 1 and each.is_floating_point() for each in tensors):
        return False
    if (batch := example_batch(model)) is None:
        return False
    for each in tensors:
        each.fill_(math.nan)
    with inferring(model):
        is_finite = bool(main_output(run_batch(model, batch))[1].isfinite().all())
    for each in tensors:
        each.zero_()
    return is_finite
