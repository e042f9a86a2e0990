import unittest

from transformers import BatchEncoding
from transformers.testing_utils import require_torch


@require_torch
class BatchEncodingNoneTest(unittest.TestCase):
    def test_to_leaves_none_out(self):
        batch = BatchEncoding({"input_ids": [[5, 6]]}, tensor_type="pt")
        batch["labels"] = None

        moved = batch.to("meta")

        self.assertEqual(list(moved), ["input_ids"])
        self.assertEqual(moved["input_ids"].device.type, "meta")
