import unittest

from tokenizers import Tokenizer, models

from transformers import DataCollatorForLanguageModeling, PreTrainedTokenizerFast


class ReplaceProbabilityTest(unittest.TestCase):
    def test_probabilities_that_sum_to_one(self):
        backend = Tokenizer(models.WordLevel({"[MASK]": 0, "word": 1}, unk_token="word"))
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, mask_token="[MASK]")
        shares = {"mlm_probability": 1.0, "mask_replace_prob": 0.8, "random_replace_prob": 0.2}
        collator = DataCollatorForLanguageModeling(tokenizer, return_tensors="np", seed=0, **shares)

        # 7 is outside the vocabulary, so no replacement can give it back.
        self.assertNotIn(7, collator([[7] * 200])["input_ids"])
