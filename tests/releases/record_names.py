"""Stores pickles that name a release's modules. Run it as a script with that release's Python.

It uses only what 0.1.0 had, so that every release can run it.
"""

import dataclasses
import importlib
import inspect
import pickle
from pathlib import Path

from tokenizers import Tokenizer, models

import collatekit

MODULES = ["collatekit", "collatekit.data.data_collator", "collatekit.tokenization_utils_base"]
ROWS = [{"input_ids": [5, 6, 7, 8], "tags": [1, 2, 3, 4]}, {"input_ids": [9, 10], "tags": [5, 6]}]
# Names that were a subclass's own in 0.1.0, and that became options of ours in 0.2.0.
OWN = {"attention": "sparse", "position_ids_start": "x", "return_seq_idx": "x", "concat_columns": "x"}
OWN |= {"decoder_start_token_id": 1, "word_labels": "x", "float_labels": "x"}


class OwnMasking(collatekit.DataCollatorForLanguageModeling):
    pass


@dataclasses.dataclass
class OwnMaskingField(collatekit.DataCollatorForLanguageModeling):
    attention: str = "sparse"


class OwnPadding(collatekit.DataCollatorWithPadding):
    pass


class OwnTagging(collatekit.DataCollatorForTokenClassification):
    pass


def references():
    """Each public class and function, pickled by reference, under the path by which users import it."""
    values = {
        f"{module.__name__}:{name}": getattr(module, name)
        for module in map(importlib.import_module, MODULES)
        for name in module.__all__
    }
    return {
        path: pickle.dumps(value)
        for path, value in values.items()
        if inspect.isclass(value) or inspect.isfunction(value)
    }


def subclasses():
    """Pickled collators that have attributes of their own, each with its rows and the batch that it gave."""
    vocabulary = {token: index for index, token in enumerate(["[PAD]", "[MASK]", *"abcdefghijklmn"])}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="a"))
    tokenizer = collatekit.PreTrainedTokenizerFast(backend, pad_token="[PAD]", mask_token="[MASK]")
    options = {"pad_values": {"tags": -7}, "return_tensors": "np"}
    masking = options | {"seed": 1, "rng": "example", "min_masked": 2}
    labelled = [row | {"labels": row["tags"]} for row in ROWS]
    for kind, settings, rows in [
        (OwnMasking, masking, ROWS),
        (OwnMaskingField, masking, ROWS),
        (OwnPadding, options, labelled),
        (OwnTagging, options, labelled),
    ]:
        collator = kind(tokenizer, **settings)
        for name, value in OWN.items():
            setattr(collator, name, value)
        yield pickle.dumps(collator), rows, {name: value.tolist() for name, value in collator(rows).items()}


def ragged_values():
    if hasattr(collatekit, "Ragged"):
        ragged = collatekit.Ragged([5, 6, 7], [2, 0, 1])
        yield from (pickle.dumps(ragged, protocol) for protocol in (2, pickle.HIGHEST_PROTOCOL))


if __name__ == "__main__":
    stored = {"references": references(), "subclasses": list(subclasses()), "ragged": list(ragged_values())}
    with open(Path(__file__).parent.parent / "stored" / f"names-{collatekit.__version__}.pickle", "xb") as file:
        pickle.dump(stored, file)
