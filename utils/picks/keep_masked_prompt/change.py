from libcst import matchers as m

from ..editing import Source, call_to

RELEASE = "5.27.1"
FILE = "data/data_collator.py"
TEST = "tests/trainer/test_data_collator_masked_prompt.py"

CLASS = "DataCollatorForLanguageModeling"

METHODS = '''

def _take_labels(self, examples):
    """Returns the examples without their labels, and for each one the tokens that its labels leave unscored."""
    if self.mlm or not all(isinstance(example, Mapping) and "labels" in example for example in examples):
        return examples, []
    unscored = []
    for example in examples:
        ids, labels = np.asarray(example["input_ids"]), np.asarray(example["labels"])
        is_kept = labels.shape == ids.shape and ((labels == ids) | (labels == -100)).all()
        unscored.append(labels == -100 if is_kept else np.zeros(ids.shape, dtype=bool))
    return [{key: example[key] for key in example if key != "labels"} for example in examples], unscored

def _leave_unscored(self, labels, unscored):
    for row, tokens in zip(labels, unscored):
        start = 0 if self.tokenizer.padding_side == "right" else len(row) - len(tokens)
        row[(start + np.flatnonzero(tokens)).tolist()] = -100
'''


def is_there(source: Source) -> bool:
    return source.has(CLASS, m.FunctionDef(m.Name("_take_labels")))


def apply(source: Source) -> None:
    for place in (f"{CLASS}.torch_call", f"{CLASS}.numpy_call"):
        source.insert(place, "\n\nexamples, unscored = self._take_labels(examples)", before=m.If(call_to("isinstance")))
        returns = m.SimpleStatementLine([m.Return()])
        source.insert(place, 'self._leave_unscored(batch["labels"], unscored)', before=returns)
    source.insert(CLASS, METHODS, before=m.FunctionDef(m.Name("torch_call")))
