"""Looking at batches before a model is trained on them: `show` prints them, and `audit` checks them.

    a trainer -> its batches -> examples, turns and counts -> checks -> report

These rules hold everywhere in the audit:

1. It changes nothing. It works on copies of the collator, the loaders and the trainer, and it only borrows the model.
2. It judges the batch that the model will get, whatever collator made it.
3. Each check counts the rows that it could judge. One that judged none is listed as unchecked, with its reason.
4. It keeps a few batches, a sample as text, and four numbers for each example.
   The model runs only on a few short rows.

Read `audit.py` first. `scoring.py` finds what the loss scores, and `batch_group.py` joins many batches into flat
arrays, which each check in `checks/` reads. `sample.py` has some rows as text, beside the records that they were made
from. A check can also ask `training_setup.py` and `model_questions.py`.
`report.py` prints what they found. For `show`, read `shown_examples.py` and then `show.py`.
"""
