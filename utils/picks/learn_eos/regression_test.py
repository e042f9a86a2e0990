import unittest

from tokenizers import Tokenizer, models

from transformers import DataCollatorForLanguageModeling, PreTrainedTokenizerFast


class LearnEosTest(unittest.TestCase):
    def test_a_real_eos_is_scored_and_padding_is_not(self):
        backend = Tokenizer(models.WordLevel({"word": 0, "</s>": 3}, unk_token="word"))
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", pad_token="</s>")
        examples = [
            {"input_ids": [5, 6, 3], "attention_mask": [1, 1, 1]},
            {"input_ids": [5, 3], "attention_mask": [1, 1]},
            {"input_ids": [6, 3, 3], "attention_mask": [1, 1, 0]},
        ]
        for framework in ("pt", "np"):
            collator = DataCollatorForLanguageModeling(tokenizer, mlm=False, return_tensors=framework)
            self.assertEqual(collator(examples)["labels"].tolist(), [[5, 6, 3], [5, 3, -100], [6, 3, -100]])
            self.assertEqual(collator([{"input_ids": [6, 3, 3]}])["labels"].tolist(), [[6, -100, -100]])
