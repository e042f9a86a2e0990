"""Plain torch versions of FlashAttention's two kernels, so that transformers' own FlashAttention path runs on a CPU."""

import itertools

import torch
from transformers import modeling_flash_attention_utils as flash


def attend(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0):
    """The tensors are (batch, length, heads, size)."""
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * (softmax_scale or q.shape[-1] ** -0.5)
    scores = (scores / softcap).tanh() * softcap if softcap else scores
    back = torch.arange(q.shape[1])[:, None] + k.shape[1] - q.shape[1] - torch.arange(k.shape[1])
    before, after = (size if size >= 0 else k.shape[1] for size in window_size)
    hidden = (back > before) | (-back > (0 if causal else after))
    weights = torch.nn.functional.dropout(scores.masked_fill(hidden, -torch.inf).softmax(-1), dropout_p)
    return torch.einsum("bhqk,bkhd->bqhd", weights, v)


def attend_varlen(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
):
    """The tensors are (tokens, heads, size)."""
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    assert cu_seqlens_q.diff().max() <= max_seqlen_q and cu_seqlens_k.diff().max() <= max_seqlen_k
    options = dropout_p, softmax_scale, causal, window_size, softcap
    spans = zip(itertools.pairwise(cu_seqlens_q.tolist()), itertools.pairwise(cu_seqlens_k.tolist()), strict=True)
    return torch.cat([attend(q[None, a:b], k[None, c:d], v[None, c:d], *options)[0] for (a, b), (c, d) in spans])


def use_flash(model, monkeypatch, runs=lambda query: True):
    """Switch the model to FlashAttention. The kernels raise unless `runs(query)`, as the real ones do on a CPU."""

    def guarded(kernel):
        def call(q, *args, **kwargs):
            if not runs(q):
                raise NotImplementedError("the kernel does not run on this device")
            return kernel(q, *args, **kwargs)

        call.__wrapped__ = kernel  # transformers reads the signature
        return call

    kernels = guarded(attend), guarded(attend_varlen), None, flash._pad_input, flash._unpad_input
    monkeypatch.setattr(flash, "_lazy_imports", lambda *args, **kwargs: kernels)
    monkeypatch.setattr(flash, "_loaded_implementation", None)
    monkeypatch.setattr(flash, "fa_peft_integration_check", lambda q, k, v, *args, **kwargs: (q, k, v))
    model.config._attn_implementation = "flash_attention_2"
    return model
