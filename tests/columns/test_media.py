"""Images and audio beside the ids, against tiny models on each row alone."""

import numpy as np
import pytest
import torch
import transformers

import collatekit
from collatekit import DataCollatorForCausalLM as Causal
from collatekit import DataCollatorWithPadding as Padding
from tests.support import dtype_of, lists, rows_of
from utils.sweep.tiny import tiny_model

IMAGE = 99
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
DRAW = np.random.default_rng(0)


def with_images(ids):
    return {"input_ids": ids, "pixel_values": DRAW.normal(size=(ids.count(IMAGE) // 4, 3, 8, 8)).astype(np.float32)}


ROWS = [
    {"input_ids": [5, 6, 7]},
    with_images([5, *[IMAGE] * 4, 8, 9]),
    {"input_ids": [10, 11], "pixel_values": None},
    with_images([*[IMAGE] * 4, 12, *[IMAGE] * 4, 13, 14]),
]
MEDIA = {"concat_columns": ["pixel_values"], "ignore_token_ids": [IMAGE]}


def llava():
    torch.manual_seed(0)
    vision = transformers.CLIPVisionConfig(image_size=8, patch_size=4, **SIZES)
    text = transformers.LlamaConfig(vocab_size=100, initializer_range=0.2, **SIZES)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=text, image_token_id=IMAGE, vision_feature_layer=-1
    )
    return transformers.LlavaForConditionalGeneration(config).eval()


@pytest.mark.parametrize("layout", ["padded", "flat", "dataset"])
def test_llava_gives_each_rows_own_loss(tokenizer, layout):
    model, total, count = llava(), 0, 0
    for row in ROWS:
        ids, pixels = torch.tensor([row["input_ids"]]), row.get("pixel_values")
        logits = model(input_ids=ids, pixel_values=None if pixels is None else torch.tensor(pixels)).logits
        losses = torch.nn.functional.cross_entropy(logits[0, :-1], ids[0, 1:], reduction="none")[ids[0, 1:] != IMAGE]
        total, count = total + losses.sum().item(), count + len(losses)
    collator = Causal(tokenizer, model=model, padding_free=layout == "flat", **MEDIA)
    batch = collator(list(collatekit.PackedDataset(ROWS, 14)) if layout == "dataset" else ROWS)
    assert model(**batch).loss.item() == pytest.approx(total / count, rel=1e-5)
    assert len(batch["input_ids"]) == {"padded": 4, "flat": 1, "dataset": 2}[layout]


@pytest.mark.parametrize("kind", [Padding, Causal])
def test_patches_are_joined(tokenizer, framework, kind):
    rows = [
        {
            "input_ids": np.array([[5, 6, 7]]),
            "pixel_values": np.full((n, 6), n, np.float32),
            "image_grid_thw": [[1, 2, n // 2]],
        }
        for n in (4, 8)
    ]
    collator = kind(tokenizer, concat_columns=("pixel_values", "image_grid_thw"), return_tensors=framework)
    batch = collator([{"input_ids": np.array([[5]])}, *rows])
    assert (
        lists(batch["pixel_values"]) == [[4] * 6] * 4 + [[8] * 6] * 8 and dtype_of(batch["pixel_values"]) == "float32"
    )
    assert lists(batch["image_grid_thw"]) == [[1, 2, 2], [1, 2, 4]]
    with pytest.raises(ValueError, match=r"'pixel_values', row 1: \(8, 5\) is its shape"):
        collator([rows[0], rows[1] | {"pixel_values": np.ones((8, 5))}])


def test_truncation_may_cut_text_and_no_placeholders(tokenizer):
    assert Causal(tokenizer, max_length=9, **MEDIA)(ROWS)["input_ids"].shape == (4, 9)
    with pytest.raises(ValueError, match="Row 3 has 11 tokens, and cutting it to 8 would cut an image's placeholders"):
        Causal(tokenizer, max_length=8, **MEDIA)(ROWS)
    unnamed = Causal(tokenizer, max_length=2, concat_columns=["pixel_values"])
    unnamed([ROWS[0], ROWS[2]])
    with pytest.raises(ValueError, match=r"row 1.*may cut.*ignore_token_ids"):
        unnamed(ROWS)


@pytest.mark.parametrize("kind", [Padding, Causal, collatekit.Collator])
def test_pad_values_pads_whichever_axis_is_ragged(tokenizer, framework, kind):
    tokenizer.padding_side = "left"
    rows = rows_of(input_ids=[[5, 6], [7]], mel=[np.ones((2, 1)), np.ones((2, 3))], axes=[[[0, 1]] * 3, [[0]] * 3])
    collator = kind(tokenizer, pad_values={"mel": -4, "axes": 9}, pad_to_multiple_of=3, return_tensors=framework)
    batch = lists(collator(rows))
    assert batch["mel"] == [[[1, -4, -4]] * 2, [[1, 1, 1]] * 2] and batch["axes"] == [[[9, 0, 1]] * 3, [[9, 9, 0]] * 3]
    with pytest.raises(ValueError, match=r"'mel', row 1: .*one axis alone"):
        collator([row | {"mel": np.ones((2, size, size))} for size, row in enumerate(rows, 1)])


def test_ctc_gives_each_rows_own_loss(framework):
    torch.manual_seed(0)
    layers = {"conv_dim": [8], "conv_kernel": [4], "conv_stride": [2], "num_conv_pos_embedding_groups": 2}
    config = transformers.Wav2Vec2Config(
        vocab_size=9, feat_extract_norm="layer", do_stable_layer_norm=True, **layers, **SIZES
    )
    model = transformers.Wav2Vec2ForCTC(config).eval()
    rows = rows_of(input_values=[DRAW.normal(size=n).astype(np.float32) for n in (60, 90)], labels=[[3, 4, 5], [6]])
    extractor = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True)
    batch = {
        name: torch.tensor(np.asarray(value))
        for name, value in Padding(extractor, return_tensors=framework)(rows).items()
    }
    alone = sum(
        model(torch.tensor(row["input_values"][None]), labels=torch.tensor([row["labels"]])).loss.item() for row in rows
    )
    assert lists(batch["labels"]) == [[3, 4, 5], [6, -100, -100]] and model(**batch).loss.item() == pytest.approx(
        alone, rel=1e-4
    )


@pytest.mark.parametrize("labels", [[[1, 5, 6, 2], [1, 7, 2]], [[1, 5, 2], [1, 7, 2]]])
def test_whisper_sees_its_start_token_once(labels):
    torch.manual_seed(0)
    sizes = {f"{part}_{name}": 1 for part in ("encoder", "decoder") for name in ("layers", "attention_heads")}
    tokens = {"decoder_start_token_id": 1, "pad_token_id": 2, "bos_token_id": 2, "eos_token_id": 2}
    config = transformers.WhisperConfig(vocab_size=9, d_model=8, max_source_positions=5, **sizes, **tokens)
    model = transformers.WhisperForConditionalGeneration(config).eval()
    rows = rows_of(input_features=list(DRAW.normal(size=(2, 80, 10)).astype(np.float32)), labels=labels)
    losses = []
    for row in rows:
        ids = torch.tensor(row["labels"])
        logits = model(torch.tensor(row["input_features"][None]), decoder_input_ids=ids[None, :-1]).logits
        losses += torch.nn.functional.cross_entropy(logits[0], ids[1:], reduction="none").tolist()
    batch = Padding(transformers.WhisperFeatureExtractor(), decoder_start_token_id=1)(rows)
    assert model(**batch).loss.item() == pytest.approx(np.mean(losses), rel=1e-5)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_square_mask_for_each_row(tokenizer, side):
    tokenizer.padding_side = side
    model = tiny_model("causal", "llama", "eager")
    masks = [torch.full((1, n, n), -1e9).triu(1).index_fill(2, torch.tensor([1]), 0) for n in (4, 2)]
    rows = rows_of(input_ids=[[5, 6, 7, 8], [9, 10]], attention_mask=masks)
    alone = [model(torch.tensor([row["input_ids"]]), row["attention_mask"][None]).logits[0] for row in rows]
    batch = Causal(tokenizer)(rows)
    assert torch.allclose(model(**batch).logits[batch["input_ids"] > 0], torch.cat(alone), atol=1e-4)
    with pytest.raises(ValueError, match="neither truncate nor pack"):
        Causal(tokenizer, max_length=3)(rows)


def test_square_masks_of_one_size_are_stacked_as_the_padding_collator_does(tokenizer, framework):
    rows = rows_of(input_ids=[[5, 6], [7]], attention_mask=[np.tri(2, dtype=bool)] * 2)
    ours, padded = (kind(tokenizer, return_tensors=framework)(rows)["attention_mask"] for kind in (Causal, Padding))
    assert (lists(ours), dtype_of(ours)) == (lists(padded), dtype_of(padded))
