"""What mypy says of a user's program. Each line that ends in `# wrong` has to be an error, and no other."""

import re

import pytest

from tests.support import run_python

PROGRAM = """
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import transformers

import collatekit
from collatekit import BatchEncoding, DataCollatorForCausalLM, Ragged


@dataclass(kw_only=True)
class DropWords(collatekit.Collator):
    own_width = ("labels",)
    rate: float = 0.1

    def transform(self, batch: Mapping[str, Ragged], random: collatekit.Random) -> dict[str, Ragged]:
        ids = batch["input_ids"]
        ids.kep(ids.values > 0)  # wrong
        return {"input_ids": ids.keep(random.per_token("drop") >= self.rate), "labels": ids}


ours = collatekit.PreTrainedTokenizerFast.from_pretrained("name")
theirs = transformers.AutoTokenizer.from_pretrained("name")
base: transformers.PreTrainedTokenizerBase = transformers.BertTokenizer()
rows = [ours("text")]
DropWords(ours, rate=0.2, seed=0, rng="example")
collatekit.DataCollatorForLanguageModeling(base, seed=0, rng="example")(rows).to("cpu")
collatekit.DataCollatorWithPadding(transformers.Wav2Vec2FeatureExtractor())  # type: ignore[no-untyped-call]
batch: BatchEncoding = DataCollatorForCausalLM(theirs, padding="max_length", max_length=8)(rows)
transformers.Trainer(data_collator=DataCollatorForCausalLM(base))
print(np.sum(DropWords(ours)(rows, "np")["input_ids"]))
masking = collatekit.DataCollatorForLanguageModeling(ours, seed=0, rng="example")
masking.mask(np.zeros((1, 2), int))[0].astype(int)


class OwnMasks(collatekit.DataCollatorForPermutationLanguageModeling):
    def numpy_mask_tokens(self, inputs: Any) -> tuple[Any, Any, Any, Any]:
        return super().numpy_mask_tokens(inputs)


masking.mask("text")  # wrong
masking.mask(np.zeros((1, 2), int))[0].cuda()  # wrong
masking.numpy_mask_tokens(np.zeros((1, 2), int))[1].cuda()  # wrong
DataCollatorForCausalLM("gpt2")  # wrong
collatekit.DataCollatorWithPadding("gpt2")  # wrong
DropWords(ours, rng="exmaple")  # wrong
collatekit.DataCollatorForLanguageModeling(ours, rng="exmaple")  # wrong
DataCollatorForCausalLM(ours, return_tensors="torch")  # wrong
DataCollatorForCausalLM(ours)(rows, "torch")  # wrong
DataCollatorForCausalLM(ours, padding=False)  # wrong
count: int = DataCollatorForCausalLM(ours)(rows)  # wrong
count = collatekit.DataCollatorForSeq2Seq(ours)(rows)  # wrong
text: str = DropWords(ours)(rows, "np")["input_ids"]  # wrong
"""


@pytest.mark.slow
def test_mypy_takes_a_users_program_and_finds_its_mistakes(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\nstrict = true\n[mypy-torch.*,tensorflow.*,jax.*]\nfollow_imports = skip"
    )
    report = run_python("-m", "mypy", "program.py", cwd=tmp_path, check=False).stdout
    wrong = {number for number, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert set(map(int, re.findall(r"program.py:(\d+): error", report))) == wrong, report
