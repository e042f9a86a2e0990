import unittest

from tokenizers import Tokenizer, models

from transformers import DataCollatorForLanguageModeling, PreTrainedTokenizerFast


class MaskedPromptTest(unittest.TestCase):
    def test_only_labels_that_are_the_ids_or_ignored_are_kept(self):
        backend = Tokenizer(models.WordLevel({"word": 0, "<pad>": 1}, unk_token="word"))
        examples = [
            {"input_ids": [5, 6, 7], "labels": [-100, 6, 7]},
            {"input_ids": [8, 9], "labels": [-100, 9]},
            {"input_ids": [5, 6, 1], "labels": [6, -100, 1]},
        ]
        for side, short in (("right", [-100, 9, -100]), ("left", [-100, -100, 9])):
            tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", padding_side=side)
            for framework in ("pt", "np"):
                collator = DataCollatorForLanguageModeling(tokenizer, mlm=False, return_tensors=framework)
                self.assertEqual(collator(examples)["labels"].tolist(), [[-100, 6, 7], short, [5, 6, -100]])
