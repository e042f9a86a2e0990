"""Both sides of each threshold and branch of the checks, on a few rows with a tiny tokenizer."""

import types

import numpy as np
import pytest
import torch
import transformers

import collatekit as kit
from collatekit import audit
from tests.inspection.setups import build, unchecked, without
from tests.support import CLS, MASK, PAD, SEP, pack_by_hand, tiny_tokenizer
from tests.training import tiny_model

T = tiny_tokenizer(kit, eos_token="[SEP]")
EOS_PADS = tiny_tokenizer(kit, eos_token="[SEP]", pad_token="[SEP]")
LEFT = tiny_tokenizer(kit, eos_token="[SEP]", padding_side="left")
CUTS_LEFT = tiny_tokenizer(kit, eos_token="[SEP]", truncation_side="left")
Causal, Padding, Seq2Seq = kit.DataCollatorForCausalLM, kit.DataCollatorWithPadding, kit.DataCollatorForSeq2Seq
Preference = kit.DataCollatorForPreference
POSITIONS = Causal(T, attention="positions")


def found(rows, collator=None, **options):
    report = audit(rows, collator or Causal(T), **options)
    assert "crashed" not in str(report), str(report)
    return report.rows


def row(*tokens, **columns):
    return {"input_ids": list(tokens)} | columns


def answer(prompt, *tokens):
    return row(*prompt, *tokens, completion_mask=[0] * len(prompt) + [1] * len(tokens))


def cuts(size, count=10, tail=()):
    return [row(*range(5 + start, 5 + start + size - len(tail)), *tail) for start in range(count)]


def test_ids_and_lengths_at_the_limits():
    model = build("GPT2LMHeadModel", T, max_position_embeddings=16, vocab_size=90)
    rows = [row(*[89] * 15, SEP), row(90, SEP), row(*[5] * 16, SEP)]
    assert found(rows, model=model) == {"bad_id": [1, 2]}
    assert found([row(99, SEP), row(100, SEP)], model=build("GPT2LMHeadModel", T, vocab_size=128)) == {"bad_id": [1]}
    roberta = build("RobertaForMaskedLM", T, max_position_embeddings=17)  # which keeps one position for padding
    assert found([row(*[5] * 16), row(*[5] * 17)], kit.DataCollatorForLanguageModeling(T), model=roberta) == {
        "bad_id": [1]
    }
    own = [row(5, SEP, position_ids=[start, start + 1], labels=[5, SEP]) for start in (0, 15, 14)]
    assert found(own, kit.default_data_collator, tokenizer=T, model=model) == {"bad_id": [1], "wrong_positions": [2]}


@pytest.mark.parametrize(("classes", "largest"), [(1, 1), (3, 2)])
def test_classes_at_the_limit(classes, largest):
    model = build("BertForSequenceClassification", T, num_labels=classes)
    model.config.problem_type = "regression" if classes == 1 else None
    rows = [row(5, label=label) for label in (0, largest, largest + 1, -1)]
    assert found(rows, Padding(T), model=model)["bad_id"] == [2, 3]


def test_a_decoder_with_a_vocabulary_of_its_own():
    sides = {
        "encoder": build("BertModel", T),
        "decoder": build("GPT2LMHeadModel", T, vocab_size=200, add_cross_attention=True, is_decoder=True),
    }
    model = transformers.EncoderDecoderModel(**sides)
    model.config.decoder_start_token_id, model.config.pad_token_id = CLS, PAD
    assert found([row(5, labels=[199, SEP]), row(5, labels=[200, SEP])], Seq2Seq(T), model=model) == {"bad_id": [1]}


def test_what_counts_as_the_end_of_a_text():
    tokenizer = tiny_tokenizer(kit, eos_token="[SEP]", extra_special_tokens=["<|call|>", "<|user|>"])
    rows, model = [row(5, 100), row(5, 101), row(5, 7)], build("GPT2LMHeadModel", tokenizer)
    model.generation_config.eos_token_id = [101, 7]
    assert found(rows, Causal(tokenizer), model=model) == {"eos_not_learned": [0, 2]}
    model.generation_config.eos_token_id = 100
    assert found(rows, Causal(tokenizer), model=model) == {"eos_not_learned": [1, 2]}
    tokenizer.chat_template = "<|user|>{{ text }}<|call|>"
    assert found(rows, Causal(tokenizer)) == {"eos_not_learned": [1, 2]}
    assert found(rows[2:], Causal(tiny_tokenizer(kit))) == {}


def test_the_tokenizer_of_a_processor_and_its_placeholders():
    def collate(rows):
        return Causal(T)(rows)

    collate.processor = types.SimpleNamespace(tokenizer=T, decode=T.decode, video_token_id=9)
    rows = [row(5, 9, SEP, pixel_values=[1.0]), row(5, 6, SEP, pixel_values=[1.0])]
    assert found(rows, collate) == {"scored_placeholders": [0]}


@pytest.mark.parametrize(
    ("rows", "are_blocks"),
    [
        (cuts(16), True),
        (cuts(15), False),
        (cuts(16, 1), False),
        (cuts(16, 2), True),
        (cuts(16, 17) + cuts(9, 3), True),
        (cuts(16, 16) + cuts(9, 4), False),
        (cuts(16, 1) * 4 + cuts(16, 6), True),
        (cuts(16, 1) * 5 + cuts(16, 5), False),
        ([row(5, 6, *one["input_ids"]) for one in cuts(16)], True),
        ([row(5, 6, 7, *one["input_ids"]) for one in cuts(16)], False),
        ([answer(one["input_ids"], one["input_ids"][0]) for one in cuts(16)], False),
    ],
)
def test_blocks_of_joined_documents_need_no_eos(rows, are_blocks):
    assert found(rows) == ({} if are_blocks else {"eos_not_learned": list(range(len(rows)))})


def test_empty_documents_in_blocks_are_neither_padding_nor_doubled_tokens():
    tokenizer = tiny_tokenizer(kit, bos_token="[SEP]", eos_token="[SEP]", pad_token="[SEP]")
    rows = [*cuts(16, 30), row(SEP, SEP, *range(5, 19)), *cuts(16, 1, [SEP] * 7), *cuts(16, 1, [SEP] * 8)]
    assert found(rows, Causal(tokenizer)) == {"scored_padding": [32]}


def test_eos_as_padding_is_told_from_a_doubled_eos():
    rows = [row(5, 6, SEP), row(5, SEP, SEP)]
    assert found(rows, Causal(EOS_PADS)) == {"doubled_end": [1]}
    assert found([*rows, row(5, SEP, SEP, SEP)], Causal(EOS_PADS)) == {"scored_padding": [1, 2]}
    assert found([row(SEP, SEP, SEP, 5, SEP)], Causal(EOS_PADS)) == {"scored_padding": [0]}
    assert found(cuts(16, tail=[SEP] * 3), Causal(EOS_PADS)) == {"scored_padding": list(range(10))}
    labels = [row(5, labels=one["input_ids"]) for one in rows]
    assert found(labels, Seq2Seq(EOS_PADS)) == {"doubled_end": [1]}
    assert found([row(5, 1, 6, SEP)], Causal(tiny_tokenizer(kit, eos_token="[SEP]", pad_token="[UNK]"))) == {}


def test_padding_without_a_mask():
    rows, classes = [row(5, 6, SEP), row(5, SEP)], [row(5, 6, label=0), row(5, label=1)]
    assert found(rows, without("attention_mask", Causal(T))) == {}
    assert found(rows, without("attention_mask", kit.DataCollatorForLanguageModeling(LEFT, mlm=False))) == {
        "attended_padding": [1]
    }
    assert found([[5, 6], [5]], kit.DataCollatorForLanguageModeling(T, min_masked=1)) == {"attended_padding": [1]}
    collator = without("attention_mask", Padding(T))
    assert found(classes, collator) == {"attended_padding": [1]}
    assert found(classes, collator, model=build("GPT2ForSequenceClassification", T)) == {}
    unknown = without("attention_mask", Padding(tiny_tokenizer(kit, cls_token=None)))
    assert "attended_padding" in audit(classes, unknown).unchecked


def test_only_a_decoder_pools_by_its_pad_id():
    rows = [row(5, 6, label=0), row(5, label=1)]
    for architecture, expected in (("GPT2", {"wrong_pad_token": [1]}), ("Bert", {})):
        model = build(f"{architecture}ForSequenceClassification", T, pad_token_id=7)
        assert found(rows, Padding(T), model=model) == expected
    assert found(rows, Padding(LEFT), model=build("LlamaForSequenceClassification", T, pad_token_id=7)) == {}


def test_positions_that_start_late_matter_only_with_a_table_of_positions():
    rows = [row(5, SEP, position_ids=[start, start + 1], labels=[5, SEP]) for start in (0, 1, 40)]
    for architecture, expected in (("GPT2LMHeadModel", {"wrong_positions": [1, 2]}), ("LlamaForCausalLM", {})):
        assert found(rows, kit.default_data_collator, tokenizer=T, model=build(architecture, T)) == expected


@pytest.mark.parametrize("counts_on", [False, True])
def test_a_mask_keeps_examples_apart_but_their_positions_do_not_restart(counts_on):
    masking = Causal(T, attention="mask")

    def collate(rows):
        batch = dict(masking(rows))
        positions = torch.arange(batch.pop("position_ids").shape[1]).expand(len(rows), -1)
        return batch | ({"position_ids": positions} if counts_on else {})

    rows = [pack_by_hand([row(5, 6, SEP), row(7, SEP)])]
    assert found(rows, collate, tokenizer=T, model=tiny_model("causal")) == {"wrong_positions": [0]}
    assert found(rows, collate, tokenizer=T, model=build("LlamaForCausalLM", T)) == {}


def test_a_leak_that_needs_two_rows_to_show():
    class OneRowOnly(transformers.LlamaForCausalLM):
        def forward(self, input_ids, position_ids=None, **others):
            return super().forward(input_ids, position_ids=position_ids if len(input_ids) == 1 else None, **others)

    model, rows = OneRowOnly(build("LlamaForCausalLM", T).config), [pack_by_hand([row(5, 6, SEP), row(7, SEP)])] * 2
    assert found(rows, POSITIONS, model=model) == {"leak": [0, 1]}
    assert found(rows, POSITIONS, model=model, batch_size=1) == {}
    model = build("LlamaForCausalLM", T)
    model.config._attn_implementation_internal = "flash_attention_2"
    assert audit(rows, POSITIONS, model=model).rows == {"leak": [0, 1]}
    assert audit(rows, POSITIONS, model=model, batch_size=1).rows == {}


def test_a_collator_that_forgets_the_boundaries_leaks_on_any_model():
    rows = [pack_by_hand([row(5, 6, SEP), row(7, SEP)]), pack_by_hand([row(5, SEP)])]
    assert found(rows, without("use_cache", without("position_ids", POSITIONS))) == {"leak": [0]}
    assert found(rows, without("position_ids", POSITIONS), model=tiny_model("causal")) == {"leak": [0]}


def pair(prompt, chosen, rejected):
    return {"chosen_ids": chosen, "rejected_ids": rejected} | ({} if prompt is None else {"prompt_ids": prompt})


@pytest.mark.parametrize(
    ("one", "collator", "expected"),
    [
        (pair([5, 6], [7, 8, SEP], [9, SEP]), Preference(T, max_length=5), []),
        (pair([5, 6], [7, SEP], [9, 8, SEP]), Preference(T, max_length=4), ["truncated_targets"]),
        (pair([5, 6], [7, 8, SEP], [7, 9, SEP]), Preference(T, max_length=3), ["truncated_targets"]),
        (pair([5, 6], [7, SEP], [9, SEP]), Preference(T, max_length=2), ["no_targets", "truncated_targets"]),
        (pair([5, 6], [7, SEP], [9, SEP]), Preference(CUTS_LEFT, max_length=3), []),
        (pair([5, 6], [7, 8, SEP], [9, SEP]), Preference(CUTS_LEFT, max_length=4), ["different_prompts"]),
        (pair([5, 6], [7, 8, SEP], [9, 8, SEP]), Preference(CUTS_LEFT, max_length=3), ["lost_prompt"]),
        (
            pair([5], [7, 8, 6, SEP], [9, 8, SEP]),
            Preference(CUTS_LEFT, max_length=3),
            ["truncated_targets"],
        ),
        (pair(None, [5, 6, 7, 8, SEP], [5, 6, 9, SEP]), Preference(CUTS_LEFT, max_length=4), ["different_prompts"]),
        (pair(None, [CLS, 5, 7, SEP], [CLS, 5, 9, SEP]), Preference(T), []),
        (pair([5, 6], [SEP], [9, SEP]), Preference(T), ["only_eos_scored"]),
        (pair(None, [5, 6, 7, SEP], [5, 6, 9, SEP]) | {"prompt": "w5 w6"}, Preference(T), []),
        (pair(None, [5, 6, 7, SEP], [5, 6, 9, SEP]) | {"prompt": "w5 w6 w8"}, Preference(T), ["lost_prompt"]),
        (pair(None, [7, SEP], [9, SEP]) | {"prompt": [{"content": "a b"}]}, Preference(T), ["lost_prompt"]),
        (
            pair(None, [7, SEP], [7, SEP]),
            kit.DataCollatorForSequences(T, ["chosen_ids", "rejected_ids"]),
            ["equal_answers"],
        ),
        (pair([5], [7], [8]), kit.DataCollatorForSequences(T, ["prompt_ids", "chosen_ids", "rejected_ids"]), []),
        (
            pair([5], [7], [7]),
            kit.DataCollatorForSequences(T, ["prompt_ids", "chosen_ids", "rejected_ids"]),
            ["equal_answers"],
        ),
    ],
)
def test_pairs(one, collator, expected):
    assert sorted(found([one], collator)) == expected


def test_a_prompt_column_beside_answers_that_repeat_it():
    def collate(rows):
        return Preference(T)([{name: one[name] for name in ("chosen_ids", "rejected_ids")} for one in rows])

    assert found(
        [pair([5, 6], [5, 6, 7, SEP], [5, 6, SEP]), pair([5, 6], [7, SEP], [8, SEP])], collate, tokenizer=T
    ) == {"lost_prompt": [1]}


@pytest.mark.parametrize("max_length", [None, 5])
def test_pairs_whose_sides_follow_each_other(max_length):
    def collate(rows):
        order = torch.arange(2 * len(rows)).reshape(2, -1).T.flatten()
        return {name: value[order] for name, value in Preference(T, max_length=max_length)(rows).items()}

    rows = [pair([5], [7, SEP], [8, 9, 9, 9, SEP]), pair([6, 6], [7, SEP], [7, SEP]), pair([9], [7, 7, SEP], [8, SEP])]
    assert found(rows, collate, tokenizer=T) == {"equal_answers": [1]} | (
        {"truncated_targets": [0]} if max_length else {}
    )


def test_an_answer_that_starts_with_a_bos_that_is_also_eos():
    tokenizer = tiny_tokenizer(kit, bos_token="[SEP]", eos_token="[SEP]")
    rows = [answer([5, 6], SEP, 7, SEP), answer([5, 6], 7, SEP), answer([5, 6], SEP), answer([5, 6], 7, CLS, SEP)]
    assert found(rows, Causal(tokenizer)) == {"doubled_start": [0], "only_eos_scored": [2]}


def test_what_truncation_may_remove():
    rows = [row(5, 6, SEP, 7, completion_mask=mask) for mask in ([0, 1, 1, 0], [0, 1, 1, 1])]
    assert found(rows, Causal(T, max_length=3)) == {"truncated_targets": [1]}
    for overflow_mask, expected in (([0, 1, 1, 0], {}), ([0, 1, 1, 1], {"truncated_targets": [0]})):
        packed = kit.PackedDataset([row(5, 6, SEP, 7, completion_mask=overflow_mask)], 3, overflow="truncate")
        assert found(packed, POSITIONS) == expected

    def first_three(rows):
        return Seq2Seq(T)([one | {"labels": [x or -100 for x in one["labels"][:3]]} for one in rows])

    rows = [row(5, labels=labels) for labels in ([70, SEP, PAD, PAD], [70, 71, 72, SEP], [70, SEP, 72, 73, 72])]
    assert found(rows, first_three, tokenizer=T) == {"truncated_targets": [1, 2]}


def test_cuts_are_traced_through_concat_and_subset():
    long = kit.PackedDataset([answer([5] * 3, 6, 7, SEP), answer([5], 6, 7, SEP)], 4, overflow="split")
    parted = [number for number, one in enumerate(long) if one["input_ids"].tolist() != [5, 6, 7, SEP]]
    plain = kit.PackedDataset([answer([5], 6, SEP)], 4)
    assert found(torch.utils.data.ConcatDataset([plain, long]), POSITIONS) == {"split_answer": [1 + n for n in parted]}
    joined = torch.utils.data.ConcatDataset([plain, torch.utils.data.Subset(long, parted[1:])])
    assert found(joined, POSITIONS) == {"split_answer": [1], "split_after_packing": [1]}


def test_only_the_last_piece_of_a_split_text_needs_eos():
    packed = kit.PackedDataset([row(*range(5, 13))], 4, overflow="split")
    last = [number for number, one in enumerate(packed) if 12 in one["input_ids"]]
    assert found(packed, POSITIONS) == {"eos_not_learned": last}
    stored = [pack_by_hand([row(5, 6, 7, 8)]), pack_by_hand([row(5, 6, 7)]), pack_by_hand([row(SEP)])]
    assert found(stored, POSITIONS) == {"eos_not_learned": [1]}


@pytest.mark.parametrize(
    ("start", "end", "is_bad"),
    [(0, 0, False), (-100, -100, False), (1, 2, False), (2, 2, False), (1, 3, True), (2, 1, True), (-1, 1, True)],
)
def test_answer_spans(start, end, is_bad):
    rows = [row(5, 6, 7, start_positions=start, end_positions=end), row(*[5] * 9, start_positions=8, end_positions=8)]
    assert found(rows, Padding(T)) == ({"bad_label": [0]} if is_bad else {})


def test_a_span_that_left_padding_has_moved():
    rows = [row(5, 6, 7, start_positions=1, end_positions=2), row(*[5] * 5, start_positions=1, end_positions=2)]
    assert found(rows, Padding(LEFT)) == {"bad_label": [0]}


def test_a_decoders_prompt_may_be_unscored_if_the_decoder_gets_it():
    rows = [row(5, labels=[-100, 7, SEP], decoder_input_ids=[CLS, prompt, 7]) for prompt in (6, PAD)]
    assert found(rows, kit.default_data_collator, tokenizer=T) == {"padded_decoder_input": [1]}


def test_labels_that_are_shifted_in_a_column_of_their_own():
    rows = [row(5, 6, 7, shift_labels=labels) for labels in ([6, 7, SEP], [6, 7, 8], [5, 6, SEP])]
    assert found(rows, kit.default_data_collator, tokenizer=T) == {"eos_not_learned": [1], "misaligned_labels": [2]}


def test_a_loss_mask_counts_only_where_it_spares_a_scored_token():
    rows = [row(5, 6, SEP, loss_mask=mask) for mask in ([1, 1, 1], [0, 1, 1], [0, 0, 1])]
    assert found(rows, kit.DataCollatorForLanguageModeling(T, mlm=False)) == {"ignored_loss_mask": [2]}


def test_the_rows_that_a_model_fails_on_are_found_by_their_extremes():
    class Picky(transformers.GPT2LMHeadModel):
        def forward(self, input_ids, language=None, **others):
            if (language is not None and ((language > 6) | (language < 0)).any()) or input_ids.shape[1] > 8:
                raise ValueError("no such language")
            return super().forward(input_ids, **others)

    rows = [row(5, 6, SEP, language=language) for language in (1, 7, 6, 9, 0, -1, 2)]
    rows += [row(*[5] * length, SEP, language=1) for length in (7, 8)]
    rows[1]["input_ids"] = [5, SEP]  # The first trial takes the shortest rows.
    report = audit(rows, Causal(T), model=Picky(tiny_model("causal").config))
    assert report.rows == {"failed_step": [1, 3, 5, 8]} and "Row 1: ValueError: no such language" in str(report)


def test_a_model_without_a_head_needs_no_labels():
    rows = [row(5, 6), row(7)]
    assert found(rows, Padding(T), model=build("BertModel", T)) == {}
    assert found(rows, Padding(T), model=build("BertForMaskedLM", T)) == {"no_labels": [0, 1]}
    assert (
        found(
            [row(5, MASK)] * 2, kit.DataCollatorForLanguageModeling(T, mlm_probability=1e-9), model=tiny_model("masked")
        )
        == {}
    )


@pytest.fixture(scope="module")
def chat():
    """A tokenizer, and a function that makes a row. In its text, U: and A: are headers, and $ ends a turn."""
    from tests.chat.support import tokenizer_for

    tokenizer = tokenizer_for("qwen3_instruct_2507")

    def chat_row(*pieces):
        """The pieces are unscored and scored in turn."""
        parts = [
            tokenizer(
                piece.replace("U:", "<|im_start|>user\n")
                .replace("A:", "<|im_start|>assistant\n")
                .replace("$", "<|im_end|>")
            )["input_ids"]
            for piece in pieces
        ]
        return row(
            *(x for part in parts for x in part), completion_mask=[n % 2 for n, part in enumerate(parts) for _ in part]
        )

    return tokenizer, chat_row


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        (["U:Why?$\nA:", "So it is.$", "\nU:Why?$\nA:", "Well.$\n"], []),
        (["U:Why?$\nA:No.$\nU:Why?$\nA:", "Well.$"], []),
        (["U:Why?$\n", "A:So it is.$\n", "U:Why?$\n", "A:Well.$\n"], []),
        (["U:Why", "?$\nA:So it is.$"], []),
        (["U:Wh", "y?$\nA:So it is.$"], ["scored_prompt"]),
        (["U:Why?$\nA:So", " it is.$"], ["unscored_answer_start"]),
        (["U:Why?$\nA:Hm.</think>", "It is.$"], []),
        (["U:Why?$\nA:", "So it is.</s>"], []),
        (["U:Why?$\nA:", "So it is.$", "\nU:Why?$\nA:", "W"], ["eos_not_learned"]),
        (["U:Why?$\nA:", "So.$", "\nU:", "Why is it so?$", "\nA:", "So.$"], ["scored_prompt"]),
        (["U:Why?$\nA: ", "It is.$"], []),
        (["U:Why?$\nA:<think>Hm.</think>", "It is.$"], []),
        (["U:Why?$\nA:", "So it is.", "$\nU:Why?$\nA:", "Well.$"], ["eos_not_learned"]),
        (["U:Why?$\nA:", "So it is.$", "\nU:Why?$\nA:", "Well, it"], ["eos_not_learned"]),
        (["U:Why?$\nA:", "So it is.$", "\nU:Why?$\nA:", "$\n"], ["only_eos_scored"]),
    ],
)
def test_chats(chat, pieces, expected):
    tokenizer, chat_row = chat
    assert list(found([chat_row(*pieces)], Causal(tokenizer))) == expected


def test_whole_chats_are_a_choice_only_if_most_are_whole(chat):
    tokenizer, chat_row = chat
    whole, masked = chat_row("", "U:Why?$\nA:So.$\n"), chat_row("U:Why?$\nA:", "So.$\n")
    assert found([whole, masked], Causal(tokenizer)) == {"scored_prompt": [0]}
    assert found([whole, whole, masked], Causal(tokenizer)) == {}


def test_generate_may_stop_at_a_token_that_follows_the_end_of_the_turn(chat):
    tokenizer, chat_row = chat
    rows = [chat_row("U:Why?$\nA:", "So.$\n</s>"), chat_row("U:Why?$\nA:", "So.$", "\n</s>")]
    assert found(rows, Causal(tokenizer), model=build("LlamaForCausalLM", tokenizer)) == {"unknown_stop_token": [1]}


def test_a_pair_of_chats_with_a_second_end_token_after_the_line_break(chat):
    tokenizer, chat_row = chat
    texts = [("U:Why?$\nA:", "So.$\n", end) for end in ("No.$\n", "No.$\n$")]
    rows = [pair(*(chat_row(piece)["input_ids"] for piece in pieces)) for pieces in texts]
    assert found(rows, Preference(tokenizer)) == {"doubled_end": [1]}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gptoss", "glm4moe", "gemma3", "llama3_1", "mistral_v3", "qwen3", "qwen3_5_nothink"])
def test_the_masks_that_trls_templates_give(name):
    from tests.chat.support import PLAIN, REASONED, tokenizer_for

    tokenizer = tokenizer_for(f"{name}_training")
    rows = [tokenizer.apply_chat_template(one, return_assistant_tokens_mask=True) for one in (PLAIN, REASONED)]
    assert found([{key: np.array(one[key]) for key in one} for one in rows], Causal(tokenizer)) == {}


def test_a_scored_user_is_a_finding_among_whole_chats_too(chat):
    tokenizer, chat_row = chat
    whole, odd = chat_row("", "U:Why?$\nA:So.$\n"), chat_row("U:Why?$\nA:No.$\n", "U:Why?$\nA:So.$\n")
    assert found([whole, whole, odd], Causal(tokenizer)) == {"scored_prompt": [2]}


def test_words_that_both_answers_begin_with_may_go_into_the_prompt(chat):
    tokenizer, chat_row = chat
    one = pair(*(chat_row(piece)["input_ids"] for piece in ("U:Why?$\nA:It is", " so.$", " not.$")))
    assert found([one], Preference(tokenizer)) == {"unscored_answer_start": [0]}
    assert found([one | {"chosen": "It is so."}], without("chosen", Preference(tokenizer))) == {}


def test_a_reward_model_needs_no_end_token_and_generates_nothing(chat):
    tokenizer, chat_row = chat
    rows = [pair(*(chat_row(piece)["input_ids"] for piece in ("U:Why?$\nA:", "So.$", "No.")))]
    model = build("LlamaForSequenceClassification", tokenizer, pad_token_id=tokenizer.eos_token_id)
    report = audit(rows, Preference(tokenizer), model=model)
    assert report.ok and not unchecked(report)
    assert found(rows, Preference(tokenizer)) == {"eos_not_learned": [0]}
    assert "wrong_pad_token" in audit(rows, without("completion_mask", Preference(tokenizer))).unchecked
    assert "wrong_pad_token" not in audit(rows, Preference(tokenizer)).unchecked


@pytest.mark.parametrize(("text", "is_merged"), [("w6 w7 w8", True), ("w7 w8", False), ("w9 w8", False)])
def test_an_answers_text_shows_that_its_first_token_is_in_the_prompt(text, is_merged):
    rows = [answer([5, 6], 7, 8, SEP) | {"answer": text}]
    assert found(rows, without("answer", Causal(T))) == ({"unscored_answer_start": [0]} if is_merged else {})


@pytest.mark.parametrize(("prompt", "chosen", "rejected"), [([5], [], [7, SEP]), ([5], [7, SEP], [])])
def test_an_empty_answer_for_a_reward_model(prompt, chosen, rejected):
    collator = without("completion_mask", Preference(T))
    assert found([pair(prompt, chosen, rejected)], collator) == {"no_targets": [0]}


def test_pairs_that_only_their_collator_tokenizes():
    def collate(rows):
        return Padding(T)([T(one["prompt"] + one[side]) for side in ("chosen", "rejected") for one in rows])

    rows = [{"prompt": "w5 w6 ", "chosen": "w7", "rejected": other} for other in ("w8 w9", "w7")]
    assert found(rows, collate, tokenizer=T) == {"equal_answers": [1]}


def test_a_collator_may_shorten_the_middle_of_a_prompt():
    def collate(rows):
        return Preference(T)(
            [one | {"prompt_ids": one["prompt_ids"][::2][: 9 - len(one["chosen_ids"])]} for one in rows]
        )

    assert found([pair([5, 6, 7, 8], [9, 9, SEP], [10, SEP])], collate, tokenizer=T) == {}


@pytest.mark.parametrize(("with_eos", "expected"), [(0, {}), (2, {}), (3, {"eos_not_learned": [3]})])
def test_transcripts_need_eos_only_if_most_have_it(with_eos, expected):
    rows = [{"input_values": [0.5], "labels": [7, SEP if number < with_eos else 8]} for number in range(4)]
    assert found(rows, kit.default_data_collator, tokenizer=T) == expected


def test_a_decoder_needs_eos_only_if_the_tokenizer_has_one():
    rows = [row(5, labels=[70, 80]), row(5, labels=[])]
    assert found(rows, Seq2Seq(T)) == {"eos_not_learned": [0], "no_targets": [1]}
    assert found(rows[:1], Seq2Seq(tiny_tokenizer(kit))) == {}


def test_a_collator_may_take_off_a_decoders_start_token_and_no_more():
    def dropping(count):
        return lambda rows: Seq2Seq(T)([one | {"labels": one["labels"][count:]} for one in rows])

    rows = [row(5, labels=[CLS, 70, 80, SEP])]
    assert found(rows, dropping(1), tokenizer=T) == {}
    assert found(rows, dropping(2), tokenizer=T) == {"truncated_targets": [0]}


def test_a_decoders_start_token_is_doubled_only_if_it_is_no_padding_and_text_follows():
    for start, labels, expected in [
        (SEP, [SEP], ["only_eos_scored"]),
        (7, [7, SEP], ["doubled_start"]),
        (PAD, [PAD, SEP], ["scored_padding"]),
    ]:
        rows = [row(5, labels=labels, decoder_input_ids=[start, *labels[:-1]])]
        assert list(found(rows, kit.default_data_collator, tokenizer=T)) == expected


def test_bos_may_stand_in_a_prompt_or_between_whole_documents():
    assert found([answer([5, CLS, 6], 7, SEP), row(5, CLS, 6, SEP, completion_mask=[1] * 4)]) == {}


def test_a_packed_row_may_lose_the_tokens_of_a_prompt():
    collator = Causal(CUTS_LEFT, max_length=3, attention="positions")
    rows = [pack_by_hand([answer(prompt, 7, 8, SEP)] * 2) for prompt in ([5, 6], [])]
    assert found(rows, collator) == {}
    assert found([pack_by_hand([answer([], 6, 7, 8, SEP)] * 2)], collator) == {"truncated_targets": [0]}


def test_which_stored_rows_may_be_pieces_of_a_split_text():
    full, several = row(5, 6, 7, 8), [row(5, SEP), row(6, SEP)]
    by_positions = [pack_by_hand(group, "position_ids") for group in ([full], several)]
    assert found(by_positions, POSITIONS) == {}
    assert found(by_positions[:1], POSITIONS) == {"eos_not_learned": [0]}
    assert found([pack_by_hand([answer([5, 6], 7, 8)])], POSITIONS) == {"eos_not_learned": [0]}
    assert found([pack_by_hand([one]) for one in [*cuts(16), row(5, 6)]], POSITIONS) == {"eos_not_learned": [10]}


def test_rows_of_one_length_are_joined_only_if_one_begins_inside_an_answer():
    def rows(mask):
        return [one | {"completion_mask": mask} for one in cuts(16, tail=[SEP])]

    assert found(rows([0] * 8 + [1] * 8)) == {}
    assert found(rows([1] * 4 + [0] * 4 + [1] * 8)) == {"joined_examples": list(range(10))}
    assert found([*rows([0] * 8 + [1] * 8)[:9], rows([1] * 16)[9]]) == {}


def test_a_label_across_a_boundary():
    rows = [row(5, SEP, 6, SEP, position_ids=[0, 1, 0, 1], labels=[5, SEP, first, SEP]) for first in (-100, 6)]
    assert found(rows, kit.default_data_collator, tokenizer=T) == {"scored_boundary": [1]}


def test_a_class_may_have_the_number_of_the_pad_token():
    assert found([row(5, 6, labels=[PAD, PAD])], kit.DataCollatorForTokenClassification(T)) == {}
    assert found([row(5, 6)], kit.DataCollatorForLanguageModeling(T, mlm_probability=0)) == {"no_targets": [0]}


def test_a_span_may_begin_at_the_first_token_after_the_padding():
    rows = [row(5, 6, start_positions=1, end_positions=2), row(5, 6, 7, start_positions=0, end_positions=2)]
    assert found(rows, Padding(LEFT)) == {}


def test_a_decoders_labels_at_the_limit_of_its_positions():
    sizes = {
        f"{side}_{name}": 1 for side in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")
    }
    config = transformers.BartConfig(vocab_size=100, d_model=8, max_position_embeddings=16, **sizes)
    config.decoder_start_token_id, config.pad_token_id, config.eos_token_id = CLS, PAD, SEP
    rows = [row(5, labels=[*[70] * count, SEP]) for count in (15, 16)]
    assert found(rows, Seq2Seq(T), model=transformers.BartForConditionalGeneration(config)) == {"bad_id": [1]}


def test_the_model_is_not_run_on_every_row_that_fails():
    class Picky(transformers.GPT2LMHeadModel):
        def forward(self, input_ids, language=torch.zeros(1), **others):  # noqa: B008
            if language.any():
                raise ValueError("no such language")
            return super().forward(input_ids, **others)

    rows = [row(5, SEP, language=0)] * 2 + [row(5, 6, SEP, language=1)] * 70
    assert len(found(rows, model=Picky(tiny_model("causal").config))["failed_step"]) == 64


def test_other_inputs_may_mark_the_boundaries():
    def collate(rows):
        return {**without("position_ids", POSITIONS)(rows), "document_ids": torch.ones(1, 5)}

    report = audit([pack_by_hand([row(5, 6, SEP), row(7, SEP)])], collate, tokenizer=T)
    assert report.ok and "leak" in report.unchecked


def test_the_name_of_a_models_class_does_not_tell_its_head():
    class MyLlamaForClassificationPrompts(transformers.LlamaForCausalLM):
        pass

    model = MyLlamaForClassificationPrompts(build("LlamaForCausalLM", T).config)
    assert found([{"input_ids": [5, 6, SEP]}, {"input_ids": [5, 6, 7]}], Causal(T), model=model) == {
        "eos_not_learned": [1]
    }
