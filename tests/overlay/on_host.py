"""Runs in a process on another release of transformers."""

import tempfile
from unittest import mock

import transformers

from tests.support import BERT, lists, tiny_tokenizer
from tests.training import arguments, counting_rows, first_and_last_loss, tiny_model


def overlay_state():
    import collatekit
    from collatekit.errors import _warned
    from collatekit.overlay import report

    names = [
        name
        for name in (*collatekit.data.data_collator.__all__, "BatchEncoding")
        if name.startswith("DataCollatorFor") or name == "BatchEncoding"
    ]
    missing = {name for name in names if getattr(transformers, name, None) is not getattr(collatekit, name)}
    return report.version, report.left_alone, _warned.get(id(report), set()), missing


def train():
    tokenizer = tiny_tokenizer(transformers)
    with tempfile.TemporaryDirectory() as folder:
        collator = transformers.DataCollatorForLanguageModeling(tokenizer, True, 0.3, seed=0)
        settings = arguments(folder, max_steps=40)
        return first_and_last_loss(transformers.Trainer(tiny_model("masked"), settings, collator, counting_rows()))


def move_unlabelled_batch():
    batch = transformers.DataCollatorForSeq2Seq(tiny_tokenizer(transformers))([{"input_ids": [5]}])
    by_hand = transformers.BatchEncoding({"input_ids": batch["input_ids"], "labels": None})
    return list(batch.to("meta")), list(by_hand.to("meta"))


def predict_without_labels():
    with tempfile.TemporaryDirectory() as folder:
        options = {"predict_with_generate": True, "generation_max_length": 4}
        settings = arguments(folder, transformers.Seq2SeqTrainingArguments, **options)
        collator = transformers.DataCollatorForSeq2Seq(tiny_tokenizer(transformers))
        return len(transformers.Seq2SeqTrainer(tiny_model("seq2seq"), settings, collator).predict(counting_rows(3))[0])


def tokenizers_of_every_kind():
    """A slow tokenizer, and one whose `_pad` also pads boxes."""
    slow = transformers.ByT5Tokenizer()
    results = [
        slow(["ab", ""], padding=True),
        slow("a", padding="max_length", max_length=4),
        slow("", add_special_tokens=False),
    ]
    results.append(
        transformers.DataCollatorForSeq2Seq(slow)([slow("ab", text_target="c"), slow("a", text_target="de")])
    )
    with tempfile.TemporaryDirectory() as folder:
        vocabulary = transformers.AutoTokenizer.from_pretrained(BERT).get_vocab()
        with open(f"{folder}/vocab.txt", "w", encoding="utf-8") as file:
            file.write("\n".join(sorted(vocabulary, key=vocabulary.get)))
        layout = transformers.LayoutLMv2Tokenizer.from_pretrained(folder)
    rows = [
        layout(words, boxes=[[1, 2, 3, 4]] * len(words), word_labels=[1] * len(words)) for words in (["a", "b"], ["c"])
    ]
    results.append(transformers.DataCollatorWithPadding(layout, pad_to_multiple_of=8)([dict(row) for row in rows]))
    return lists(results)


def pad_audio():
    import numpy as np

    extractor = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True)
    rows = [{"input_values": np.ones(length, np.float32), "label": length} for length in (3, 2)]
    batch = transformers.DataCollatorWithPadding(extractor)(rows)
    return type(batch).__name__, lists(batch)


def logged_while_padding():
    with mock.patch.object(transformers.tokenization_utils_base, "logger") as logger:
        tiny_tokenizer(transformers).pad([{"input_ids": [5]}])
    return len(logger.method_calls)
