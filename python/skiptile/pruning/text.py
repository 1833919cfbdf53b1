"""Tokenises the texts for calibration and for perplexity."""

from pathlib import Path
from typing import Any

import torch

from .._tools.errors import UsageError


def tokenize(texts: dict[Path, str], tokenizer: Any) -> dict[Path, torch.Tensor]:
    tokens = {}
    for path, text in texts.items():
        tokens[path] = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
        if len(tokens[path]) < 2 or not text.strip():
            raise UsageError(f"{path} is too short: it must hold at least two tokens")
    return tokens
