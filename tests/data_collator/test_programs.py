"""What programs lean on beside the arrays. The odd programs of the parity tests cover more of these kinds."""

import copy
import dataclasses
import json
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
import wrapt
from transformers.data import data_collator as host

import collatekit
from collatekit import DataCollatorForLanguageModeling as Masking
from collatekit import DataCollatorForPermutationLanguageModeling as Permutation
from collatekit import DataCollatorWithPadding as Padding
from collatekit._mirror.subclassing.overrides import is_stock
from tests.data_collator.test_stored_rows import ROWS as LABELLED
from tests.data_collator.test_stored_rows import collate, every_collator
from tests.parity.odd_programs import torch_defaults
from tests.support import lists, random_rows, rows_of, run_python, tiny_tokenizer

ROWS = random_rows(4)
IDS = [[5, 6], [7]]


@every_collator
def test_batches_follow_the_default_device(kind):
    with torch_defaults("meta"):
        batch = collate(kind, LABELLED)
    assert {value.device.type for value in batch.values() if torch.is_tensor(value)} == {"meta"}


def test_a_tokenizers_tensors_follow_the_default_device(tokenizer):
    with torch.device("meta"):
        assert tokenizer("w5", return_tensors="pt")["input_ids"].is_meta
        assert tiny_tokenizer(transformers)("w5", return_tensors="pt")["input_ids"].is_meta


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("kind", ["padding", "masking", "causal"])
def test_pythons_floats_get_the_default_dtype(kind, dtype):
    with torch_defaults("cpu", dtype):
        weights = collate(kind, rows_of(input_ids=IDS, weight=[0.1, 0.7]))["weight"]
    assert weights.dtype == dtype and weights.equal(torch.tensor([0.1, 0.7], dtype=dtype))


def test_our_tensors_cannot_grow_in_place(tokenizer):
    ids = Padding(tokenizer)(ROWS)["input_ids"]
    assert ids.clone().resize_(100, 100).shape == (100, 100)
    with pytest.raises(RuntimeError, match="not resizable"):
        ids.resize_(100, 100)


@pytest.mark.parametrize("mlm", [False, True])
def test_a_completion_only_collator_keeps_its_own_padding_free(tokenizer, mlm):
    class CompletionOnly(Masking):
        def __init__(self, *args, padding_free=False, **kwargs):
            super().__init__(*args, **kwargs)
            self.padding_free = padding_free

    own = CompletionOnly(tokenizer, mlm, seed=0, padding_free=True)
    expected = lists(Masking(tokenizer, mlm, seed=0)(ROWS))
    for collator in (pickle_of_local(own), copy.copy(own), copy.deepcopy(own), own):
        assert collator.padding_free is True and lists(collator(ROWS)) == expected


def pickle_of_local(collator):
    from datasets.utils._dill import dumps

    return pickle.loads(dumps(collator))


def test_options_count_on_a_subclass_if_they_came_through_our_constructor(tokenizer):
    class Plain(Masking):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.rng, self.min_masked = np.random.default_rng(0), "many"

    @dataclasses.dataclass
    class WithField(Masking):
        extra: int = 0

    options = {"seed": 0, "rng": "example", "min_masked": 9}
    expected, changed = (lists(Masking(tokenizer, **options | {"min_masked": least})(ROWS)) for least in (9, 20))
    for kind in (Plain, WithField):
        collator = kind(tokenizer, **options)
        collator.set_epoch(0)
        assert lists(collator(ROWS)) == lists(pickle_of_local(collator)(ROWS)) == expected
        collator.min_masked = 20
        assert lists(collator(ROWS)) == changed


@pytest.mark.parametrize("kind", [Masking, Permutation])
def test_assigning_options_to_our_instances_and_example_mode_in_a_subclass_still_work(tokenizer, kind):
    def configure(collator):
        collator.seed, collator.rng, collator.id_column = 0, "example", "id"
        return collator

    class Own(kind):
        def __post_init__(self):
            configure(self)

    rows = [row | {"id": index} for index, row in enumerate(ROWS)]
    expected = lists(kind(tokenizer, seed=0, rng="example", id_column="id")(rows))
    assert lists(configure(kind(tokenizer))(rows)) == lists(Own(tokenizer)(rows)) == expected


def test_a_subclass_still_reads_our_defaults(tokenizer):
    own = type("Own", (Masking,), {})(tokenizer)
    assert (own.rng, own.min_masked) == ("stream", 0) and "rng" not in vars(own)


class StoredSubclass(Masking):
    pass


def test_a_subclass_pickled_by_the_last_release_keeps_its_options(tokenizer):
    expected = Masking(tokenizer, seed=0, min_masked=9)
    expected.set_epoch(2)
    loaded = StoredSubclass.__new__(StoredSubclass)
    loaded.__setstate__(vars(expected) | {"_epoch": collatekit.randomness.epoch.SharedEpoch(2)})
    assert lists(pickle.loads(pickle.dumps(loaded))(ROWS)) == lists(expected(ROWS))


def test_we_take_no_private_name_that_upstreams_class_lacks():
    code = """
        import json, transformers
        kinds = (name for name in dir(transformers) if "DataCollator" in name and name != "DataCollator")
        print(json.dumps({name: dir(getattr(transformers, name)) for name in kinds}))
    """
    theirs = json.loads(run_python(code=code, env={"COLLATEKIT_OVERLAY": "0"}).stdout)
    in_instances = {"_generator_pid", "_int_64_keys", "_batch_dim_keys", "_py_int_keys"}
    assert len(theirs) > 7
    for name, known in theirs.items():
        private = {key for key in dir(getattr(collatekit, name)) if not key.startswith(("__", "_collatekit_"))}
        assert {key for key in private if key[0] == "_"} <= {*known, *in_instances}, name


@pytest.mark.parametrize(
    "kind", [Masking, Permutation, Padding, collatekit.DataCollatorForSeq2Seq, collatekit.DataCollatorForCausalLM]
)
def test_settings_are_plain_data(tokenizer, kind):
    collator = kind(tokenizer)
    getattr(collator, "set_epoch", id)(1)
    collator(ROWS)
    settings = json.loads(json.dumps({name: value for name, value in vars(collator).items() if name != "tokenizer"}))
    assert kind(tokenizer, **settings) == kind(**vars(collator)) == collator


@pytest.mark.parametrize("kind", ["flattening", "permutation", "whole words", "spans"])
def test_a_key_that_is_not_used_may_be_missing(kind):
    rows = rows_of(input_ids=[[5, 6], [7, 8]])
    mixed = [rows[0] | {"source": "wiki", "word_ids": "any"}, rows[1] | {"url": "u"}]
    assert lists(collate(kind, mixed)) == lists(collate(kind, rows))


def test_the_default_collator_needs_no_text_in_later_rows():
    batch = collatekit.default_data_collator([{"input_ids": [5], "source": "wiki", "x": None}, {"input_ids": [7]}])
    assert lists(batch) == {"input_ids": [[5], [7]]}


def test_settings_as_tensors_of_no_axes(tokenizer):
    lengths = torch.tensor([2, 3])
    assert Padding(tokenizer, "max_length", lengths.max(), lengths.min())(rows_of(input_ids=IDS)).input_ids.shape == (
        2,
        4,
    )
    computed = Masking(tokenizer, mlm_probability=torch.tensor(0.5), seed=torch.tensor(1))
    assert lists(computed(ROWS)) == lists(Masking(tokenizer, mlm_probability=0.5, seed=1)(ROWS))


def test_to_leaves_nested_objects_and_survives_containers_that_hold_themselves():
    class Box:
        def to(self, device):
            raise AssertionError

    boxes, cycle, chain = [Box()], {"tensor": torch.ones(1)}, []
    cycle["self"] = cycle
    chain.append(chain)
    batch = collatekit.BatchEncoding({"boxes": boxes, "cycle": cycle, "chain": chain})
    batch["batch"] = batch
    batch.to("meta")
    assert batch["boxes"] is boxes and batch["chain"] is chain and batch["cycle"]["tensor"].is_meta


def test_a_float_among_integers_makes_floats(tokenizer):
    batch = Padding(tokenizer)([{"input_ids": [5] * 3, "labels": [0, 0.0, 0], "attention_mask": [1, 1, 1.0]}])
    assert batch["labels"].dtype == batch["attention_mask"].dtype == torch.float32
    assert (
        Padding(tokenizer)([{"input_ids": [5] * 3, "attention_mask": [1, 1.0, 1]}]).attention_mask.dtype == torch.int64
    )


def test_labels_of_odd_types(tokenizer):
    assert collatekit.default_data_collator([{"label": np.True_}])["labels"].dtype == torch.float32
    choices = rows_of(input_ids=[IDS] * 2, label=[torch.tensor([1])] * 2)
    assert lists(collatekit.DataCollatorForMultipleChoice(tokenizer)(choices)["labels"]) == [1, 1]


def test_positions_with_several_axes_are_left_alone(tokenizer, framework):
    row = {"input_ids": [5, 6, 7], "position_ids": np.ones((3, 4), int)}
    for given, shape in (([row], (1, 3, 4)), (row, (3, 4))):
        assert tuple(tokenizer.pad(given, pad_to_multiple_of=4, return_tensors=framework).position_ids.shape) == shape


@pytest.mark.parametrize("framework", ["pt", "tf", "jax"])
def test_class_numbers_as_ragged_floats_are_refused(tokenizer, framework):
    with pytest.raises(ValueError, match=r"'labels', row 1: its length is 1.*one float for each class"):
        Padding(tokenizer, return_tensors=framework)(rows_of(input_ids=IDS, labels=[[0.0, 1.0, 2.0], [2.0]]))


@pytest.mark.parametrize("library", [collatekit, transformers])
def test_stock_methods_take_the_fast_path(library):
    tokenizer = tiny_tokenizer(library)
    assert all(is_stock(tokenizer, name) for name in ("pad", "_pad", "get_special_tokens_mask"))
    slow = ["padding.routes._pad_with_own", "padding.columns.pad_rows", "masking.seeded.Drawing.call_own"]
    with (
        mock.patch(f"collatekit._mirror.{slow[0]}", side_effect=AssertionError),
        mock.patch(f"collatekit._mirror.{slow[1]}", side_effect=AssertionError),
        mock.patch(f"collatekit._mirror.{slow[2]}", side_effect=AssertionError),
    ):
        for kind in (Masking, type("Own", (Masking,), {})):
            assert all(len(kind(tokenizer)(ROWS, framework)["labels"]) == 4 for framework in ("pt", "np", "jax"))


def test_upstreams_own_pad_takes_the_fast_path_unless_it_is_wrapped():
    code = """
        import functools, transformers
        from collatekit._mirror.subclassing.overrides import is_stock
        from tests.support import tiny_tokenizer
        tokenizer, base = tiny_tokenizer(transformers), transformers.PreTrainedTokenizerBase
        base._pad = functools.wraps(base._pad)(lambda *args: None)
        print(is_stock(tokenizer, "pad"), is_stock(tokenizer, "_pad"))
    """
    assert run_python(code=code, env={"COLLATEKIT_OVERLAY": "0"}).stdout == "True False\n"


@pytest.mark.parametrize("name", ["pad", "_pad", "get_special_tokens_mask", "torch_mask_tokens"])
def test_a_wrapper_is_called(monkeypatch, name):
    tokenizer, calls = tiny_tokenizer(transformers), []
    expected = lists(Masking(tokenizer, seed=0)(ROWS))
    owner = Masking if name == "torch_mask_tokens" else transformers.PreTrainedTokenizerBase
    wrapper = wrapt.FunctionWrapper(vars(owner)[name], lambda call, _, a, k: (calls.append(1), call(*a, **k))[1])
    monkeypatch.setattr(owner, name, wrapper)
    assert lists(Masking(tokenizer, seed=0)(ROWS)) == expected and calls


def test_a_mock_as_the_tokenizer():
    tokenizer, rows = (
        mock.MagicMock(mask_token_id=4, pad_token_id=0),
        [{"input_ids": [5, 6], "x": 1}, {"input_ids": [7]}],
    )
    tokenizer.pad.side_effect = lambda *args, **kwargs: {"input_ids": torch.tensor([[5, 6, 0]])}
    tokenizer.get_special_tokens_mask.return_value = [0, 0, 1]
    assert lists(Padding(tokenizer)(rows)) == {"input_ids": [[5, 6, 0]]} and tokenizer.pad.call_args.args[0] is rows
    masking = Masking(tokenizer, mlm_probability=1, mask_replace_prob=1, random_replace_prob=0)
    assert lists(masking(rows)) == {"input_ids": [[4, 4, 0]], "labels": [[5, 6, -100]]}
    assert lists(collatekit.DataCollatorForSeq2Seq(tokenizer)(rows_of(input_ids=[[5]], labels=[[6]]))["labels"]) == [
        [6]
    ]


@pytest.mark.parametrize(
    ("helper", "build", "rows"),
    [
        ("pad_without_fast_tokenizer_warning", Padding, ROWS),
        ("pad_without_fast_tokenizer_warning", collatekit.DataCollatorForSeq2Seq, LABELLED),
        ("pad_without_fast_tokenizer_warning", lambda tokenizer: Masking(tokenizer, False), ROWS),
        ("_torch_collate_batch", lambda tokenizer: Masking(tokenizer, False), IDS),
        ("default_data_collator", lambda _: collatekit.DefaultDataCollator(), ROWS[:1]),
        ("torch_default_data_collator", lambda _: collatekit.default_data_collator, ROWS[:1]),
    ],
)
def test_a_patched_helper_is_called(tokenizer, helper, build, rows):
    expected = lists(build(tokenizer)(rows))
    with mock.patch.object(host, helper, wraps=getattr(host, helper)) as patch:
        assert lists(build(tokenizer)(rows)) == expected and patch.call_count == 1


def test_what_a_mock_does_not_reach(tokenizer):
    with mock.patch("torch.bernoulli") as draw, mock.patch.object(host, "_torch_collate_batch") as helper:
        Masking(tokenizer)(ROWS), Permutation(tokenizer)(ROWS)
    assert not draw.called and not helper.called


def test_overrides_of_the_whole_word_helpers_are_called(tokenizer):
    class Own(Masking):
        @staticmethod
        def _whole_word_mask(word_ids, mask):
            return word_ids == 2

    row = {"input_ids": [5, 6, 70], "offset_mapping": [(0, 1), (2, 3), (3, 4)]}
    collator = Own(tokenizer, whole_word_mask=True, mask_replace_prob=1, random_replace_prob=0)
    assert lists(collator([row])["labels"]) == [[-100, 6, 70]]


def test_raising_mask_replace_prob_to_one_later(tokenizer):
    collator = Masking(tokenizer, mlm_probability=1)
    collator.mask_replace_prob = 1
    assert lists(collator([[5] * 99])["input_ids"]) == [[4] * 99]


JAX = """
    import jax, collatekit, pytest
    from collatekit import BatchEncoding
    double = jax.jit(lambda batch: batch["a"] * 2)
"""


@pytest.mark.parametrize(
    "code",
    [
        """
    with pytest.raises(ValueError, match=r'return_tensors="jax", or pass dict'):
        double(BatchEncoding({"a": [1]}, tensor_type="np"))
    batch = BatchEncoding({"a": [1], "text": ["x"]}, tensor_type="jax")
    with pytest.raises(TypeError, match="batch..text"):
        double(batch)
    assert type(jax.tree.map(lambda leaf: leaf, batch)["text"][0]) is str
    batch.pop("text")
    jax.tree_util.register_pytree_node(BatchEncoding, lambda b: ([b.data], None), lambda _, c: BatchEncoding(*c))
        """,
        """
    batch = BatchEncoding({"a": [1]}, tensor_type="np")
    jax.tree_util.register_pytree_node(BatchEncoding, lambda b: ([b.data], None), lambda _, c: BatchEncoding(*c))
    batch = BatchEncoding({"a": [1]}, tensor_type="jax")
        """,
    ],
    ids=["we register first", "the program does"],
)
def test_a_batch_goes_into_jit_or_the_error_says_what_to_do(code):
    assert run_python(code=JAX + code.rstrip() + "\n    print(double(batch))").stdout == "[2]\n"


@dataclasses.dataclass(slots=True)
class WithSlots(Masking):
    extra: int = 0


def test_a_subclass_with_slots_reads_its_options_and_pickles(tokenizer):
    collator = WithSlots(tokenizer, seed=0, min_masked=9, extra=5)
    loaded = pickle.loads(pickle.dumps(collator))
    assert "extra=5" in repr(loaded) and (loaded.min_masked, loaded.rng) == (9, "stream")
    assert lists(loaded(ROWS)) == lists(collator(ROWS)) == lists(Masking(tokenizer, seed=0, min_masked=9)(ROWS))
