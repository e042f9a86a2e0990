import unittest

from tokenizers import Tokenizer, models

from transformers import DataCollatorForSeq2Seq, PreTrainedTokenizerFast


class MissingLabelsTest(unittest.TestCase):
    def test_labels_are_in_the_batch_only_if_the_rows_have_them(self):
        backend = Tokenizer(models.WordLevel({"[PAD]": 0}, unk_token="[PAD]"))
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]")
        collator = DataCollatorForSeq2Seq(tokenizer, return_tensors="np")

        self.assertNotIn("labels", collator([{"input_ids": [5, 6]}]))
        self.assertNotIn("labels", collator([{"input_ids": [5, 6], "labels": None}]))
        self.assertEqual(collator([{"input_ids": [5, 6], "labels": [7]}])["labels"].tolist(), [[7]])
