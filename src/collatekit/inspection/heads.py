"""The kind of a model's head."""

_HEADS = {
    "token": ("TOKEN_CLASSIFICATION", "AUDIO_FRAME_CLASSIFICATION"),
    "sequence": ("SEQUENCE_CLASSIFICATION", "AUDIO_CLASSIFICATION", "IMAGE_CLASSIFICATION"),
    "choice": ("MULTIPLE_CHOICE",),
    "answer": ("QUESTION_ANSWERING",),
    "ctc": ("CTC",),
    "causal": ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ"),
    "masked": ("MASKED_LM",),
}


def head_kind(model: object) -> str | None:
    """By transformers' own tables, which list the model's class or one that it inherits from."""
    model = getattr(model, "get_base_model", lambda: model)()
    stock = {kind.__name__ for kind in type(model).__mro__ if kind.__module__.startswith("transformers.")}
    if stock:
        from transformers.models.auto import modeling_auto

        for head, tables in _HEADS.items():
            for table in tables:
                for names in getattr(modeling_auto, f"MODEL_FOR_{table}_MAPPING_NAMES", {}).values():
                    if not stock.isdisjoint([names] if isinstance(names, str) else names):
                        return head
    return "causal" if getattr(model, "can_generate", bool)() else None
