import warnings

import pytest
import torch
import transformers

import collatekit
from tests.integration import under_trainer
from tests.support import tiny_tokenizer
from tests.training import arguments, counting_rows, first_and_last_loss, tiny_model
from utils.releases import environment
from utils.remote import Remote

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["4.57.6", "5.27.1"])
def host(request):
    with Remote(environment(request.param, overlay=True) | {"OMP_NUM_THREADS": "1"}) as remote:
        yield remote


@pytest.mark.parametrize(("form", "workers"), [("list", 0), ("datasets", 0), ("datasets", 2)])
def test_a_run_resumed_mid_epoch_ends_with_identical_weights(host, form, workers):
    assert host(under_trainer.resume, form, workers) == (True, 18)


@pytest.mark.parametrize("streamed", [False, True])
def test_training_masks_change_evaluation_gives_one_loss_and_nothing_warns(host, streamed):
    assert host(under_trainer.masks_by_epoch, streamed) == (3, 1, 1, [])


def test_evaluation_leaves_the_training_stream_alone(host):
    assert not host(under_trainer.evaluation_changes_a_stream)


def test_training_follows_a_setting_that_a_callback_changes(host):
    before, after = host(under_trainer.share_of_targets_when_a_callback_raises_it)
    assert before < 0.2 and after > 0.7


def test_a_resumed_stream_goes_on_from_the_pass_that_it_was_saved_in(host):
    whole, first, second = host(under_trainer.epochs_after_resuming, True, [4, 6])
    assert (whole, first, second) == ([0, 1, 2, 3], [1, 2, 3], [2, 3])


@pytest.mark.parametrize("version", ["4.41.2", "4.50.3"])
def test_epochs_after_a_resume_on_releases_that_round_down(version):
    with Remote(environment(version, overlay=True)) as remote:
        whole, resumed = remote(under_trainer.epochs_after_resuming, False, [10])
    assert resumed == whole[2:] == [2]


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("kind", ["causal", "masked"])
def test_packed_training_has_the_losses_of_padded_training(host, kind, streamed):
    padded, packed = host(under_trainer.losses_padded_and_packed, kind, streamed)
    assert len(padded) == 8 and packed == pytest.approx(padded, rel=1e-3)


def test_the_boundaries_survive_streaming(host):
    assert host(under_trainer.boundaries_from_a_stream) == [[0, 22, 44, 66]]


@pytest.mark.parametrize(
    ("callback", "workers", "concatenated"), [(True, 0, False), (False, 0, False), (True, 2, False), (True, 0, True)]
)
def test_evaluating_on_the_packed_training_set_leaves_its_epoch_alone(host, callback, workers, concatenated):
    plain, evaluated = host(under_trainer.rows_without_and_with_evaluation, callback, workers, concatenated)
    assert evaluated == plain and len(set(plain[:20]) & set(plain[20:])) < 5
    assert [sorted(sum(epoch, ())) for epoch in (plain[:20], plain[20:])] == [list(range(40))] * 2


def test_a_split_of_packed_rows_gets_a_warning_and_its_held_out_examples_are_not_trained_on(tmp_path):
    run, rows = under_trainer.packed_trainer(tmp_path, lambda packed: torch.utils.data.random_split(packed, [14, 6])[0])
    with pytest.warns(UserWarning, match="random_split.*Split the examples first"):
        run.train()
    assert len(rows) == 28 and len(set(sum(rows, ()))) == 28


def test_examples_that_were_split_first_get_new_rows_and_no_warning(tmp_path):
    examples = [[5 + number, 60, 61, 3] for number in range(40)]
    part = torch.utils.data.random_split(examples, [28, 12])[0]
    run, rows = under_trainer.packed_trainer(tmp_path, lambda _: collatekit.PackedDataset(part, 8))
    with warnings.catch_warnings(action="error", category=UserWarning):
        run.train()
    assert set(sum(rows, ())) == set(part.indices) and len(set(rows)) > 20


def test_the_callback_says_when_it_cannot_reach_a_collator(tokenizer, tmp_path):
    collator = collatekit.DataCollatorForLanguageModeling(tokenizer)
    settings, callbacks = arguments(tmp_path, max_steps=1), [collatekit.EpochCallback()]
    trainer = transformers.Trainer(
        tiny_model("masked"), settings, lambda rows: collator(rows), counting_rows(), callbacks=callbacks
    )
    with pytest.warns(UserWarning, match="has no set_epoch"):
        trainer.train()


@pytest.mark.parametrize(
    ("model", "kind", "options"),
    [
        ("causal", collatekit.DataCollatorForCausalLM, {}),
        ("causal", collatekit.DataCollatorForCausalLM, {"padding_free": True}),
        (
            "masked",
            collatekit.DataCollatorForLanguageModeling,
            {"whole_word_mask": True, "min_masked": 1, "seed": 0, "rng": "example"},
        ),
        ("seq2seq", collatekit.DataCollatorForSpanCorruption, {"seed": 0, "rng": "example"}),
    ],
)
def test_the_loss_falls_with_each_new_objective(tmp_path, model, kind, options):
    tokenizer = tiny_tokenizer(collatekit, eos_token="[SEP]", extra_special_tokens=["<extra_id_0>", "<extra_id_1>"])
    trainer = transformers.Trainer(
        tiny_model(model, len(tokenizer)),
        arguments(tmp_path, max_steps=60, save_strategy="steps", save_steps=60),
        kind(tokenizer, **options),
        counting_rows(),
        callbacks=[collatekit.EpochCallback()],
    )
    first, last = first_and_last_loss(trainer)
    assert last < 0.75 * first and (tmp_path / "checkpoint-60" / "tokenizer.json").exists()
