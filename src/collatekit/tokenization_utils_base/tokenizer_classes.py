"""The settings that files leave to transformers' tokenizer classes."""

from collections.abc import Mapping

from tokenizers import Tokenizer, decoders

# The classic checkpoints state no special tokens. A family is known by having all of them.
_BERT = {"unk": "[UNK]", "sep": "[SEP]", "pad": "[PAD]", "cls": "[CLS]", "mask": "[MASK]"}
_T5 = {"eos": "</s>", "unk": "<unk>", "pad": "<pad>"}
_ROBERTA = _T5 | {"bos": "<s>", "sep": "</s>", "cls": "<s>", "mask": "<mask>"}
_GPT2 = dict.fromkeys(["bos", "eos", "unk"], "<|endoftext|>")

# Classes go by their names without "Tokenizer". Those not listed return ids and a mask, and pad on the right.
_LIKE_BERT = (
    "Bert ConvBert DPRContextEncoder DPRQuestionEncoder Electra LayoutLM Lxmert MarkupLM MobileBert SqueezeBert"
)
INPUT_NAMES = {
    **dict.fromkeys(_LIKE_BERT.split(), ("input_ids", "token_type_ids", "attention_mask")),
    **dict.fromkeys(["Deberta", "DebertaV2", "LayoutLMv2"], ("input_ids", "attention_mask", "token_type_ids")),
    "FNet": ("input_ids", "token_type_ids"),
    "LayoutLMv3": ("input_ids", "attention_mask", "bbox"),
}
PADS_LEFT = ("CodeLlama", "Cohere", "Ergo", "Gemma", "Llama", "Siglip2", "XLNet")
_GENERIC = "PreTrained"
# For files that state no class, by the `model_type` in config.json.
CLASS_OF_MODEL = {
    "deberta": "Deberta",
    "deberta-v2": "DebertaV2",
    "fnet": "FNet",
    "funnel": "Funnel",
    "rembert": "RemBert",
    "roformer": "RoFormer",
    "splinter": "Splinter",
    "xlnet": "XLNet",
}
# For these, transformers disregards the stated class.
GENERIC_MODELS = ("mistral", "mixtral", "modernbert", "phi3")


def implied_settings(
    tokenizer: Tokenizer, config: Mapping[str, object], model_config: Mapping[str, object]
) -> dict[str, object]:
    special = [token.content for _, token in sorted(tokenizer.get_added_tokens_decoder().items()) if token.special]
    family = next((tokens for tokens in (_BERT, _ROBERTA, _T5, _GPT2) if set(tokens.values()) <= set(special)), {})
    settings: dict[str, object] = {f"{role}_token": token for role, token in family.items()}
    if family is _T5:
        settings["additional_special_tokens"] = [token for token in special if token.startswith("<extra_id_")]

    kind = _class_name(tokenizer, config, model_config) or ("Bert" if family is _BERT else None)
    if kind in INPUT_NAMES:
        settings["model_input_names"] = INPUT_NAMES[kind]
    if kind in PADS_LEFT and not tokenizer.padding:
        settings["padding_side"] = "left"
    # The generic class takes tokenizer.json as it is, and the others build their pre-tokenizer from the config.
    if kind != _GENERIC and hasattr(tokenizer.pre_tokenizer, "add_prefix_space"):
        settings["add_prefix_space"] = config.get("add_prefix_space")
    return settings


def _class_name(tokenizer: Tokenizer, config: Mapping[str, object], model_config: Mapping[str, object]) -> str | None:
    model_type = str(model_config.get("model_type"))
    stated = config.get("tokenizer_class") or model_config.get("tokenizer_class")
    if model_type in GENERIC_MODELS or stated == "TokenizersBackend":
        return _GENERIC
    if not stated:
        return CLASS_OF_MODEL.get(model_type)
    name = str(stated).removesuffix("Fast").removesuffix("Tokenizer")
    # Byte-level tokenizers that call themselves Llama's are not loaded as such.
    return _GENERIC if name == "Llama" and isinstance(tokenizer.decoder, decoders.ByteLevel) else name
