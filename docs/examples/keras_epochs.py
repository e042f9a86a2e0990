"""Fresh masks in each Keras epoch."""

import datasets
import keras
import tensorflow as tf

from collatekit import DataCollatorForLanguageModeling, PreTrainedTokenizerFast

tokenizer = PreTrainedTokenizerFast.from_pretrained("google-bert/bert-base-uncased")
rows = [tokenizer(f"This is sentence number {number}, which is long enough for a few targets.") for number in range(8)]
collator = DataCollatorForLanguageModeling(tokenizer, seed=0, rng="example", return_tensors="np")
collator.set_epoch(0)
batches = datasets.Dataset.from_list(list(map(dict, rows))).to_tf_dataset(
    batch_size=4, columns="input_ids", label_cols="labels", collate_fn=collator
)

# At the end of an epoch, so that the number is in place before tf.data reads ahead into the next.
next_epoch = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: collator.set_epoch(epoch + 1))


def checksum(labels, predictions):
    return tf.reduce_mean(tf.cast(labels, tf.float32))


model = keras.Sequential([keras.layers.Embedding(len(tokenizer), 8), keras.layers.Dense(len(tokenizer))])
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=-100)
model.compile("adam", loss, metrics=[checksum])
seen = model.fit(batches, epochs=3, callbacks=[next_epoch], shuffle=False, verbose=0).history["checksum"]

# The model saw the masks of epochs 0, 1 and 2, which differ.
for epoch in range(3):
    collator.set_epoch(epoch)
    assert abs(seen[epoch] - collator(rows)["labels"].mean()) < 0.01
assert len(set(seen)) == 3
