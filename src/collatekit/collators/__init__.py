"""`Collator`, its five steps, and one file and one class for each collator of our own.

```text
base.py          `Collator._collate` calls the steps in order
preparing.py     read, transform and truncate; batch.py is what a transform gets, and returned.py sorts what it returns
placing.py       lay out and emit
model_option.py  how a model reaches a collator; choice.py finds the form that keeps packed examples apart on it
```
"""
