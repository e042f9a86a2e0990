"""Trainers run unchanged with and without `unpad`, and log the same losses and gradient norms."""

import copy

import datasets
import numpy as np
import peft
import pytest
import transformers

import collatekit
from tests.integration import unpad_on_rank
from tests.support import BERT, GPT2, paragraphs, run_python
from tests.training import arguments
from tests.unpadding.support import build, examples
from utils.releases import LAST_4X, OLDEST_TORCH, ROOT, environment

pytestmark = pytest.mark.slow

STEPS = 3
SETTINGS = {"max_steps": STEPS, "per_device_train_batch_size": 4, "bf16": False, "learning_rate": 1e-3}


def texts(count, start=0):
    """Of 3 to 40 words."""
    chosen = paragraphs()[start : start + count]
    return [" " + " ".join(text.split()[: 3 + index * 13 % 38]) for index, text in enumerate(chosen)]


def prompts(count):
    return [" ".join(text.split()[:20]) for text in paragraphs()[100 : 100 + count]]


@pytest.fixture(scope="module")
def small_tokenizer(pretrained):
    """A real tokenizer with 400 tokens, so that the head of a model costs little."""
    tokenizer = pretrained(GPT2).train_new_from_iterator(paragraphs()[:200], 400)
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    return tokenizer


def decoder(tokenizer, name="llama", head=None, **settings):
    ids = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    return build(name, head, vocab_size=len(tokenizer), **ids, **settings)


def assert_same_training(make_trainer, model, mode, most_computed):
    """`unpad` comes before the trainer, and so before trl's fused head, and then after it."""
    logs = []
    for unpadded in (None, "model", "trainer"):
        trained = copy.deepcopy(model)
        handle = collatekit.unpad(trained) if unpadded == "model" else None
        transformers.set_seed(0)
        trainer = make_trainer(trained)
        handle = collatekit.unpad(trainer) if unpadded == "trainer" else handle
        trainer.train()
        history = trainer.state.log_history
        logs.append([entry[name] for entry in history for name in ("loss", "grad_norm", "eval_loss") if name in entry])
        assert len(logs[0]) >= 2 * STEPS and all(entry.get("grad_norm", 1) > 0 for entry in history)
        np.testing.assert_allclose(logs[-1], logs[0], rtol=2e-4, atol=2e-6)
        if handle is not None:
            assert handle.mode == mode
            assert_saves(handle, most_computed)
    if getattr(trainer, "ref_model", None) is not None:
        assert_saves(collatekit.unpad(trainer.ref_model), most_computed)


def assert_saves(handle, most_computed):
    assert handle.tokens_computed < most_computed * handle.tokens_given, handle


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"neftune_noise_alpha": 5.0}),
        ("mixtral", {"gradient_accumulation_steps": 2}),
        ("lfm2", {}),
        ("llama", {"packing": True, "max_length": 256}),
    ],
)
def test_sft(tmp_path, small_tokenizer, name, settings):
    import trl

    rows = datasets.Dataset.from_dict({"prompt": prompts(1) * 32, "completion": texts(32)})
    config = arguments(tmp_path, trl.SFTConfig, **SETTINGS | settings)
    assert_same_training(
        lambda model: trl.SFTTrainer(model, config, train_dataset=rows, processing_class=small_tokenizer),
        decoder(small_tokenizer, name),
        "shared",
        0.9,
    )


def pairs():
    return datasets.Dataset.from_dict({"prompt": prompts(16), "chosen": texts(16), "rejected": texts(21, 20)[5:]})


@pytest.mark.parametrize("lora", [False, True])
def test_dpo(tmp_path, small_tokenizer, lora):
    import trl

    model, config = decoder(small_tokenizer), arguments(tmp_path, trl.DPOConfig, **SETTINGS)

    def make(trained):
        reference = (
            {"peft_config": peft.LoraConfig(task_type="CAUSAL_LM")} if lora else {"ref_model": copy.deepcopy(model)}
        )
        return trl.DPOTrainer(
            trained, args=config, train_dataset=pairs(), processing_class=small_tokenizer, **reference
        )

    assert_same_training(make, model, "shared", 0.6)


def test_kto(tmp_path, small_tokenizer):
    import trl

    rows = datasets.Dataset.from_dict({"prompt": prompts(16), "completion": texts(16), "label": [True, False] * 8})
    model, config = decoder(small_tokenizer), arguments(tmp_path, trl.KTOConfig, **SETTINGS)
    assert_same_training(
        lambda trained: trl.KTOTrainer(
            trained, copy.deepcopy(model), config, train_dataset=rows, processing_class=small_tokenizer
        ),
        model,
        "shared",
        0.9,
    )


def test_reward(tmp_path, small_tokenizer):
    import trl

    config = arguments(tmp_path, trl.RewardConfig, **SETTINGS)
    assert_same_training(
        lambda model: trl.RewardTrainer(model, config, train_dataset=pairs(), processing_class=small_tokenizer),
        decoder(small_tokenizer, head="ForSequenceClassification", num_labels=1),
        "shared",
        0.6,
    )


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_grpo(tmp_path, small_tokenizer, name):
    import trl

    def reward(completions, **_):
        return [float(sum(map(ord, text)) % 7) for text in completions]

    settings = SETTINGS | {"per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 6}
    config, rows = arguments(tmp_path, trl.GRPOConfig, **settings), datasets.Dataset.from_dict({"prompt": prompts(8)})
    assert_same_training(
        lambda model: trl.GRPOTrainer(model, reward, config, rows, processing_class=copy.deepcopy(small_tokenizer)),
        decoder(small_tokenizer, name),
        "shared",
        0.8,  # Generation is counted too.
    )


@pytest.mark.parametrize("head", ["ForSequenceClassification", "ForTokenClassification"])
def test_trainer_with_a_classifier(tmp_path, tokenizer, head):
    by_token = head == "ForTokenClassification"
    rows = [
        {"input_ids": ids, "labels": [token % 2 for token in ids] if by_token else len(ids) % 2}
        for ids in examples(range(2, 60, 3))
    ]
    collator = collatekit.DataCollatorForTokenClassification if by_token else collatekit.DataCollatorWithPadding
    config = arguments(tmp_path, **SETTINGS, eval_strategy="steps", eval_steps=STEPS)
    assert_same_training(
        lambda model: transformers.Trainer(model, config, collator(tokenizer), rows, rows),
        build("bert", head),
        "packed",
        0.8,
    )


@pytest.mark.parametrize("settings", [{"eval_strategy": "steps", "eval_steps": STEPS}, {"label_smoothing_factor": 0.1}])
def test_trainer_with_a_model_that_is_made_later(tmp_path, tokenizer, settings):
    rows = [{"input_ids": ids} for ids in examples(range(2, 60, 3), prefix=16)]
    config, collator = arguments(tmp_path, **SETTINGS | settings), collatekit.DataCollatorForCausalLM(tokenizer)
    logs = []
    for unpads in (False, True):
        trainer = transformers.Trainer(None, config, collator, rows, rows, model_init=lambda: build("llama"))
        handle = collatekit.unpad(trainer) if unpads else None
        trainer.train()
        logs.append([entry[name] for entry in trainer.state.log_history for name in entry if "loss" in name])
    np.testing.assert_allclose(logs[1], logs[0], rtol=2e-4)
    assert_saves(handle, 0.7)


def test_sentence_transformers(tmp_path, pretrained):
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    build("bert", "", vocab_size=len(pretrained(BERT)), max_position_embeddings=128).save_pretrained(tmp_path / "bert")
    pretrained(BERT).save_pretrained(tmp_path / "bert")
    rows = datasets.Dataset.from_dict({"anchor": texts(16), "positive": texts(16, 20)})
    config = arguments(tmp_path, st.SentenceTransformerTrainingArguments, **SETTINGS)
    assert_same_training(
        lambda model: st.SentenceTransformerTrainer(model, config, rows, loss=MultipleNegativesRankingLoss(model)),
        st.SentenceTransformer(str(tmp_path / "bert"), device="cpu"),
        "packed",
        0.8,
    )


@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"])
def test_sentence_transformers_encode_and_predict(name):
    import sentence_transformers as st

    if "cross" in name:
        model, given = st.CrossEncoder(name, device="cpu"), list(zip(texts(12), texts(12, 20), strict=True))
    else:
        model, given = st.SentenceTransformer(name, device="cpu"), texts(12)
    run = model.predict if "cross" in name else model.encode
    expected, handle = run(given), collatekit.unpad(model)
    np.testing.assert_allclose(run(given), expected, atol=1e-4)
    assert_saves(handle, 0.8)


def test_the_real_wrappers_on_ranks_whose_batches_differ():
    unpad_on_rank.launch()


@pytest.mark.parametrize(
    "chosen",
    [
        ["tests/models", "tests/unpadding", "-m", "not slow"],
        ["tests/unpadding/test_compile.py", "-k", "wrapped or packed"],
        ["tests/images", "-k", "qwen"],  # Their processors need torchvision.
    ],
    ids=["quick", "compile", "images"],
)
def test_the_oldest_torch(chosen):
    code = f"""
        import sys, pytest, torch
        assert torch.__version__.startswith({OLDEST_TORCH.removeprefix("torch-")!r})
        sys.exit(pytest.main([*{chosen!r}, "-q", "-p", "no:cacheprovider"]))
    """
    run_python(code=code, env=environment(OLDEST_TORCH, overlay=True), cwd=ROOT)


def test_the_teacher_of_a_distillation_is_unpadded_too(tmp_path, small_tokenizer):
    import trl

    config = arguments(tmp_path, trl.DistillationConfig, **SETTINGS | {"max_completion_length": 6, "max_steps": 1})
    models, rows = (
        (decoder(small_tokenizer), decoder(small_tokenizer, "mistral")),
        datasets.Dataset.from_dict({"prompt": texts(16)}),
    )
    trainer = trl.DistillationTrainer(
        *models, config, train_dataset=rows, processing_class=copy.deepcopy(small_tokenizer)
    )
    collatekit.unpad(trainer)
    trainer.train()
    assert_saves(collatekit.unpad(models[1]), 0.95)


def test_the_last_release_of_transformers_4():
    code = """
        import sys, pytest
        sys.modules["kernels"] = None  # Mamba would import it, and it does not work with the hub of that release.
        sys.exit(pytest.main(["tests/unpadding", "-q", "-m", "not slow", "-p", "no:cacheprovider"]))
    """
    run_python(code=code, env=environment(LAST_4X, overlay=False) | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}, cwd=ROOT)
