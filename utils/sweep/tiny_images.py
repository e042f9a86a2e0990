"""Any image-to-text architecture as a tiny random model, and its batches from transformers' own image processor."""

import contextlib
import importlib
import inspect
import sys
import types
from collections.abc import Sequence
from typing import Any

import numpy as np

from .tiny import VOCABULARY, tiny_model, tiny_settings

# For each example: its images, and how much text follows them. The first three begin with the same ids.
_EXAMPLES = (((0,), 30), ((0,), 12), ((1,), 21), ((), 9), ((2, 0), 5))
EVERY = range(len(_EXAMPLES))
_PREFIX, _WINDOW = 18, 24
_TOKENS = {"image": 150, "video": 151, "audio": 152, "vision_start": 153, "vision_end": 154}
_TOKENS |= {"image_start": 153, "image_end": 154, "video_start": 155, "video_end": 156}
_WIDTHS = """out_hidden_size projection_dim text_hidden_size output_dim projector_hidden_size projection_hidden_size
    mm_embed_dim output_proj_dims projector_input_dim projector_output_dim vision_output_dim encoder_hidden_size"""
_SMALL = dict.fromkeys(_WIDTHS.split(), 64) | {"image_patch_id": _TOKENS["image"]}
_SMALL |= {f"{kind}_token_{end}": index for kind, index in _TOKENS.items() for end in ("id", "index")}
_LISTS_OF_LAYERS = ("deepstack_visual_indexes", "fullatt_block_indexes", "vision_feature_layer")

_MOLMO: dict[str, object] = {"vision_config.num_position_embeddings": 144}
_OMNI: dict[str, object] = {"vision_start_token_id": _TOKENS["vision_start"]}
# What an architecture's own rules ask for, beyond those sizes. A dot leads into a part of the config.
_SETTINGS: dict[str, dict[str, object]] = {
    "gemma3": {"mm_tokens_per_image": 16},
    "gemma4": {"text_config.use_bidirectional_attention": "vision"},
    "hy_v4_vl": {"text_config.rope_parameters.mrope_section": [2, 1, 1]},
    "llama4": {"vision_config.intermediate_size": 256},
    "mllama": {
        "vision_config.intermediate_layers_indices": [1],
        "vision_config.vision_output_dim": 128,
        "text_config.cross_attention_layers": [1],
    },
    "molmo2": _MOLMO,
    "molmo3": _MOLMO,
    "muse_glimmer": {"out_hidden_size": 256},
    "qwen2_5_omni_thinker": _OMNI,
    "qwen3_omni_moe_thinker": _OMNI,
    "shieldgemma2": {"mm_tokens_per_image": 16},
}
# transformers names no image processor for these, and their checkpoints use that of a relative.
_RELATIVES = {"glm4v_moe": "glm4v", "glm_ocr": "glm46v", "qwen3_vl_moe": "qwen3_vl"}
_RELATIVES |= {"qwen2_5_omni_thinker": "qwen2_vl", "qwen3_omni_moe_thinker": "qwen2_vl"}

# These keep their large images whatever the config says, and would need many GB.
_TOO_LARGE = ("deepseek_vl_hybrid", "kosmos-2.5", "unlimited_ocr")

Batch = dict[str, Any]


def architectures() -> list[str]:
    auto = importlib.import_module("transformers.models.auto.modeling_auto")
    return list(auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)


def tiny_image_model(name: str) -> Any:
    if name in _TOO_LARGE:
        raise ValueError("its images cannot be made small")
    transformers, settings = importlib.import_module("transformers"), tiny_settings(name, _WINDOW)
    if settings.get("vision_config", {}) is None:  # The default has only text.
        settings["vision_config"] = tiny_settings(f"{name}_vision")
    text, vision = settings.get("text_config") or {}, settings.get("vision_config") or {}
    for part in settings, *(value for key, value in settings.items() if key.endswith("config") and value):
        part.update({key: _SMALL[key] for key in _SMALL.keys() & part.keys() if part[key] or "token" in key})
        part.update({key: [0, 1] for key in _LISTS_OF_LAYERS if isinstance(part.get(key), list)})
    if "image_size" in vision and "patch_size" in vision and np.ndim(vision["patch_size"]) < 2:
        side = 12 * int(np.max(vision["patch_size"]))
        vision["image_size"] = side if type(vision["image_size"]) is int else [side, side]
    if "window_size" in vision:
        vision["window_size"] = transformers.AutoConfig.for_model(name).vision_config.window_size
    kind = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[transformers.CONFIG_MAPPING[name]]
    if "rope_deltas" in inspect.getsource(sys.modules[kind.__module__]):  # Its positions have several axes.
        rope = {"rope_type": "default", "rope_theta": 100.0} | (text.get("rope_parameters") or {})
        text["rope_parameters"] = rope | {"mrope_section": [3, 3, 2], "partial_rotary_factor": 1.0}
        text.update({"partial_rotary_factor": 1.0} if "partial_rotary_factor" in text else {})
    for path, value in _SETTINGS.get(name, {}).items():
        part = settings
        for key in path.split(".")[:-1]:
            part = part[key]
        part[path.rpartition(".")[2]] = value
    return tiny_model("images", name, **settings).train()


class Inputs:
    """Makes batches for a model. If the model has no placeholders, each example has one image."""

    def __init__(self, model: Any) -> None:
        self._torch, self._model = importlib.import_module("torch"), model
        self._parameters = inspect.signature(model.forward).parameters
        self._processor = _image_processor(model.config)
        has_placeholders = any(hasattr(model.config, f"image_token_{end}") for end in ("id", "index"))
        self.has_one_image_in_a_row = not has_placeholders  # So the model itself raises on packed rows.
        is_one_each = not has_placeholders or "cross_attention_mask" in self._parameters
        self._images = [(images or (3,))[:1] if is_one_each else images for images, _ in _EXAMPLES]
        self._count = 1 if is_one_each else self._features_of_an_image()

    def _media(self, images: Sequence[Sequence[int]]) -> Batch:
        def image(seed: int) -> Any:
            pixels = np.random.default_rng(seed).integers(0, 256, (96, 96, 3), np.uint8)
            return importlib.import_module("PIL.Image").fromarray(pixels)

        if not any(images):
            return {}
        nested = [list(map(image, some)) for some in images]
        is_nested = {"pixel_attention_mask", "aspect_ratio_ids"} & self._parameters.keys()
        is_flat = not is_nested or "spatial_shapes" in self._parameters
        outputs = self._processor([one for some in nested for one in some] if is_flat else nested, return_tensors="pt")
        given = {name: value for name, value in outputs.items() if name in self._parameters}
        return {name: one.float() if name == "pixel_values" else one for name, one in given.items()}

    def _features_of_an_image(self) -> int:
        """The model checks this number itself, or else fails on a wrong one."""
        with contextlib.suppress(Exception), self._torch.no_grad():
            owner = self._model if hasattr(self._model, "get_image_features") else self._model.base_model
            features = owner.get_image_features(**self._media([[0]]))
            features = getattr(features, "pooler_output", features)
            while isinstance(features, (list, tuple)):
                features = features[0]
            return int(features.numel() // features.shape[-1])
        for self._count in (4, 9, 16, 36, 64, 144):
            with contextlib.suppress(Exception), self._torch.no_grad():
                self._model(**self.padded([0]))
                break
        return self._count

    def ids(self, example: int) -> list[int]:
        image = [_TOKENS["vision_start"], *[_TOKENS["image"]] * self._count, _TOKENS["vision_end"]]
        prefix = np.random.default_rng(99).integers(10, 100, _PREFIX).tolist()
        text = np.random.default_rng(example).integers(10, 100, _EXAMPLES[example][1]).tolist()
        return [*prefix, *image * len(self._images[example]), *text]

    def _with_media(self, batch: Batch, examples: Sequence[int], first_image: int = 0) -> Batch:
        marks = (batch["input_ids"] == _TOKENS["image"]).long().as_subclass(self._torch.Tensor)
        names = [name for name in ("mm_token_type_ids", "token_type_ids") if name in self._parameters][:1]
        media = self._media([[first_image + seed for seed in self._images[example]] for example in examples])
        if "cross_attention_mask" in self._parameters:
            media["cross_attention_mask"] = (
                marks.cummax(1).values[..., None, None] * media["aspect_ratio_mask"][:, None]
            )
        return batch | dict.fromkeys(names, marks) | media

    def padded(self, examples: Sequence[int] = EVERY, side: str = "right", first_image: int = 0) -> Batch:
        pad, rows = self._torch.nn.utils.rnn.pad_sequence, [self._torch.tensor(self.ids(one)) for one in examples]
        pad_id = getattr(self._model.config.get_text_config(), "pad_token_id", None) or 0
        mask = pad([self._torch.ones_like(row) for row in rows], True, 0, side)
        batch = {"input_ids": pad(rows, True, pad_id, side), "attention_mask": mask}
        return self._with_media(batch, examples, first_image)

    def packed(self) -> Batch:
        """As the collator packs the examples for this model. It raises a `ValueError` if it refuses."""
        alone = [self.padded([example]) for example in EVERY]
        by_token = [name for name in alone[0] if name.endswith(("input_ids", "token_type_ids", "cross_attention_mask"))]
        # The processor's batch has the images in the same order, so the collator gets only a stand-in for them.
        rows = [{name: one[name][0] for name in by_token} | {"stand_in": [0.0]} for one in alone]
        tokenizer = types.SimpleNamespace(pad_token_id=0, all_special_ids=list(range(100, VOCABULARY)))
        kind = importlib.import_module("collatekit").DataCollatorForCausalLM
        batch = kind(tokenizer, model=self._model, padding_free=True, concat_columns=["stand_in"])(rows)
        return {name: batch[name] for name in batch.keys() - {"stand_in", "labels"}} | self._media(self._images)


def _image_processor(config: Any) -> Any:
    """The default one, for the small images of the tiny model."""
    transformers, name = importlib.import_module("transformers"), config.model_type
    kinds = transformers.IMAGE_PROCESSOR_MAPPING[transformers.CONFIG_MAPPING[_RELATIVES.get(name, name)]]
    processor = next(filter(None, kinds.values() if isinstance(kinds, dict) else kinds))()
    vision, settings = getattr(config, "vision_config", config), processor.to_dict()
    side, changes = int(np.max(getattr(vision, "image_size", None) or 0)), dict[str, Any]()
    for name in (name for name in ("size", "crop_size", "max_image_size") if isinstance(settings.get(name), dict)):
        sizes = {key for key, value in settings[name].items() if value}
        if "merge_size" in settings and sizes == {"shortest_edge", "longest_edge"}:
            changes[name] = {"shortest_edge": 56**2, "longest_edge": 128**2}
        elif sizes and side:
            changes[name] = dict.fromkeys(sizes, side)
    for ours, theirs in ("patch_size",) * 2, ("merge_size", "spatial_merge_size"), ("temporal_patch_size",) * 2:
        if type(settings.get(ours)) is int and type(getattr(vision, theirs, None)) is int:
            changes[ours] = getattr(vision, theirs)
    if "temporal_patch_size" in settings and not hasattr(vision, "temporal_patch_size"):
        changes["temporal_patch_size"] = getattr(vision, "patch_temporal", 1)
    if "image_grid_pinpoints" in settings:
        changes["image_grid_pinpoints"] = config.image_grid_pinpoints = [[side, 2 * side]]
    return type(processor)(**changes | ({"max_soft_tokens": 70} if "max_soft_tokens" in settings else {}))
