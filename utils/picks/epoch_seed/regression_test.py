import copy
import unittest

from tokenizers import Tokenizer, models

from transformers import DataCollatorForLanguageModeling, PreTrainedTokenizerFast
from transformers.testing_utils import require_torch

ROWS = [[5] * 100] * 2


def make_collator():
    backend = Tokenizer(models.WordLevel({"[MASK]": 0, "word": 1}, unk_token="word"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, mask_token="[MASK]")
    return DataCollatorForLanguageModeling(tokenizer, seed=1)


@require_torch
class SetEpochTest(unittest.TestCase):
    def test_workers_get_fresh_masks_in_each_epoch(self):
        from torch.utils.data import DataLoader

        for options in ({}, {"persistent_workers": True, "multiprocessing_context": "spawn"}):
            collator = make_collator()
            loader = DataLoader(ROWS, collate_fn=collator, num_workers=2, **options)
            masks = []
            for epoch in (0, 1, 2, 1):
                collator.set_epoch(epoch)
                masks += [str(batch["labels"].tolist()) for batch in loader]
            self.assertEqual(len(set(masks)), 6)
            self.assertEqual(masks[2:4], masks[6:])

    def test_epoch_zero_changes_nothing_and_a_copy_keeps_its_epoch(self):
        collator = make_collator()
        collator.set_epoch(0)
        twin = copy.deepcopy(collator)
        collator.set_epoch(3)
        self.assertEqual(twin(ROWS)["labels"].tolist(), make_collator()(ROWS)["labels"].tolist())
