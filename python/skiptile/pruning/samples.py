"""Has a model write its own calibration text, which is of every kind that it was trained on."""

from typing import Any

import torch
import transformers

from .._tools.errors import UsageError
from .progress import Track

_LENGTH = 256  # many short documents are more varied than a few long ones, and faster to write
_BATCH = 64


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
def draw(model: Any, start: int, count: int, window: int, track: Track) -> torch.Tensor:
    """`count` tokens: documents from the model's own distribution, end to end."""
    length = min(_LENGTH, window)
    starts = torch.full((-(-count // length), 1), start, device=model.device)
    documents = []
    # The model's own settings would narrow the distribution, and stop at the end of a text.
    own_settings, model.generation_config = model.generation_config, transformers.GenerationConfig()
    try:
        for batch in track(starts.split(_BATCH), "Sampling"):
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
