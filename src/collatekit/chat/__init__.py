"""From records of conversations to rows of tokens, with the tokenizer's own chat template.

These hold for every row:

1. The tokens before an answer are those that the model is given at inference.
2. An answer is scored from its first token through its stop token, in exactly one row. Nothing else is scored.
3. The text of a message stays text. It never opens or ends a turn.
4. What we do not read, or the template would drop, is refused, with the record and the cause.
5. The user's records are never changed.

Read the files in the order in which a record passes them:

```text
tokenize_chats.py   the public functions; options.py checks its arguments
containers.py       a file (files.py), a list, a table or a dataset -> records
records.py          a record -> messages, with columns.py, agent_logs.py, messages.py, tools.py and keys.py
drafts.py           messages -> the text of each prompt and answer, with traces.py, exchanges.py and spelled_tokens.py
image_prompts.py    that text -> text with the placeholders of the images that image_parts.py has found
encoder.py          that text -> token ids
row_maker.py        token ids -> rows
```

`template_probe.py` finds out once for each template how it wants messages, and how it ends a turn.
"""
