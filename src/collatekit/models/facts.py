"""What a model's config and its classes say: its body, its kind of head, and limits that short rows cannot show."""

import sys
from typing import TYPE_CHECKING, Any, Literal, TypeGuard

from ..layout.forms import SLIDING, ModelFacts

if TYPE_CHECKING:
    from torch import nn

HeadKind = Literal["causal", "masked", "seq2seq", "sequence", "token", "choice", "answer", "ctc"]
# transformers' own mappings, without `MODEL_FOR_` and `_MAPPING_NAMES`. BART is in the first and the third.
_HEADS: dict[HeadKind, tuple[str, ...]] = {
    "seq2seq": ("SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ"),
    "causal": ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT"),
    "masked": ("MASKED_LM",),
    "sequence": ("SEQUENCE_CLASSIFICATION", "AUDIO_CLASSIFICATION", "IMAGE_CLASSIFICATION"),
    "token": ("TOKEN_CLASSIFICATION",),
    "choice": ("MULTIPLE_CHOICE",),
    "answer": ("QUESTION_ANSWERING",),
    "ctc": ("CTC",),
}

# These settings count tokens by their place in the row, so they matter only in rows that are wider than their value.
_BY_PLACE = ("attention_chunk_size", "index_topk", "keep_window_size")
_RECURRENT_LAYERS = ("linear", "mamba", "conv", "hybrid")
_RECURRENT_SETTINGS = ("mamba_d_conv", "conv_kernel")


def text_config(config: object) -> Any:
    return getattr(config, "get_text_config", lambda: config)()


def is_module(value: object) -> "TypeGuard[nn.Module]":
    return is_instance(value, "torch.nn", "Module")


def is_model(module: object) -> bool:
    """Whether this is a torch model of transformers, and not a wrapper around one."""
    return is_instance(module, "transformers.modeling_utils", "PreTrainedModel")


def class_name(module: object) -> str:
    """For messages. FSDP2 gives a module a class of its own making, which this leaves out."""
    return next(kind.__name__ for kind in type(module).__mro__ if not hasattr(kind, "reshard"))


def is_peft_wrapper(module: object) -> bool:
    return is_instance(module, "peft", "PeftModel") or is_instance(module, "peft", "PeftMixedModel")


def is_instance(value: object, module: str, name: str) -> bool:
    """Nothing is imported, since an instance exists only once its module has been imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def without_engine(module: "nn.Module") -> "nn.Module":
    """The module inside the wrappers that compile it or run it on several devices."""
    engines = [("torch.nn.parallel", "DataParallel"), ("torch.nn.parallel", "DistributedDataParallel")]
    if "_orig_mod" in module._modules:
        return without_engine(module.get_submodule("_orig_mod"))
    if any(is_instance(module, *engine) for engine in [*engines, ("deepspeed", "DeepSpeedEngine")]):
        return without_engine(module.get_submodule("module"))
    return module


def models_in(module: "nn.Module") -> "list[nn.Module]":
    """The outermost models of transformers in a module, which may be the module itself."""
    found = [module] if is_model(module) else [model for child in module.children() for model in models_in(child)]
    return list(dict.fromkeys(found))


def body_of(model: Any) -> "nn.Module":
    """The module that turns tokens into hidden states, and that the head calls."""
    body: nn.Module = model.base_model
    if model.base_model is model:  # Either it has no head, or its `base_model_prefix` is wrong, as in Llama 4.
        inner = list(filter(is_model, model.children()))
        body = inner[0] if len(inner) == 1 and model.get_output_embeddings() is not None else model
    # The heads of OPT and of BART's relatives go round the base model, and call its decoder.
    return body.get_submodule("decoder") if list(dict(body.named_children())) == ["decoder"] else body


def text_model_of(body: Any) -> "nn.Module | None":
    """In the body of a model with images, the body of the model that gets their features among its embeddings."""
    kind = type(text_config(body.config))
    inner = (model for child in body.children() for model in models_in(child)) if kind is not type(body.config) else ()
    return next((body_of(model) for model in inner if type(model.config) is kind), None)


def head_kind(model: "nn.Module") -> HeadKind | None:
    """What transformers' own mappings say of the model in this module, or of a class that it derives from."""
    models = models_in(model)
    if len(models) != 1:
        return None
    from transformers.models.auto import modeling_auto

    own = {kind.__name__ for kind in type(models[0]).__mro__ if kind.__module__.startswith("transformers.")}
    for kind, mappings in _HEADS.items():
        tables = (getattr(modeling_auto, f"MODEL_FOR_{name}_MAPPING_NAMES", {}) for name in mappings)
        entries = (entry for table in tables for entry in table.values())
        if any(own.intersection([entry] if isinstance(entry, str) else entry) for entry in entries):
            return kind
    if not has_language_head(models[0]):
        return None
    # A class of the user's, or of a model's own repository.
    generates = getattr(models[0], "can_generate", bool)()
    return "seq2seq" if getattr(models[0].config, "is_encoder_decoder", False) else "causal" if generates else "masked"


def has_language_head(model: Any) -> bool:
    """Whether the model gives logits over its vocabulary."""
    return is_model(model) and model.get_output_embeddings() is not None


def pad_id_of(config: object) -> int | None:
    pad_id = getattr(text_config(config), "pad_token_id", None)
    return pad_id if isinstance(pad_id, int) and 0 <= pad_id < getattr(text_config(config), "vocab_size", 0) else None


def rescaling_position(config: object) -> int | None:
    """Dynamic RoPE and LongRoPE change all positions of a call once its largest position reaches this."""
    text = text_config(config)
    rope = getattr(text, "rope_parameters", None) or getattr(text, "rope_scaling", None) or {}
    limits = []
    for settings in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        kind = str(settings.get("rope_type") or settings.get("type"))
        if "dynamic" in kind:
            limits.append(getattr(text, "max_position_embeddings", None))
        elif kind in ("longrope", "su") or "long_mscale" in settings:
            name = "original_max_position_embeddings"
            limits += [settings.get(name), getattr(text, name, None), getattr(text, "max_position_embeddings", None)]
    return min(filter(None, limits), default=None)


def read_config(config: object, dtype: str) -> ModelFacts:
    text = text_config(config)
    layer_types = tuple(dict.fromkeys(getattr(text, "layer_types", None) or ()))
    try:
        window = getattr(text, "sliding_window", None)
    except RuntimeError:  # The window differs from layer to layer, and no mask of ours can follow that.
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


def reason_against_adapters(model: object) -> str | None:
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


def placeholder_ids(config: object) -> list[int]:
    names = (f"{kind}_token_{name}" for kind in ("image", "video", "audio") for name in ("id", "index"))
    return [index for name in names if isinstance(index := getattr(config, name, None), int)]


def reserved_ids(config: object) -> set[int]:
    """The ids that a model treats as more than text, such as padding and the placeholders of images."""
    settings = getattr(config, "__dict__", {}) | getattr(text_config(config), "__dict__", {})
    named = (value for name, value in settings.items() if name.endswith(("token_id", "token_index", "pad_index")))
    return {
        index for value in named for index in (value if isinstance(value, list) else [value]) if isinstance(index, int)
    }
