"""What a model's config says and a trial on short rows cannot show."""

from ..attention.forms import SLIDING, ModelFacts

# Settings that count tokens by their place in the row, and so bite only on rows wider than their value.
_BY_PLACE = ("attention_chunk_size", "index_topk")


def text_config(config: object) -> object:
    return getattr(config, "get_text_config", lambda: config)()


def read_config(config: object, dtype: str) -> ModelFacts:
    text = text_config(config)
    layer_types = tuple(dict.fromkeys(getattr(text, "layer_types", None) or ()))
    try:
        window = getattr(text, "sliding_window", None)
    except Exception:  # it differs from layer to layer, which no mask of ours can follow
        window, layer_types = 1, (*layer_types, SLIDING, "windows of several sizes")
    if not isinstance(window, int) or window <= 0 or (layer_types and SLIDING not in layer_types):
        window = None
    limits = [limit for name in _BY_PLACE if isinstance(limit := getattr(text, name, None), int)]
    rope = getattr(text, "rope_parameters", None) or getattr(text, "rope_scaling", None) or ()
    return ModelFacts(
        dtype=dtype,
        layer_types=layer_types,
        window=window,
        widest=min(limits, default=None),
        text_only="mrope_section" in rope,  # an image's positions come from its grid
        refusal=_reason_against(config),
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


def uses_flash_attention(config: object) -> bool:
    return "flash" in str(getattr(text_config(config), "_attn_implementation", ""))


def reserved_ids(config: object) -> set[int]:
    """Those that a model treats as more than text, such as padding and the placeholders of images."""
    settings = getattr(config, "__dict__", {}) | getattr(text_config(config), "__dict__", {})
    named = (value for name, value in settings.items() if name.endswith(("token_id", "token_index", "pad_index")))
    return {
        index for value in named for index in (value if isinstance(value, list) else [value]) if isinstance(index, int)
    }
