"""Following an error's advice gives a batch that a model takes."""

import numpy as np
import pytest
import transformers

import collatekit as kit
from tests.collators.kinds import marked_tokenizer
from tests.layout.test_media import IMAGE, MEDIA, llava
from tests.layout.test_media import ROWS as WITH_IMAGES
from tests.support import pack_by_hand, rows_of, tiny_tokenizer
from tests.training import tiny_model
from utils.sweep.tiny import tiny_model as any_model

T, IDS = marked_tokenizer(), [[5, 6], [7]]
Padding, Causal, Tagging = (
    kit.DataCollatorWithPadding,
    kit.DataCollatorForCausalLM,
    kit.DataCollatorForTokenClassification,
)
Masking, Seq2Seq, Choices = (
    kit.DataCollatorForLanguageModeling,
    kit.DataCollatorForSeq2Seq,
    kit.DataCollatorForMultipleChoice,
)
PLAIN, LABELLED = rows_of(input_ids=IDS), rows_of(input_ids=IDS, labels=IDS)
NESTED = rows_of(input_ids=[[[5], [6]], [[5, 7], [6, 8]]][::-1], label=[0, 1])
PAIRS, TEXTS = rows_of(chosen_ids=IDS, rejected_ids=IDS), rows_of(query_input_ids=IDS)
WORDS = rows_of(input_ids=[[2, 5, 3]], labels=[[1, 0, 1, 0]])
IMAGES, LONG = [WITH_IMAGES[1], WITH_IMAGES[3]], [{"input_ids": [5] * 9}]


def bert(head, **settings):
    config = tiny_model("masked", len(T)).config
    config.update(settings)
    return getattr(transformers, f"BertFor{head}")(config)


MODELS = {
    **{kind: lambda kind=kind: tiny_model(kind, len(T)) for kind in ("causal", "masked", "seq2seq")},
    "tags": lambda: bert("TokenClassification"),
    "classes": lambda: bert("SequenceClassification", num_labels=3),
    "choices": lambda: bert("MultipleChoice"),
    "llava": llava,
}


def changed(tokenizer, **tokens):
    tokenizer.add_special_tokens(tokens)
    return tokenizer


def without(name, batch):
    return {key.removeprefix(name): value for key, value in batch.items() if key != name}


def rows(**columns):
    return rows_of(**{"input_ids": IDS} | columns)


# The advice, the model, the call that earns it, and the call that follows it.
CASES = [
    ("Tokenize the rows", "causal", lambda: Causal(T)([{"text": "w5"}]), lambda: Causal(T)([T("w5")])),
    (
        "ForPreference",
        "causal",
        lambda: Padding(T)(PAIRS),
        lambda: without("completion_mask", kit.DataCollatorForPreference(T)(PAIRS)),
    ),
    (
        r"columns=\['query_input_ids'\]",
        "masked",
        lambda: Padding(T)(TEXTS),
        lambda: without("query_", kit.DataCollatorForSequences(T, columns=["query_input_ids"])(TEXTS)),
    ),
    (
        "Use DataCollatorWithPadding",
        "causal",
        lambda: kit.default_data_collator(LABELLED),
        lambda: Padding(T)(LABELLED),
    ),
    (
        "Pass each row as",
        "causal",
        lambda: kit.default_data_collator([[5]]),
        lambda: kit.default_data_collator([{"input_ids": [5]}]),
    ),
    ("Pass padding=True", "causal", lambda: Padding(T, False)(PLAIN), lambda: Padding(T, True)(PLAIN)),
    (
        "truncation=True, max_length=3",
        "causal",
        lambda: Padding(T, "max_length", 3)([T("w5 w6"), T("w5")]),
        lambda: Padding(T, "max_length", 3)([T(text, truncation=True, max_length=3) for text in ("w5 w6", "w5")]),
    ),
    (
        "raise the collator's max_length",
        "seq2seq",
        lambda: Seq2Seq(T, None, "max_length", 2)(rows(labels=[[5] * 3, [6]])),
        lambda: Seq2Seq(T, None, "max_length", 3)(rows(labels=[[5] * 3, [6]])),
    ),
    (
        "use DataCollatorForMultipleChoice",
        "choices",
        lambda: Padding(T)([{"input_ids": [[5], [6, 7]]}]),
        lambda: Choices(T)([{"input_ids": [[5], [6, 7]]}]),
    ),
    (
        "same number of choices",
        "choices",
        lambda: Choices(T)([NESTED[0], {"input_ids": [[5]], "label": 0}]),
        lambda: Choices(T)(NESTED),
    ),
    ("one list of ids for each choice", "choices", lambda: Choices(T)(PLAIN), lambda: Choices(T)(NESTED)),
    (
        "pad_values={'tags': 0}",
        "causal",
        lambda: Causal(T)(rows(tags=IDS)),
        lambda: without("tags", Causal(T, pad_values={"tags": 0})(rows(tags=IDS))),
    ),
    (
        "pad_values={'tags': 0}",
        "masked",
        lambda: kit.Collator(T)(rows(tags=[[1], [2, 3]])),
        lambda: without("tags", kit.Collator(T, pad_values={"tags": 0})(rows(tags=[[1], [2, 3]]))),
    ),
    (
        "pad_values={'mel': 0}",
        "masked",
        lambda: Padding(T)(rows(mel=[np.ones((2, 1)), np.ones((2, 3))])),
        lambda: without("mel", Padding(T, pad_values={"mel": 0})(rows(mel=[np.ones((2, 1)), np.ones((2, 3))]))),
    ),
    (
        "Name the column in pad_values",
        "causal",
        lambda: Causal(T, padding_free=True, attention="positions")(rows(tags=IDS)),
        lambda: without(
            "tags", Causal(T, padding_free=True, attention="positions", pad_values={"tags": 0})(rows(tags=IDS))
        ),
    ),
    (
        r"concat_columns=\['pixel_values'\]",
        "llava",
        lambda: Padding(T)(IMAGES),
        lambda: Padding(T, concat_columns=["pixel_values"])(IMAGES),
    ),
    (
        "name them in ignore_token_ids",
        "llava",
        lambda: Causal(T, max_length=9, concat_columns=["pixel_values"])(IMAGES),
        lambda: Causal(T, max_length=9, **MEDIA | {"ignore_token_ids": [IMAGE]})(IMAGES),
    ),
    (
        "one float for each class",
        "classes",
        lambda: Padding(T)(rows(labels=[[0.0, 1.0, 2.0], [2.0]])),
        lambda: Padding(T)(rows(labels=[[1.0, 1.0, 1.0], [0.0, 0.0, 1.0]])),
    ),
    (
        'word_labels="first"',
        "tags",
        lambda: Tagging(T)(WORDS),
        lambda: Tagging(T, word_labels="first")([WORDS[0] | {"word_ids": [None, 0, None]}]),
    ),
    (
        "float_labels=True",
        "tags",
        lambda: Tagging(T)(rows(labels=[[0.5, 1], [1]])),
        lambda: without("labels", Tagging(T, float_labels=True)(rows(labels=[[0.5, 1], [1]]))),
    ),
    (
        "Encode the column as numbers",
        "tags",
        lambda: Tagging(T)(rows(labels=[["O", "B"], ["O"]])),
        lambda: Tagging(T)(rows(labels=[[0, 1], [0]])),
    ),
    ("Fill in the value", "classes", lambda: Padding(T)(rows(label=[1, None])), lambda: Padding(T)(rows(label=[1, 0]))),
    (
        "Store it as text",
        "masked",
        lambda: Padding(T)(rows(key=[2**70, 1])),
        lambda: without("key", Padding(T)(rows(key=[str(2**70), "1"]))),
    ),
    (
        "same keys",
        "classes",
        lambda: Padding(T)([PLAIN[0] | {"label": 1}, PLAIN[1]]),
        lambda: Padding(T)(rows(label=[1, 0])),
    ),
    (
        "one entry for each token",
        "causal",
        lambda: Causal(T)(rows(completion_mask=[[1], [1]])),
        lambda: Causal(T)(rows(completion_mask=[[0, 1], [1]])),
    ),
    (
        "pad_token = tokenizer.eos_token",
        "causal",
        lambda: Padding(marked_tokenizer(pad_token=None))(PLAIN),
        lambda: Padding(marked_tokenizer(pad_token="[SEP]"))(PLAIN),
    ),
    (
        "mask_token.*resize",
        "masked",
        lambda: Masking(marked_tokenizer(mask_token=None)),
        lambda: Masking(changed(tiny_tokenizer(kit, mask_token=None), mask_token="<m>"))(PLAIN),
    ),
    (
        "use DataCollatorForCausalLM",
        "causal",
        lambda: Masking(T, mlm=False, padding_free=True),
        lambda: Causal(T, padding_free=True, attention="positions")(PLAIN),
    ),
    (
        "add_special_tokens and resize",
        "seq2seq",
        lambda: kit.DataCollatorForSpanCorruption(tiny_tokenizer(kit)),
        lambda: kit.DataCollatorForSpanCorruption(T)(PLAIN),
    ),
    (
        "raise mean_span_length",
        "seq2seq",
        lambda: kit.DataCollatorForSpanCorruption(T, 0.5, 1)([[5] * 400]),
        lambda: kit.DataCollatorForSpanCorruption(T, 0.5, 3)([[5] * 400]),
    ),
    (
        r"marks=\(pre",
        "causal",
        lambda: kit.DataCollatorForFillInTheMiddle(tiny_tokenizer(kit)),
        lambda: kit.DataCollatorForFillInTheMiddle(tiny_tokenizer(kit), marks=(7, 8, 9))(PLAIN),
    ),
    ("Pass seed=0", "masked", lambda: Masking(T, rng="example"), lambda: Masking(T, rng="example", seed=0)(PLAIN)),
    (
        "Pass max_length too",
        "causal",
        lambda: Causal(T, padding="max_length"),
        lambda: Causal(T, padding="max_length", max_length=4)(PLAIN),
    ),
    (
        "before you pack",
        "causal",
        lambda: Causal(T)([pack_by_hand(PLAIN) | {"input_ids": [5, 6]}]),
        lambda: Causal(T, attention="positions")([pack_by_hand(rows_of(input_ids=[[5], [7]]))]),
    ),
    (
        'overflow="split"',
        "causal",
        lambda: kit.PackedDataset(LONG, 4),
        lambda: Causal(T, attention="positions")(list(kit.PackedDataset(LONG, 4, overflow="split"))),
    ),
    (
        "reserve=",
        "causal",
        lambda: kit.DataCollatorForFillInTheMiddle(T, rate=1, attention="positions")(list(kit.PackedDataset(LONG, 9))),
        lambda: kit.DataCollatorForFillInTheMiddle(T, rate=1, attention="positions")(
            list(kit.PackedDataset(LONG, 9, reserve=3, overflow="split"))
        ),
    ),
    (
        "leave out padding_free",
        "causal",
        lambda: Causal(T, padding_free=True, model=any_model("causal", "bloom")),
        lambda: Causal(T, model=any_model("causal", "bloom"))(PLAIN),
    ),
    (
        'attention="positions"',
        "causal",
        lambda: Causal(T, padding_free=True, model=tiny_model("causal").to("meta"))(PLAIN),
        lambda: Causal(T, padding_free=True, attention="positions", model=tiny_model("causal").to("meta"))(PLAIN),
    ),
]


@pytest.mark.parametrize(("advice", "model", "mistake", "mended"), CASES, ids=[case[0] for case in CASES])
def test_following_the_advice_gives_a_batch_that_the_model_takes(advice, model, mistake, mended):
    with pytest.raises(ValueError, match=advice):
        mistake()
    assert MODELS[model]()(**mended()).logits.isfinite().all()
