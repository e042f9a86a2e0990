"""`unpad`: a model computes only what the loss reads, and only once. Importing this package does not import torch.

Four things always hold:

1. A layout changes the time that a call takes, and never its result at real tokens.
2. We act only where we know that it is safe. Any other call runs as it is, or raises if packed examples would leak.
3. A trial runs on a twin, so it never touches the user's model, its hooks or the other ranks.
4. A step waits for the device once, to read its batch.

Read in this order:

```text
dispatch.py     the path of one call of the body, whose steps are the files below
body_call.py    the call: model_call.py finds its examples, and callers.py tells it who called
modes.py        finds the best mode that is exact on this model, with body_trial.py; the result is in verdict.py
planning.py     chooses a plan, if gain.py says that it pays
safety.py       says whether padding may be left out
plans.py        lays the examples out anew and runs the body, with the mask of block_mask.py
mixers.py       gives whole examples to the modules that cannot use that mask; mixer_search.py finds them
outputs.py      puts the hidden states back into the batch's cells, and cache.py stands in for the cache
refusals.py     raises where a call would be wrong if it ran as it is
scored_head.py  runs the head only on scored tokens, where head_choice.py allows it
multimodal.py   sends a text model behind images down the same path, with text_call.py and same_images.py
```
"""

from ..models.facts import body_of, class_name, is_module, models_in, text_model_of, without_engine
from .handle import ATTRIBUTE, UnpadHandle


def unpad_module(module: object, handle: UnpadHandle | None = None) -> UnpadHandle:
    """Patch the model in this module, and return its handle. A model that has none yet gets this one, or a new one."""
    if not is_module(module):
        raise TypeError(
            f"unpad takes a torch model of transformers or a Trainer, but it got a {type(module).__name__}."
        )
    from .callers import CallerPatch
    from .dispatch import BodyPatch
    from .multimodal import MultimodalPatch, TextModelPatch, text_patch_of
    from .patch import patches_of

    outer = without_engine(module)
    models, name = models_in(outer), type(outer).__name__
    if not models:
        raise TypeError(f"unpad takes a torch model of transformers, but this {name} is none and holds none.")
    if len(models) > 1:
        raise ValueError(f"This {name} holds {len(models)} models of transformers. Call unpad on each of them.")
    model, body = models[0], body_of(models[0])
    handle = handle_of(body) or handle or UnpadHandle(class_name(model))
    text_model = text_model_of(body)
    if text_model is not None and text_patch_of(text_model) is None:
        TextModelPatch(text_model, handle)
    wanted = [
        (BodyPatch if text_model is None else MultimodalPatch, body, "forward"),
        (CallerPatch, model, "_call_impl"),
    ]
    for kind, owner, method in wanted + [(CallerPatch, one, "forward") for one in (model, outer) if one is not body]:
        if all(patch.method != method or isinstance(patch, TextModelPatch) for patch in patches_of(owner)):
            kind(owner, handle, method)
    vars(body)[ATTRIBUTE] = handle
    return handle


def handle_of(model: object) -> UnpadHandle | None:
    """The handle of a model that is unpadded, and `None` for anything else."""
    modules = model.modules() if is_module(model) else ()
    return next((vars(module)[ATTRIBUTE] for module in modules if ATTRIBUTE in vars(module)), None)
