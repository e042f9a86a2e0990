import unittest

from tokenizers import Tokenizer, models

from transformers import DataCollatorForLanguageModeling, PreTrainedTokenizerFast
from transformers.testing_utils import require_tf, require_torch

ROWS = [[5] * 500]


def make_collator(seed, framework):
    vocabulary = {"[MASK]": 0, **{f"word{index}": index for index in range(1, 50)}}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="word1"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, mask_token="[MASK]")
    return DataCollatorForLanguageModeling(tokenizer, seed=seed, return_tensors=framework)


def tokens(batch):
    return [int(token) for token in batch["input_ids"][0]]


class SeedTest(unittest.TestCase):
    def check(self, framework):
        collator = make_collator(0, framework)
        first = tokens(collator(ROWS))
        self.assertEqual(first, tokens(make_collator(0, framework)(ROWS)))
        self.assertNotEqual(first, tokens(make_collator(1, framework)(ROWS)))
        self.assertNotEqual(first, tokens(collator(ROWS)))
        unseeded = make_collator(None, framework)
        self.assertNotEqual(tokens(unseeded(ROWS)), tokens(unseeded(ROWS)))

    def test_numpy(self):
        self.check("np")

    @require_torch
    def test_torch(self):
        self.check("pt")

    @require_tf
    def test_tensorflow(self):
        self.check("tf")

    @require_torch
    def test_each_worker_adds_its_id(self):
        from torch.utils.data import DataLoader

        collator = make_collator(10, "pt")
        collator(ROWS)
        batches = DataLoader(ROWS * 2, collate_fn=collator, num_workers=2)
        self.assertEqual(list(map(tokens, batches)), [tokens(make_collator(seed, "pt")(ROWS)) for seed in (10, 11)])
