"""Looking at batches before a model is trained on them: `show` prints them, and `audit` checks them.

    a trainer -> its batches -> examples, turns and counts -> checks -> report

These rules hold everywhere in the audit:

1. It changes nothing. It works on copies of the collator, the loaders and the trainer, and it only borrows the model.
2. It judges the batch that the model will get, whatever collator made it.
3. A check that cannot run is listed with its reason. It never passes in silence.
4. Memory stays near that of one batch, and the model runs only on a few short rows.

Read `audit.py` first. It gets its batches from `trainer/copied_loader.py`, and keeps what `collated_batch.py` takes
from each. `batch_group.py` joins many batches into flat arrays, which each check in `checks/` reads. A check stands
beside its meaning and its fix, and it can ask `training_setup.py` and `model_questions.py`. `report.py` prints what
they found. For `show`, read `shown_examples.py` and then `show.py`.
"""
