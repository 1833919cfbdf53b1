"""Has a model write its own calibration text, which is of every kind that it was trained on."""

from typing import Any

import torch
import transformers

from .._tools.errors import UsageError
from .progress import Track

_BATCH_ROWS = 256  # which bounds the logits
_BATCH_TOKENS = 16_384  # which bounds the cache of keys and values


def first_token(tokenizer: Any) -> int:
    """The token after which a new document begins."""
    for token in (tokenizer.bos_token_id, tokenizer.eos_token_id):
        if token is not None:
            return int(token)
    raise UsageError(
        "the model cannot write its own calibration text, because its tokenizer has no token that "
        "begins or ends a text; use --calibration TEXT_FILE with --samples 0"
    )


@torch.no_grad()
def draw(model: Any, start: int, count: int, length: int, track: Track) -> torch.Tensor:
    """`count` tokens: documents of `length` from the model's own distribution, end to end."""
    starts = torch.full((-(-count // length), 1), start, device=model.device)
    documents = []
    # The model's own settings would narrow the distribution, and stop at the end of a text.
    own_settings, model.generation_config = model.generation_config, transformers.GenerationConfig()
    try:
        for batch in track(
            starts.split(max(1, min(_BATCH_ROWS, _BATCH_TOKENS // length))), "Sampling"
        ):
            documents.append(
                model.generate(
                    batch,
                    attention_mask=torch.ones_like(batch),
                    do_sample=True,
                    top_k=0,
                    max_new_tokens=length - 1,
                )
            )
    finally:
        model.generation_config = own_settings
    return torch.cat(documents).flatten()[:count].cpu()
