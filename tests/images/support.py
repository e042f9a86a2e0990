"""Real processors of transformers with small images and tokenizers, tiny models for them, and conversations."""

import copy
import functools
import importlib.util

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from tests.chat.support import source, tokenizer_with

SMOL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_NEEDS_TORCHVISION = pytest.mark.skipif(
    importlib.util.find_spec("torchvision") is None, reason="make test-all runs it, on a torch with torchvision."
)
NAMES = [
    "smolvlm",
    "llava",
    "gemma3",
    *(pytest.param(one, marks=_NEEDS_TORCHVISION) for one in ("qwen2_vl", "qwen3_5")),
]
_TEMPLATES = {"llava": "llava_next", "gemma3": "gemma3", "qwen2_vl": "qwen2_5_vl", "qwen3_5": "qwen3_5_nothink"}


def picture(seed, size=(32, 32)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8))


def user(*parts):
    content = [
        {"type": "text", "text": one} if isinstance(one, str) else {"type": "image", "image": one} for one in parts
    ]
    return {"role": "user", "content": content}


def assistant(text):
    return {"role": "assistant", "content": [{"type": "text", "text": text}]}


def conversations():
    """One image, none, two in a message, and one in each of two turns. The images differ in their shape."""
    wide, tall = picture(1, (96, 32)), picture(2, (32, 64))
    return [
        [user(picture(0), "What is this?"), assistant("It is noise, and nothing else is to be seen in it.")],
        [user("What is two and two?"), assistant("Four.")],
        [user("Compare ", wide, "with", tall), assistant("One is wide."), user("And the other?"), assistant("Tall.")],
        [user(tall, "And this?"), assistant("More noise."), user("Or this?", picture(3)), assistant("The same.")],
    ]


def records(chats=None):
    return [{"messages": messages} for messages in chats or conversations()]


def own_batch(processor, chats, **options):
    """What the processor itself makes of whole conversations."""
    texts = processor.apply_chat_template(copy.deepcopy(chats), tokenize=False, **options)
    images = [[part["image"] for one in chat for part in one["content"] if "image" in part] for chat in chats]
    has_bos = texts[0].startswith(processor.tokenizer.bos_token)
    images = images if any(images) else None
    return processor(text=texts, images=images, padding=True, add_special_tokens=not has_bos, return_tensors="pt")


@functools.cache
def processor_for(name):
    """Tests share the result, so they must not change it. Only the processor has the template, as is usual."""
    if name == "smolvlm":
        sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}, "image_seq_len": 4}
        processor = transformers.AutoProcessor.from_pretrained(SMOL)
        processor.image_seq_len = sizes.pop("image_seq_len")
        vars(processor.image_processor).update(
            {key: type(processor.image_processor.size)(**sizes[key]) for key in sizes}
        )
        return processor
    template = source(_TEMPLATES[name])
    tokenizer = tokenizer_with(template)
    tokenizer.chat_template, tokenizer.pad_token = None, tokenizer.eos_token
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    if name == "llava":  # Its template prints no BOS, and its tokenizer adds one.
        tokenizer.add_tokens(["<image>"], special_tokens=True)
        tokenizer.backend_tokenizer.post_processor = importlib.import_module(
            "tokenizers.processors"
        ).TemplateProcessing("<s> $A", special_tokens=[("<s>", tokenizer.bos_token_id)])
        images = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
        return transformers.LlavaProcessor(images, tokenizer, 8, "default", template, num_additional_image_tokens=1)
    if name == "gemma3":
        tokens = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
        tokenizer.add_tokens(list(tokens.values()), special_tokens=True)
        tokenizer._set_model_specific_special_tokens(tokens)
        images = transformers.Gemma3ImageProcessor(size={"height": 32, "width": 32})
        return transformers.Gemma3Processor(images, tokenizer, template, image_seq_length=16)
    images = transformers.Qwen2VLImageProcessor(patch_size=8, size={"shortest_edge": 256, "longest_edge": 8192})
    if name == "qwen2_vl":
        return transformers.Qwen2VLProcessor(images, tokenizer, transformers.Qwen2VLVideoProcessor(), template)
    return transformers.Qwen3VLProcessor(images, tokenizer, transformers.Qwen3VLVideoProcessor(), template)


def model_for(name):
    """A model for that processor, in training mode. Its weights are large enough to show a wrong mask."""
    processor = processor_for(name)
    token = processor.tokenizer.convert_tokens_to_ids
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = sizes | {"vocab_size": len(processor.tokenizer), "num_key_value_heads": 1, "head_dim": 16}
    text |= {"pad_token_id": processor.tokenizer.pad_token_id}
    vision = sizes | {"image_size": 32, "patch_size": 8, "num_hidden_layers": 1}
    if name == "smolvlm":
        kind, settings = "idefics3", {"image_token_id": token("<image>"), "scale_factor": 2}
    elif name == "llava":
        kind, settings = name, {"image_token_index": token("<image>"), "vision_feature_layer": -1}
    elif name == "gemma3":
        text |= {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
        kind, settings = name, {"image_token_index": token("<image_soft_token>"), "mm_tokens_per_image": 16}
    else:
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
        vision = {"depth": 1, "num_heads": 2, "patch_size": 8, "hidden_size": 32, "embed_dim": 32}
        if name == "qwen3_5":
            vision |= {"out_hidden_size": 32, "intermediate_size": 48, "num_position_embeddings": 16}
            text |= {"layer_types": ["linear_attention", "full_attention"], "partial_rotary_factor": 1.0}
            text |= {f"linear_{one}_head_dim": 8 for one in ("key", "value")}
            text |= {f"linear_num_{one}_heads": 2 for one in ("key", "value")}
            rope |= {"partial_rotary_factor": 1.0}
        text |= {"rope_scaling" if transformers.__version__ < "5" else "rope_parameters": rope}
        names = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start"}
        kind, settings = name, {f"{key}_token_id": token(f"<|{one}|>") for key, one in names.items()}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision, **settings)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    if name not in ("smolvlm", "llava"):  # The checkpoints name the token that ends a turn.
        model.generation_config.eos_token_id = token("<end_of_turn>" if name == "gemma3" else "<|im_end|>")
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
    return model.train()


def labelled(processor, chats, side="right"):
    batch = dict(own_batch(processor, chats))
    if side == "left":
        shifts = (batch["attention_mask"] == 0).sum(1).tolist()
        columns = [name for name, value in batch.items() if value.shape == batch["input_ids"].shape]
        batch |= {name: torch.stack(list(map(torch.roll, batch[name], shifts))) for name in columns}
    is_scored = (batch["attention_mask"].cumsum(1) > batch["attention_mask"].sum(1, keepdim=True) - 5) & (
        batch["attention_mask"] == 1
    )
    return batch | {"labels": batch["input_ids"].masked_fill(~is_scored, -100)}


def completions(seeds):
    question = "Here is a picture. Please say, in a few words, what you see in it."
    return [[user(question, picture(seed), "Well?"), assistant(f"{at} things.")] for at, seed in enumerate(seeds)]
