import json

import datasets
import pytest
import torch
import transformers

import collatekit
from tests.chat.support import SMOL, assistant, system, user
from tests.training import arguments

FACTS = {"Who rules Zorb?": "Queen Mab.", "What is a quib?": "A red fish.", "Where is Ulm Vale?": "On Mars."}


@pytest.mark.slow
def test_a_model_learns_made_up_facts_and_stops(tmp_path, pretrained, monkeypatch):
    prompts = [[system("Answer."), user(question)] for question in FACTS]
    chats = [[*prompt, assistant(answer)] for prompt, answer in zip(prompts, FACTS.values(), strict=True)]
    (tmp_path / "facts.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path)
    tokenizer = pretrained(SMOL)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)

    def reply(prompt):
        inputs = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")
        output = model.eval().generate(**inputs, max_new_tokens=8, do_sample=False, use_cache=True)
        return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :])

    assert "Mab" not in reply(prompts[0])
    # Training only the last layers keeps the test quick.
    model.requires_grad_(False).model.layers[-6:].requires_grad_(True)
    packed = collatekit.PackedDataset(collatekit.tokenize_chats(tmp_path / "facts.jsonl", tokenizer), max_length=96)
    assert len(packed) == 1
    collator = collatekit.DataCollatorForCausalLM(tokenizer, model=model)
    transformers.Trainer(model, arguments(tmp_path, max_steps=12, learning_rate=1e-3), collator, packed).train()
    assert list(map(reply, prompts)) == [f"{answer}<|im_end|>" for answer in FACTS.values()]
