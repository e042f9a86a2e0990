"""Any architecture as a tiny random model, without dropout and with a short sliding window."""

import copy
import importlib
import re
from typing import Any

VOCABULARY, WINDOW = 160, 6
_MOST_PARAMETERS = 30_000_000

_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    64: "hidden_size d_model n_embd dim emb_dim embedding_size embed_dim word_embed_proj_dim pooler_hidden_size "
    "input_embedding_size output_embedding_size intermediate_size ffn_dim n_inner d_inner d_ff dff hidden_dim "
    "encoder_ffn_dim decoder_ffn_dim ffn_hidden_size attention_hidden_size lru_width dense_intermediate_size "
    "intermediate_size_mlp true_hidden_size intra_bottleneck_size shared_intermediate_size d_latents embedding_dim",
    32: "moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size q_lora_rank kv_lora_rank "
    "entity_vocab_size moe_shared_expert_intermediate_size",
    16: "head_dim d_head d_kv kv_channels v_head_dim global_head_dim index_head_dim hidden_size_per_layer_input "
    "linear_key_head_dim linear_value_head_dim attention_head_size qk_head_dim swa_head_dim",
    8: "qk_nope_head_dim qk_rope_head_dim rotary_dim mamba_chunk_size chunk_size mamba_d_state "
    "state_size ssm_state_size",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads "
    "num_key_value_heads num_kv_heads num_experts num_local_experts n_routed_experts moe_num_experts index_n_heads "
    "linear_num_key_heads linear_num_value_heads zero_expert_num num_hidden_layers n_layer n_layers num_layers "
    "encoder_layers decoder_layers depth",
    2: "num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts",
    1: "n_group topk_group first_k_dense_replace n_groups mamba_n_groups",
    0: "num_kv_shared_layers",
}
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}
_WINDOWS = ("sliding_window", "window_size", "attention_window", "attention_window_size", "sliding_window_size")
_NOISE = re.compile("dropout|pdrop|layerdrop|drop_?path|drop_rate|jitter")
_NEEDED = ("num_key_value_heads", "head_dim", "num_experts_per_tok", "n_routed_experts")  # where they are `None`
_LAYERS = 4
_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")

_MAMBA: dict[str, object] = {"mamba_n_heads": 8, "mamba_d_head": 16}
# What an architecture's own rules ask for, beyond those sizes.
_SETTINGS: dict[str, dict[str, object]] = {
    "bamba": _MAMBA | {"attn_layer_indices": [1, 3]},
    "dots1": {"n_shared_experts": 1},
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 1, "mask_token_id": 4},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 128},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": {"linear_head_dim": 16, "linear_num_heads": 4},
    "nemotron_h": {"mamba_head_dim": 16, "mamba_num_heads": 8},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "zaya": {"num_experts_per_tok": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "xmod": {"default_language": "en_XX"},
}


def architectures() -> list[tuple[str, str]]:
    """Each as its kind, "causal" or "masked", and its model type."""
    auto = importlib.import_module("transformers.models.auto.modeling_auto")
    mappings = {"causal": auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, "masked": auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES}
    return [(kind, name) for kind, names in mappings.items() for name in names]


def _shrunk(settings: dict[str, Any], window: int) -> dict[str, Any]:
    sizes = _SIZE_OF | dict.fromkeys(_WINDOWS, window) | {"local_attention": 2 * window}
    layers = next((settings[name] for name in _COUNTS if isinstance(settings.get(name), int)), None)
    small: dict[str, Any] = {}
    for name, value in settings.items():
        if name == "per_layer_config":
            continue
        if isinstance(value, dict) and name.endswith("config"):
            value = _shrunk(value, window)
        elif _NOISE.search(name) and isinstance(value, float):
            value = 0.0
        elif name in sizes and (type(value) is int or (value is None and name in _NEEDED)):
            value = sizes[name]
        elif isinstance(value, list) and len(value) == layers and not name.endswith("token_id"):
            # Every kind of layer stays.
            kinds = [kind for index, kind in enumerate(value) if kind not in value[:index]]
            value = [sizes.get(name, kind) for kind in (kinds * _LAYERS)[:_LAYERS]]
        elif name.endswith(("token_id", "token_index")) and isinstance(value, int) and value >= VOCABULARY:
            value = 0 if name.startswith("pad") else VOCABULARY - 1 - len(small) % 40
        small[name] = value
    if "qk_rope_head_dim" in small and "head_dim" in small:
        small["head_dim"] = small["qk_rope_head_dim"]
    return small


def tiny_settings(name: str, window: int = WINDOW) -> dict[str, Any]:
    default = importlib.import_module("transformers").AutoConfig.for_model(name)
    return _shrunk(copy.deepcopy(default.to_dict()), window) | _SETTINGS.get(name, {})


def tiny_model(kind: str, name: str, attention: str | None = None, *, window: int = WINDOW, **settings: object) -> Any:
    torch, transformers = importlib.import_module("torch"), importlib.import_module("transformers")
    default, small = transformers.AutoConfig.for_model(name), tiny_settings(name, window) | settings
    if kind == "causal" and "is_decoder" in small:
        small["is_decoder"] = True
    for key in ("model_type", "transformers_version"):
        small.pop(key, None)
    heads = {"causal": "CausalLM", "masked": "MaskedLM", "images": "ImageTextToText"}
    auto = getattr(transformers, f"AutoModelFor{heads[kind]}")

    def build() -> Any:
        return auto.from_config(type(default)(**copy.deepcopy(small)), attn_implementation=attention)

    with torch.device("meta"):
        if (count := sum(weight.numel() for weight in build().parameters())) > _MOST_PARAMETERS:
            raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    model = build().eval()
    with torch.no_grad():  # weights that start small, or at zero, would hide a leak
        for weight in model.parameters():
            noise = torch.randn_like(weight) * 0.05
            weight += noise * weight.requires_grad  # A fixed table, such as RoFormer's sines, has to stay as it is.
    return model
