import libcst as cst
from libcst import matchers as m

from ..editing import Source, dotted

RELEASE = "5.27.1"
FILE = "data/data_collator.py"
TEST = "tests/trainer/test_data_collator_learn_eos.py"

CLASS = "DataCollatorForLanguageModeling"
IS_PAD_ID = m.Comparison(m.Name("labels"), [m.ComparisonTarget(m.Equal(), dotted("self.tokenizer.pad_token_id"))])

METHOD = '''

def _find_padding(self, batch, examples):
    """Where EOS also pads, only the attention mask that came with the examples tells a real EOS from padding."""
    is_padding = batch["input_ids"] == self.tokenizer.pad_token_id
    has_mask = isinstance(examples[0], Mapping) and "attention_mask" in examples[0]
    if has_mask and self.tokenizer.pad_token_id == self.tokenizer.eos_token_id:
        if batch["attention_mask"].shape == is_padding.shape:
            return is_padding & (batch["attention_mask"] == 0)
    return is_padding
'''


def is_there(source: Source) -> bool:
    return source.has(CLASS, dotted("self.tokenizer.eos_token_id"))


def apply(source: Source) -> None:
    call = cst.parse_expression("self._find_padding(batch, examples)")
    for method in ("torch_call", "numpy_call"):
        source.replace(f"{CLASS}.{method}", IS_PAD_ID, "the comparison with the pad id", lambda _: call)
    source.insert(CLASS, METHOD, before=m.FunctionDef(m.Name("torch_call")))
