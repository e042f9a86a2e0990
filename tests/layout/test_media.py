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
    with pytest.raises(ValueError, match=r"Row 1.*may cut.*ignore_token_ids"):
        unnamed(ROWS)


@pytest.mark.parametrize("kind", [Padding, Causal, collatekit.Collator])
def test_pad_values_pads_whichever_axis_is_ragged(tokenizer, framework, kind):
    tokenizer.padding_side = "left"
    rows = rows_of(input_ids=[[5, 6], [7]], mel=[np.ones((2, 1)), np.ones((2, 3))], axes=[[[0, 1]] * 3, [[0]] * 3])
    collator = kind(tokenizer, pad_values={"mel": -4, "axes": 9}, pad_to_multiple_of=3, return_tensors=framework)
    batch = lists(collator(rows))
    axes = [[0, 1, 9], [0, 9, 9]] if kind is Causal else [[9, 0, 1], [9, 9, 0]]  # Labels are padded on the right.
    assert batch["mel"] == [[[1, -4, -4]] * 2, [[1, 1, 1]] * 2] and batch["axes"] == [[row] * 3 for row in axes]
    with pytest.raises(ValueError, match=r"'mel', row 1: .*same number of axes"):
        collator([rows[0], rows[1] | {"mel": np.ones((2, 2, 2))}])


PADDERS = pytest.mark.parametrize("kind", [Padding, Causal, collatekit.Collator])


@PADDERS
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(
    ("name", "shape"),
    [("pixel_values", (1, 3, 4, 4)), ("scan", (3, 4, 4)), ("input_features", (80, 4)), ("pixel_mask", (2, 4))],
)
def test_a_width_that_equals_the_number_of_tokens_is_left_alone(tokenizer, kind, count, name, shape):
    rows = [{"input_ids": [5, 6, 7, 8], name: DRAW.normal(size=shape).astype(np.float32)}] * count
    batch = kind(tokenizer, pad_values={name: 0}, pad_to_multiple_of=8)(rows)
    assert batch["input_ids"].shape == (count, 8) and lists(batch[name]) == [lists(rows[0][name])] * count


def test_the_first_axis_of_an_image_is_left_alone_and_that_of_a_token_column_is_not(tokenizer):
    row = {
        "input_ids": [5, 6, 7],
        "pixel_values": np.ones((3, 2, 2)),
        "logits": np.ones((3, 3)),
        "codes": [[1] * 3] * 2,
    }
    options = {"pad_values": dict.fromkeys(list(row)[1:], 0), "pad_to_multiple_of": 8}
    assert [value.shape[1:] for value in Padding(tokenizer, **options)([row]).values()][1:4] == [
        *((3, 2, 2), (8, 3), (2, 8))
    ]
    assert len(tokenizer.pad([row], **options)["pixel_values"][0]) == 3


@PADDERS
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("lengths", [(4, 6), (6, 6)])
def test_every_ragged_axis_is_padded(tokenizer, kind, side, lengths):
    tokenizer.padding_side, name = side, "cross_attention_mask"
    rows = [{"input_ids": [5] * n, name: np.ones((n, images, 2), int)} for images, n in enumerate(lengths, 1)]
    batch = kind(tokenizer, pad_values={name: -1}, pad_to_multiple_of=4, return_tensors="np")(rows)
    expected = np.full((2, 8, 2, 2), -1)
    expected[0, batch["attention_mask"][0] == 1, :1] = expected[1, batch["attention_mask"][1] == 1] = 1
    assert lists(batch[name]) == lists(expected)


def test_a_row_without_images_may_be_an_empty_list(tokenizer):
    rows = rows_of(input_ids=[[5]] * 3, pixel_values=[[], [[1]], [[2, 3]]])
    assert lists(Padding(tokenizer, pad_values={"pixel_values": 0})(rows)["pixel_values"]) == [
        [[0, 0]],
        [[1, 0]],
        [[2, 3]],
    ]


def assert_logits_as_alone(model, batch, alone):
    together = model(**{name: value for name, value in batch.items() if name != "labels"}).logits
    assert torch.allclose(together[batch["attention_mask"] == 1], torch.cat(alone), atol=1e-4)


@pytest.mark.parametrize("kind", [Padding, Causal])
@pytest.mark.parametrize("side", ["left", "right"])
def test_mllama_gives_each_rows_own_logits(tokenizer, kind, side):
    torch.manual_seed(0)
    tokenizer.padding_side = side
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_global_layers": 1}
    vision |= {"attention_heads": 1, "image_size": 4, "patch_size": 2, "max_num_tiles": 2, "vision_output_dim": 16}
    vision |= {"intermediate_layers_indices": [0], "supported_aspect_ratios": [[1, 1], [1, 2], [2, 1]]}
    text = SIZES | {"vocab_size": 100, "num_hidden_layers": 2, "num_key_value_heads": 2, "cross_attention_layers": [1]}
    config = transformers.MllamaConfig(vision_config=vision, text_config=text | {"pad_token_id": 0})
    model = transformers.MllamaForConditionalGeneration(config).eval()
    for parameter in model.parameters():  # The gates of the cross-attention start at zero.
        parameter.data.add_(0.3 * torch.randn_like(parameter))
    rows = [
        {
            "input_ids": torch.arange(5, 5 + length),
            "pixel_values": torch.randn(images, 2, 3, 4, 4),
            "aspect_ratio_ids": torch.full((images,), 2),
            "aspect_ratio_mask": torch.ones(images, 2).long(),
            "cross_attention_mask": torch.ones(length, images, 2).long(),
        }
        for length, images in ((4, 1), (6, 2))
    ]
    alone = [model(**{name: value[None] for name, value in row.items()}).logits[0] for row in rows]
    batch = kind(tokenizer, pad_values=dict.fromkeys(list(rows[0])[1:], 0))(rows)
    assert batch["cross_attention_mask"].shape == (2, 6, 2, 2)
    assert_logits_as_alone(model, batch, alone)


def with_position_axes(*lengths):
    return [{"input_ids": list(range(5, 5 + n)), "position_ids": DRAW.integers(0, 9, (3, n))} for n in lengths]


@PADDERS
@pytest.mark.parametrize(("side", "lengths"), [("right", (5, 2, 6)), ("left", (3, 6)), ("right", (5, 5, 5))])
def test_qwen2_vl_gives_each_rows_own_logits_with_its_own_positions(tokenizer, kind, side, lengths):
    torch.manual_seed(0)
    tokenizer.padding_side = side
    text = SIZES | {"vocab_size": 100, "num_key_value_heads": 2, "initializer_range": 0.3}
    text["rope_parameters"] = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 10.0}
    vision = {"depth": 1, "embed_dim": 8, "hidden_size": 32, "num_heads": 1}
    config = transformers.Qwen2VLConfig(text_config=text, vision_config=vision)
    model, rows = transformers.Qwen2VLForConditionalGeneration(config).eval(), with_position_axes(*lengths)
    alone = [
        model(torch.tensor([row["input_ids"]]), position_ids=torch.tensor(row["position_ids"][:, None])).logits[0]
        for row in rows
    ]
    assert_logits_as_alone(model, kind(tokenizer, pad_values={"position_ids": 0}, pad_to_multiple_of=4)(rows), alone)


@pytest.mark.parametrize("kind", [Padding, Causal])
def test_positions_with_three_axes_are_never_silently_wrong(tokenizer, kind):
    if kind is not Causal:
        with pytest.raises(ValueError, match=r"Qwen2-VL.*pad_values=\{'position_ids': 0\}"):
            kind(tokenizer)(with_position_axes(5, 5))
        with pytest.raises(ValueError, match=r"pad_values=\{'position_ids': 0\}"):
            kind(tokenizer)(with_position_axes(5, 6))
    collator, [row] = kind(tokenizer, pad_values={"position_ids": 0}), with_position_axes(5)
    assert lists(collator(row)["position_ids"]) == lists(row["position_ids"])
    two_axes = rows_of(input_ids=[[5, 6, 7], [8]], position_ids=[[[1, 2, 3]] * 2, [[4]] * 2])  # as ChatGLM's
    assert lists(collator(two_axes)["position_ids"]) == [[[1, 2, 3]] * 2, [[4, 0, 0]] * 2]


@pytest.mark.parametrize("options", [{"max_length": 5}, {"padding_free": True, "attention": "positions"}])
def test_columns_with_several_axes_are_refused_where_they_cannot_follow_their_tokens(tokenizer, options):
    rows = [{"input_ids": [5] * 6, "cross_attention_mask": np.ones((6, images, 2))} for images in (1, 2)]
    with pytest.raises(ValueError, match="'cross_attention_mask'"):
        Causal(tokenizer, pad_values={"cross_attention_mask": 0}, **options)(rows)
    with pytest.raises(ValueError, match="'position_ids'"):
        Causal(tokenizer, pad_values={"position_ids": 0}, **options)(with_position_axes(6, 7))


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


def whisper():
    torch.manual_seed(0)
    sizes = {f"{part}_{name}": 1 for part in ("encoder", "decoder") for name in ("layers", "attention_heads")}
    tokens = {"decoder_start_token_id": 1, "pad_token_id": 2, "bos_token_id": 2, "eos_token_id": 2}
    config = transformers.WhisperConfig(vocab_size=9, d_model=8, max_source_positions=5, **sizes, **tokens)
    return transformers.WhisperForConditionalGeneration(config).eval()


@pytest.mark.parametrize("framework", ["pt", "jax"])
@pytest.mark.parametrize("kind", [Padding, collatekit.DataCollatorForSeq2Seq])
def test_whisper_rows_with_a_prompt_are_told_to_use_pad_values_which_works(framework, kind):
    model, extractor = whisper(), transformers.WhisperFeatureExtractor()
    rows = rows_of(
        input_features=list(DRAW.normal(size=(2, 80, 10)).astype(np.float32)),
        decoder_input_ids=[[8, 7, 1, 5, 6], [8, 1, 7]],
        labels=[[-100, -100, 5, 6, 2], [1, 7, 2]],
    )
    options = {"return_tensors": framework} | ({"decoder_start_token_id": 1} if kind is Padding else {})
    with pytest.raises(ValueError, match=r"'decoder_input_ids', row 1.*pad_values=\{'decoder_input_ids': 0\}"):
        kind(extractor, **options)(rows)
    batch = kind(extractor, pad_values={"decoder_input_ids": 0}, **options)(rows)
    alone = [model(**{name: torch.tensor(np.array([value])) for name, value in row.items()}).loss for row in rows]
    loss = model(**{name: torch.tensor(value) for name, value in lists(batch).items()}).loss
    assert loss.item() == pytest.approx(sum(alone).item() / 2, rel=1e-5)  # Both rows have three targets.


def test_any_ragged_column_beside_a_feature_extractor_is_named():
    rows = rows_of(input_values=[np.ones(3), np.ones(5)], phones=[[1], [2, 3]])
    with pytest.raises(ValueError, match=r"pad_values=\{'phones': 0\}"):
        Padding(transformers.Wav2Vec2FeatureExtractor())(rows)


@pytest.mark.parametrize("labels", [[[1, 5, 6, 2], [1, 7, 2]], [[1, 5, 2], [1, 7, 2]]])
def test_whisper_sees_its_start_token_once(labels):
    model = whisper()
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
    with pytest.raises(ValueError, match="cannot be truncated or packed"):
        Causal(tokenizer, max_length=3)(rows)


def test_square_masks_of_one_size_are_stacked_as_the_padding_collator_does(tokenizer, framework):
    rows = rows_of(input_ids=[[5, 6], [7]], attention_mask=[np.tri(2, dtype=bool)] * 2)
    ours, padded = (kind(tokenizer, return_tensors=framework)(rows)["attention_mask"] for kind in (Causal, Padding))
    assert (lists(ours), dtype_of(ours)) == (lists(padded), dtype_of(padded))


@pytest.mark.parametrize("kind", [Causal, collatekit.Collator])
@pytest.mark.parametrize("lengths", [(5, 5), (5, 6), (3, 3)])
def test_our_own_collators_put_the_axes_of_positions_first(tokenizer, kind, lengths):
    rows = with_position_axes(*lengths)
    positions = kind(tokenizer)(rows)["position_ids"]
    assert [lists(positions[:, at, :size]) for at, size in enumerate(lengths)] == [
        lists(row["position_ids"]) for row in rows
    ]


@pytest.mark.parametrize("kind", [Causal, collatekit.Collator])
def test_three_channels_beside_three_tokens_are_no_tokens(tokenizer, kind):
    row = {"input_ids": [5, 6, 7], "pixel_values": np.ones((3, 2, 2), np.float32)}
    assert kind(tokenizer, pad_values={"pixel_values": 0}, pad_to_multiple_of=8)([row])["pixel_values"].shape == (
        1,
        3,
        2,
        2,
    )


def test_a_model_with_images_is_not_packed_with_a_mask_of_ours(tokenizer):
    collator = Causal(tokenizer, model=llava(), attention="mask", padding_free=True, **MEDIA)
    with pytest.raises(ValueError, match="rows with images cannot be packed"):
        collator(ROWS)
