"""Real trainers in mixed precision, on a GPU if there is one. It downloads nothing, and `make test-gpu` runs it."""

import copy

import datasets
import numpy as np
import pytest
import torch
import transformers

import collatekit
from tests.support import tiny_tokenizer
from tests.training import arguments
from tests.unpadding.support import build

pytestmark = pytest.mark.slow

ON_GPU = torch.cuda.is_available()
# On a GPU, `unpad` steps aside for a model that is so small that launches bound its step.
SIZES = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16, "head_dim": 128} if ON_GPU else {}
LONGEST = 1000 if ON_GPU else 40


def make_trainer(name, folder):
    import trl

    draw, tokenizer = np.random.default_rng(0), tiny_tokenizer(transformers, eos_token="[SEP]")
    tokenizer.backend_tokenizer.post_processor = None

    def texts(shortest):
        return [
            "".join(f" w{word}" for word in draw.integers(5, 70, size)) for size in draw.integers(shortest, LONGEST, 32)
        ]

    prompts, chosen, rejected = texts(LONGEST // 2), texts(1), texts(1)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(build("qwen3", **SIZES).config)
    settings = {"max_steps": 4, "bf16": True, "use_cpu": not ON_GPU, "learning_rate": 1e-5}
    if name == "Trainer":
        rows = [tokenizer(prompt + answer) for prompt, answer in zip(prompts, chosen, strict=True)]
        collator = collatekit.DataCollatorForCausalLM(tokenizer)
        return transformers.Trainer(model, arguments(folder, **settings), collator, rows)
    config = arguments(folder, getattr(trl, f"{name}Config"), **settings, max_length=2 * LONGEST)
    answers = {"completion": chosen} if name == "SFT" else {"chosen": chosen, "rejected": rejected}
    rows = datasets.Dataset.from_dict({"prompt": prompts} | answers)
    reference = {} if name == "SFT" else {"ref_model": copy.deepcopy(model)}
    kind = getattr(trl, f"{name}Trainer")
    return kind(model, args=config, train_dataset=rows, processing_class=tokenizer, **reference)


@pytest.mark.parametrize("name", ["Trainer", "SFT", "DPO"])
def test_the_losses_are_the_plain_ones(tmp_path, name):
    logs = []
    for unpads in (False, True):
        trainer = make_trainer(name, tmp_path)
        handle = collatekit.unpad(trainer) if unpads else None
        trainer.train()
        logs.append([(entry["loss"], entry["grad_norm"]) for entry in trainer.state.log_history if "loss" in entry])
    assert len(logs[0]) == 4 and handle.tokens_computed < 0.9 * handle.tokens_given, handle
    assert not torch.is_autocast_enabled(trainer.args.device.type)
    np.testing.assert_allclose(logs[1], logs[0], rtol=0.03)
