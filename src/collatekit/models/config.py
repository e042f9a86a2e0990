"""What a model's config says, and a trial on short rows cannot show."""

from typing import Any

from ..layout.forms import SLIDING, ModelFacts

# These settings count tokens by their place in the row, so they matter only in rows that are wider than their value.
_BY_PLACE = ("attention_chunk_size", "index_topk", "keep_window_size")
_RECURRENT_LAYERS = ("linear", "mamba", "conv", "hybrid")
_RECURRENT_SETTINGS = ("mamba_d_conv", "conv_kernel")


def text_config(config: object) -> object:
    return getattr(config, "get_text_config", lambda: config)()


def read_config(config: object, dtype: str) -> ModelFacts:
    text = text_config(config)
    layer_types = tuple(dict.fromkeys(getattr(text, "layer_types", None) or ()))
    try:
        window = getattr(text, "sliding_window", None)
    except Exception:  # The window differs from layer to layer, and no mask of ours can follow that.
        window, layer_types = 1, (*layer_types, SLIDING, "windows of several sizes")
    if not isinstance(window, int) or window <= 0 or (layer_types and SLIDING not in layer_types):
        window = None
    by_place = (*_BY_PLACE, "floor_scale") if getattr(text, "attn_temperature_tuning", False) else _BY_PLACE
    limits = [limit for name in by_place if isinstance(limit := getattr(text, name, None), int)]
    rope = getattr(text, "rope_parameters", None) or getattr(text, "rope_scaling", None) or ()
    is_dense = getattr(text, "_attn_implementation", None) in ("sdpa", "eager")
    return ModelFacts(
        dtype=dtype,
        layer_types=layer_types,
        window=window,
        widest=min(limits, default=None),
        text_only="mrope_section" in rope,  # An image's positions come from its grid.
        refusal=_reason_against(config),
        dense_width=getattr(text, "hidden_size", None) if is_dense else None,
        router_loss=has_router_loss(config),
    )


def _reason_against(config: object) -> str | None:
    if getattr(config, "is_encoder_decoder", False):
        return "its decoder attends to the whole row of its encoder"
    # A trial would also harm these two: one rebuilds its layers for short rows, and one rescales its weights.
    if getattr(config, "attention_type", None) == "block_sparse":
        return "its sparse attention goes by blocks of the row"
    if getattr(config, "rescale_every", 0):
        return "its recurrent state runs through the whole row"
    return None


def reason_against_adapters(model: Any) -> str | None:
    """Some of PEFT's adapters work on a row as a whole."""
    adapters = getattr(model, "peft_config", None)
    for adapter in adapters.values() if isinstance(adapters, dict) else ():
        if getattr(adapter, "is_prompt_learning", False):
            return "its adapter puts virtual tokens before each row, and not before each example"
        if getattr(adapter, "alora_invocation_tokens", None):
            return "its adapter looks for its invocation tokens once in each row, and not in each example"
    return None


def has_router_loss(config: object) -> bool:
    return bool(getattr(text_config(config), "output_router_logits", False))


def has_recurrent_layers(config: object) -> bool:
    """Whether some layers carry a state along the row, as Mamba's and short convolutions do."""
    text = text_config(config)
    kinds = " ".join(map(str, getattr(text, "layer_types", None) or ()))
    return any(word in kinds for word in _RECURRENT_LAYERS) or any(hasattr(text, name) for name in _RECURRENT_SETTINGS)


def uses_flash_attention(config: object) -> bool:
    return "flash" in str(getattr(text_config(config), "_attn_implementation", ""))


def reserved_ids(config: object) -> set[int]:
    """The ids that a model treats as more than text, such as padding and the placeholders of images."""
    settings = getattr(config, "__dict__", {}) | getattr(text_config(config), "__dict__", {})
    named = (value for name, value in settings.items() if name.endswith(("token_id", "token_index", "pad_index")))
    return {
        index for value in named for index in (value if isinstance(value, list) else [value]) if isinstance(index, int)
    }
