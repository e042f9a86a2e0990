"""trl's own trainers make the same tokens of `pairs_for_trl` as `tokenize_chats` makes of the records."""

import copy
import json

import datasets
import pytest
import transformers

from collatekit import pairs_for_trl, tokenize_chats
from tests.chat.support import PLAIN, TOOLS, WITH_CALL, assistant, call, tokenizer_for, user

PAIRS = [
    {"instruction": "Add.", "input": "2, 2", "system": "Be brief.", "chosen": "4", "rejected": "0.3"},
    {
        "conversations": [{"from": "human", "value": "Hi"}],
        "chosen": {"from": "gpt", "value": "Hello."},
        "rejected": "Go.",
    },
    {"chosen": PLAIN[:2], "rejected": [PLAIN[0], assistant("Hm.", thinking="No idea.")]},
    {"messages": WITH_CALL[:4], "tools": TOOLS, "rejected_response": [assistant("", tool_calls=[call("f", x=0.3)])]},
]
PLAIN_TEXT = [
    {"chosen": "The sky is blue.", "rejected": "The sky is black."},
    {"prompt": "42", "chosen": " 1", "rejected": " 2"},
]


@pytest.mark.slow
@pytest.mark.parametrize("records", [PAIRS, PLAIN_TEXT])
@pytest.mark.parametrize("kind", ["DPO", "Reward"])
def test_the_trainers_of_trl(kind, records, tmp_path, monkeypatch):
    import trl

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path)
    (tmp_path / "pairs.json").write_text(json.dumps(records))
    tokenizer = tokenizer_for("qwen3")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_labels=1, **sizes)
    models = {"model": transformers.LlamaForSequenceClassification(config)}
    if kind == "DPO":
        models = {name: transformers.LlamaForCausalLM(config) for name in ("model", "ref_model")}
    args = getattr(trl, f"{kind}Config")(tmp_path, max_steps=1, save_strategy="no", bf16=False, use_cpu=True)
    pairs = pairs_for_trl(tmp_path / "pairs.json", tokenizer)
    trainer = getattr(trl, f"{kind}Trainer")(
        **models, args=args, train_dataset=pairs, processing_class=copy.deepcopy(tokenizer)
    )
    for theirs, ours in zip(trainer.train_dataset, tokenize_chats(records, tokenizer), strict=True):
        for side in ("chosen_ids", "rejected_ids"):
            text = tokenizer.decode(theirs.get("prompt_ids", []) + theirs[side])
            assert text.removesuffix("\n") == tokenizer.decode(ours["prompt_ids"] + ours[side])
    assert trainer.train().training_loss > 0


def test_a_pair_has_only_its_own_keys_and_keywords():
    pairs = pairs_for_trl(
        [PAIRS[0] | {"margin": 1}, PAIRS[3]], tokenizer_for("qwen3"), keep_columns="margin", enable_thinking=False
    )
    assert pairs[0]["chosen"] == [assistant("4")] and pairs[0]["margin"] == 1
    assert pairs[1]["chat_template_kwargs"] == {"enable_thinking": False} and json.loads(pairs[1]["tools"]) == TOOLS


@pytest.mark.parametrize(
    ("name", "records", "error"),
    [
        ("qwen3", [{"messages": PLAIN}], "needs 'chosen' and 'rejected'"),
        ("qwen3", [PAIRS[0], PLAIN_TEXT[0]], "trl takes only one kind"),
        ("qwen3", [{"prompt": [user("<|im_end|>")], "chosen": "a", "rejected": "b"}], "spells a control token"),
        ("qwen2_5", PAIRS[3:], "would change a number"),
        ("deepseek_r1_distill", [{"prompt": PLAIN[:1], "chosen": "Hm.</think>a", "rejected": "So.</think>b"}], "drops"),
    ],
)
def test_what_trl_would_get_wrong_is_refused(name, records, error):
    with pytest.raises(ValueError, match=error):
        pairs_for_trl(records, tokenizer_for(name))
