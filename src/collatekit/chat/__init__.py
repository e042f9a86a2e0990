"""From records of conversations to rows of tokens, with the tokenizer's own chat template.

record -> messages -> the text of each prompt and answer -> token ids -> rows
"""
