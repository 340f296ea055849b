"""A tiny random model of any architecture of transformers or diffusers, and a batch for it."""

import inspect

import pytest
import torch

from tiny_models import tokens, transformers

WIDTH, PICTURE, PICTURE_TOKEN = 32, 32, 100

# Each size, with the names that configs know it by.
SIZES = {
    WIDTH: "hidden_size d_model n_embd dim embed_dim emb_dim embedding_size embedding_dim "
    "word_embed_proj_dim projection_dim out_hidden_size attention_hidden_size lru_width pooler_hidden_size "
    "input_embedding_size output_embedding_size output_hidden_size cross_attention_hidden_size "
    "encoder_hidden_size",
    48: "intermediate_size ffn_dim d_ff d_inner dff hidden_dim encoder_ffn_dim decoder_ffn_dim "
    "ffn_hidden_size intermediate_size_mlp mlp_dim shared_intermediate_size dense_intermediate_size",
    16: "moe_intermediate_size shared_expert_intermediate_size kv_lora_rank q_lora_rank chunk_size "
    "mamba_chunk_size num_mel_bins max_source_positions hidden_size_per_layer_input",
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers depth "
    "num_encoder_layers num_experts_per_tok",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads num_experts num_local_experts n_routed_experts rotary_dim",
    8: "head_dim d_kv d_head qk_rope_head_dim qk_nope_head_dim v_head_dim state_size time_step_rank "
    "mamba_d_state mamba_dt_rank mamba_n_heads mamba_d_head sliding_window patch_size linear_key_head_dim "
    "linear_value_head_dim",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace bos_token_id decoder_start_token_id",
    0: "pad_token_id",
    PICTURE_TOKEN: "image_token_id image_token_index",
    64: "max_position_embeddings n_positions max_target_positions",
    128: "vocab_size vocab_size_per_layer_input decoder_vocab_size",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
SMALL |= {
    "image_size": PICTURE,
    "eos_token_id": 2,
    "conv_dim": (16, 16),
    "conv_stride": (4, 4),
    "conv_kernel": (4, 4),
}
SMALL |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}


def shrunk(config, changes):
    """The settings that make this config small."""
    known = inspect.signature(type(config)).parameters
    usual = vars(config)
    settings = {
        name: size
        for name, size in SMALL.items()
        if name in known
        and isinstance(usual.get(config.attribute_map.get(name, name)), int) == isinstance(size, int)
    }
    for name in config.sub_configs:
        if (inner := getattr(config, name, None)) is not None:
            settings[name] = type(inner)(**shrunk(inner, changes.get(name, {})))
    return settings | {name: each for name, each in changes.items() if name not in config.sub_configs}


def of_transformers(name, **changes):
    if not hasattr(transformers, name):
        pytest.skip(f"this release of transformers has no {name}")
    kind = getattr(transformers, name)
    config = kind.config_class(**shrunk(kind.config_class(), changes))
    torch.manual_seed(0)
    return kind(config).eval()


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def batch_for(model, picture_tokens=None):
    """Tokens, pictures or sound, whichever it takes. A decoder beside an encoder gets tokens too."""
    takes, config = inspect.signature(model.forward).parameters, model.config
    shapes = {
        "pixel_values": (4, 3, PICTURE, PICTURE),
        "input_values": (4, 400),
        "input_features": (4, 16, 32),
    }
    name = model.main_input_name
    batch = {name: noise(*shapes[name]) if name in shapes else tokens(4, 24)}
    if picture_tokens is not None:
        batch = {"input_ids": tokens(4, 24), "pixel_values": noise(*shapes["pixel_values"])}
        batch["input_ids"][:, 1 : 1 + picture_tokens] = PICTURE_TOKEN
    if getattr(config, "is_encoder_decoder", False) and "decoder_input_ids" in takes:
        batch["decoder_input_ids"] = tokens(4, 20, seed=1)
    return batch


def _plain(suffix, names):
    return {name + suffix: {} for name in names.split()}


_HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
_HYBRID |= {"linear_num_value_heads": 4}
_STAGES = {"embed_dim": 16, "depths": [2, 2], "num_heads": [2, 4], "window_size": 4, "patch_size": 4}
_SHARED_KEYS = {"num_hidden_layers": 4, "num_kv_shared_layers": 2}
_SHARED_KEYS |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
_TIMES = torch.tensor([10, 200, 500, 900])
_HEADS = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2, "in_channels": 4}
_IMAGE = {"hidden_states": noise(4, 4, 8, 8), "timestep": _TIMES}
_PROMPT = {"encoder_hidden_states": noise(4, 12, WIDTH)}
_POOLED = {"pooled_projections": noise(4, WIDTH)}
_JOINT = {"joint_attention_dim": WIDTH, "pooled_projection_dim": WIDTH}

# Each class, with the settings that shrinking does not find.
TRANSFORMERS = {
    # Decoders
    **_plain(
        "ForCausalLM", "Llama Mistral Qwen2 Qwen3 Gemma2 Phi Phi3 OPT Bloom Falcon GPTNeoX GPTJ GPTBigCode"
    ),
    **_plain("ForCausalLM", "Mpt Cohere Olmo2 Starcoder2 Lfm2"),
    **_plain("LMHeadModel", "GPT2 XLNet"),
    "Gemma3nForCausalLM": _SHARED_KEYS
    | {"intermediate_size": 48, "laurel_rank": 8, "activation_sparsity_pattern": [0.0] * 4},
    "Gemma4ForCausalLM": _SHARED_KEYS | {"global_head_dim": 8},
    # Experts
    **_plain("ForCausalLM", "Mixtral Qwen2Moe Qwen3Moe DeepseekV3 GptOss GraniteMoe Llama4"),
    "SwitchTransformersForConditionalGeneration": {
        "num_sparse_encoder_layers": 1,
        "num_sparse_decoder_layers": 1,
    },
    # State-space and recurrent
    **_plain("ForCausalLM", "Mamba FalconMamba Rwkv"),
    "Mamba2ForCausalLM": {"num_heads": 8},
    "JambaForCausalLM": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "RecurrentGemmaForCausalLM": {"num_hidden_layers": 3, "lru_width": WIDTH},
    "Qwen3NextForCausalLM": _HYBRID,
    # Encoders
    **_plain("ForMaskedLM", "Bert Roberta Albert DistilBert DebertaV2 Electra ModernBert MPNet"),
    "LongformerForMaskedLM": {"attention_window": 8},
    # Encoders with decoders
    **_plain("ForConditionalGeneration", "T5 Bart Pegasus M2M100 T5Gemma"),
    # Vision
    **_plain("ForImageClassification", "ViT DeiT Beit Dinov2 Siglip"),
    "SwinForImageClassification": _STAGES,
    "ConvNextForImageClassification": {
        "num_stages": 2,
        "hidden_sizes": [16, 32],
        "depths": [2, 2],
        "patch_size": 4,
    },
    "ViTMAEForPreTraining": {
        "decoder_hidden_size": WIDTH,
        "decoder_intermediate_size": 48,
        "mask_ratio": 0.25,
    }
    | {"decoder_num_hidden_layers": 2, "decoder_num_attention_heads": 4},
    # Audio
    **_plain("ForCTC", "Wav2Vec2 Hubert WavLM"),
    "WhisperForConditionalGeneration": {"begin_suppress_tokens": None},
    # Pictures with text
    "CLIPModel": {"picture_tokens": 0},
    "BlipForConditionalGeneration": {"picture_tokens": 0},
    "LlavaForConditionalGeneration": {"picture_tokens": 16, "vision_feature_layer": -1},
    "PaliGemmaForConditionalGeneration": {"picture_tokens": 16, "vision_config": {"projection_dim": WIDTH}},
    "Gemma3ForConditionalGeneration": {"picture_tokens": 4, "mm_tokens_per_image": 4},
}

# Each class, with its settings and a batch.
DIFFUSERS = {
    "FluxTransformer2DModel": (
        _HEADS | _JOINT | {"num_single_layers": 2, "axes_dims_rope": (4, 6, 6)},
        {"hidden_states": noise(4, 24, 4), "timestep": _TIMES / 1000, **_PROMPT, **_POOLED}
        | {"img_ids": noise(24, 3), "txt_ids": torch.zeros(12, 3)},
    ),
    "SD3Transformer2DModel": (
        _HEADS | _JOINT | {"sample_size": 8, "caption_projection_dim": WIDTH, "pos_embed_max_size": 8},
        _IMAGE | _PROMPT | _POOLED,
    ),
    "DiTTransformer2DModel": (_HEADS | {"sample_size": 8}, _IMAGE | {"class_labels": _TIMES}),
    "PixArtTransformer2DModel": (
        _HEADS | {"sample_size": 8, "cross_attention_dim": WIDTH, "caption_channels": WIDTH},
        _IMAGE | _PROMPT,
    ),
    "WanTransformer3DModel": (
        _HEADS | {"text_dim": WIDTH, "freq_dim": WIDTH, "ffn_dim": 48, "rope_max_seq_len": 16},
        _IMAGE | _PROMPT | {"hidden_states": noise(4, 4, 2, 8, 8)},
    ),
    "UNet2DConditionModel": (
        {"block_out_channels": (16, 32), "norm_num_groups": 4, "cross_attention_dim": WIDTH}
        | {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"), "attention_head_dim": 2}
        | {"up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"), "use_linear_projection": True},
        {"sample": noise(4, 4, 8, 8), "timestep": _TIMES, **_PROMPT},
    ),
}


def example(name):
    """The model, and a batch that reaches all of it."""
    if name in DIFFUSERS:
        settings, batch = DIFFUSERS[name]
        kind = getattr(pytest.importorskip("diffusers"), name)
        torch.manual_seed(0)
        return kind(**settings).eval(), batch
    changes = dict(TRANSFORMERS.get(name, {}))
    picture_tokens = changes.pop("picture_tokens", None)
    model = of_transformers(name, **changes)
    return model, batch_for(model, picture_tokens)
