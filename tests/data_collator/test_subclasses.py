"""What programs do with the collator classes beyond calling them."""

import dataclasses
import inspect

import numpy as np
import pytest
import torch

import collatekit
from collatekit import DataCollatorForLanguageModeling as Masking
from collatekit.data.data_collator import _numpy_collate_batch, _tf_collate_batch, _torch_collate_batch
from tests.support import MASK, framework_of, lists, random_rows, rows_of, tensor

ROWS = random_rows(3)
METHODS = {"pt": "torch_mask_tokens", "np": "numpy_mask_tokens", "jax": "numpy_mask_tokens", "tf": "tf_mask_tokens"}


def test_the_fields_keep_upstreams_order_and_the_rest_are_keywords():
    parameters = inspect.signature(Masking).parameters.values()
    assert [parameter.name for parameter in parameters if parameter.kind is not parameter.KEYWORD_ONLY] == [
        *("tokenizer", "mlm", "whole_word_mask", "mlm_probability", "mask_replace_prob", "random_replace_prob"),
        *("pad_to_multiple_of", "return_tensors", "seed"),
    ]


def test_a_third_positional_argument_that_is_no_bool_is_the_probability(tokenizer):
    @dataclasses.dataclass
    class WithField(Masking):
        extra: int = 0

    for kind in (Masking, WithField):
        collator = kind(tokenizer, True, 0.3)
        assert (collator.mlm_probability, collator.whole_word_mask) == (0.3, False)
        with pytest.raises(TypeError, match="as keywords"):
            kind(tokenizer, True, 0.3, 8)
    assert Masking(tokenizer, True, False, 0.2).mlm_probability == 0.2


def test_a_subclass_may_add_fields_skip_post_init_and_reassign(tokenizer):
    @dataclasses.dataclass
    class Custom(Masking):
        extra: int = 0

        def __post_init__(self):
            self.seed = self.extra

    collator = dataclasses.replace(Custom(tokenizer), extra=4)
    collator.mlm_probability = 0.5
    assert lists(collator(ROWS)) == lists(Masking(tokenizer, mlm_probability=0.5, seed=4)(ROWS))
    assert collator.tokenizer is tokenizer


def test_the_mixin_dispatches_to_a_subclasss_methods():
    class Custom(collatekit.DataCollatorMixin):
        return_tensors = "pt"

        def torch_call(self, examples):
            return "torch", examples

        def numpy_call(self, examples):
            return {"values": np.array(examples)}

    assert Custom()([1]) == ("torch", [1])
    assert framework_of(Custom()([1], "jax")["values"]) == "jax"


@pytest.mark.filterwarnings("error:.*set_epoch")
@pytest.mark.parametrize("rng", [{}, {"rng": "example", "id_column": "id"}])
@pytest.mark.parametrize(
    "kind", [Masking, collatekit.DataCollatorForWholeWordMask, collatekit.DataCollatorForPermutationLanguageModeling]
)
def test_an_override_of_mask_tokens_is_called_and_may_call_ours(tokenizer, framework, kind, rng):
    seen = []

    def override(self, inputs, *args, **kwargs):
        seen.append(framework_of(inputs))
        return getattr(kind, METHODS[framework])(self, inputs, *args, **kwargs)

    rows = [row | {"id": index} for index, row in enumerate(ROWS)]
    options = {"seed": 1, "return_tensors": framework} | rng
    custom = type("Custom", (kind,), {METHODS[framework]: override})
    assert lists(custom(tokenizer, **options)(rows)) == lists(kind(tokenizer, **options)(rows))
    assert seen == ["np" if framework == "jax" else framework]


def test_overrides_with_older_signatures(tokenizer):
    class Old(Masking):
        def get_generator(self, seed):
            return torch.Generator().manual_seed(seed + 1)

        def torch_mask_tokens(self, inputs, special_tokens_mask=None):
            return inputs, special_tokens_mask * self.generator.initial_seed()

    assert lists(Old(tokenizer, seed=1)([{"input_ids": [2, 5], "special_tokens_mask": [1, 0]}])["labels"]) == [[2, 0]]


def test_the_whole_word_classs_word_chooser_can_be_called_and_overridden(tokenizer):
    class FirstPieces(collatekit.DataCollatorForWholeWordMask):
        def _whole_word_mask(self, input_tokens, max_predictions=512):
            return [int(token.startswith("##")) for token in input_tokens]

    assert lists(FirstPieces(tokenizer)([[2, 5, 70, 3]])["labels"]) == [[-100, -100, 70, -100]]
    stock = collatekit.DataCollatorForWholeWordMask(tokenizer, mlm_probability=0.5)
    assert stock._whole_word_mask(["[CLS]", "a", "##b", "[SEP]"]) == [0, 1, 1, 0]


def test_a_tokenizers_own_idea_of_special_tokens_is_asked(tokenizer):
    tokenizer.get_special_tokens_mask = lambda ids, already_has_special_tokens: [int(index == 5) for index in ids]
    assert lists(Masking(tokenizer, mlm_probability=1)([[2, 5, 6]])["labels"]) == [[2, -100, 6]]


def test_tf_mask_tokens_runs_inside_a_graph(tokenizer):
    import tensorflow as tf

    options = {"mlm_probability": 1, "mask_replace_prob": 1, "random_replace_prob": 0, "tf_experimental_compile": True}
    collator = Masking(tokenizer, return_tensors="tf", **options)
    masked = tf.function(lambda ids: collator.tf_mask_tokens(ids, 100, MASK, ids < 5))(tensor([[2, 5]], "tf"))
    assert lists(masked) == [[[2, MASK]], [[-100, 5]]]
    assert lists(collator.tf_bernoulli((2,), 1.0)) == [True, True]


def test_the_helpers_that_tutorials_import(tokenizer):
    for helper, framework in ((_torch_collate_batch, "pt"), (_tf_collate_batch, "tf"), (_numpy_collate_batch, "np")):
        padded = helper([[5, 6], [7]], tokenizer, pad_to_multiple_of=3)
        assert (framework_of(padded), lists(padded)) == (framework, [[5, 6, 0], [7, 0, 0]])
    padded = collatekit.pad_without_fast_tokenizer_warning(tokenizer, rows_of(input_ids=[[5, 6], [7]]))
    assert padded["input_ids"] == [[5, 6], [7, 0]]
