"""Run a language model on long passages with top-k attention, and measure what that costs it.

    python examples/long_context.py
    python examples/long_context.py --text-file book.txt --tokens 8192 --budgets 512 1024 2048

Each passage is running text with eight labelled pass keys planted at even steps. The model reads it
once, which gives the perplexity of the text between them. It is then asked for each pass key from
its cache, and must get all five digits right. Each budget is spent in three ways: on top-k blocks,
on a local window, and on a window with the first block.
Needs PyTorch and transformers.
"""

import argparse
import math
import random
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from skiptile import topk
from skiptile.cli.errors import UsageError
from skiptile.cli.text_file import read_text
from skiptile.integrations.transformers import disable, enable_topk

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"
# They share no word: a small model confuses keys with similar labels, even with dense attention.
LABELS = [
    "Garden gate code",
    "Kitchen safe combination",
    "Cellar password",
    "Library card number",
    "Tower entry PIN",
    "Stable lock digits",
    "Chapel secret",
    "Attic pass key",
]
BLOCK = 64
LOGIT_ROWS = 512  # at once; a whole passage's logits would take gigabytes


@dataclass
class Passage:
    tokens: list[int]
    is_text: list[bool]
    questions: list[tuple[list[int], list[int]]]  # the prompt and the answer, by depth


@dataclass
class Score:
    loss: float = 0.0
    tokens: int = 0
    found: int = 0
    asked: int = 0

    def __str__(self) -> str:
        perplexity = math.exp(self.loss / self.tokens)
        return f"perplexity {perplexity:8.2f}   pass keys {self.found:2}/{self.asked}"


def settings(budgets: Sequence[int]) -> dict[str, topk.Config | None]:
    """A window is a top-k choice in which every block is forced, so it sees as many keys."""
    configs: dict[str, topk.Config | None] = {"dense": None}
    for budget in budgets:
        if budget % BLOCK or budget < 4 * BLOCK:
            raise UsageError(f"a budget is {budget}, but must be a multiple of 64 from 256")
        blocks = budget // BLOCK
        for name, first, local in (
            ("top-k", 1, blocks // 4),
            ("window", 0, blocks),
            ("window + first block", 1, blocks - 1),
        ):
            configs[f"{budget} {name}"] = topk.Config(
                block=BLOCK, topk=blocks, init_blocks=first, local_blocks=local
            )
    return configs


def make_passage(tokenizer: Any, text: Sequence[int], length: int, seed: int) -> Passage:
    """`length` tokens with the longest question, so that none lies beyond the model's context."""

    def encode(words: str) -> list[int]:
        return list(tokenizer(words, add_special_tokens=False)["input_ids"])

    generator = random.Random(seed)
    notes, questions = [], []
    for label in generator.sample(LABELS, len(LABELS)):
        key = generator.randrange(10_000, 100_000)
        notes.append(encode(f"\n\n{label}: {key}. Remember it.\n\n"))
        prompt = encode(f"\n\n{label}:")
        questions.append((prompt, encode(f"\n\n{label}: {key}")[len(prompt) :]))
    reserved = sum(map(len, notes)) + max(len(prompt + answer) for prompt, answer in questions)
    room = length - reserved
    if room < 2 * len(notes):
        raise UsageError(f"--tokens is {length}, but must be at least {reserved + 2 * len(notes)}")

    tokens, is_text = list(text[:room]), [True] * room
    for index, note in reversed(list(enumerate(notes))):
        at = room * (2 * index + 1) // (2 * len(notes))
        tokens[at:at], is_text[at:at] = note, [False] * len(note)
    return Passage(tokens, is_text, questions)


@torch.inference_mode()
def read(model: Any, passage: Passage, score: Score) -> list[bool]:
    """Add to `score`, and return which keys were found."""
    tokens = torch.tensor(passage.tokens, device=model.device)
    cache = transformers.DynamicCache()
    hidden = model.base_model(tokens[None], past_key_values=cache).last_hidden_state[0]
    scored = torch.tensor(passage.is_text[1:], device=model.device).nonzero()[:, 0]
    for rows in scored.split(LOGIT_ROWS):
        logits = model.get_output_embeddings()(hidden[rows]).float()
        loss = torch.nn.functional.cross_entropy(logits, tokens[rows + 1], reduction="sum")
        score.loss += loss.item()
    score.tokens += len(scored)

    found = []
    for prompt, answer in passage.questions:
        # Greedy decoding gives the answer exactly if each of its tokens is the likeliest in turn.
        asked = torch.tensor([prompt + answer[:-1]], device=model.device)
        logits = model(asked, past_key_values=cache, logits_to_keep=len(answer)).logits
        found.append(logits[0].argmax(-1).tolist() == answer)
        cache.crop(-asked.shape[1])
    score.found += sum(found)
    score.asked += len(found)
    return found


def load(name: str, device: str) -> tuple[Any, Any]:
    """The model and its tokenizer."""
    if device == "cuda" and not torch.cuda.is_available():
        raise UsageError("--device is cuda, but PyTorch sees no GPU")
    # Most CPUs multiply bf16 matrices many times more slowly than fp32 ones.
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    try:
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, use_safetensors=True
        )
        return model.to(device), transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(f"cannot load the model {name}: {reason}") from None


def text_of(path: Path | None) -> str:
    paths = [path] if path else sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
    return "\n".join(map(read_text, paths))


def run(options: argparse.Namespace) -> None:
    if options.passages < 1:
        raise UsageError(f"--passages is {options.passages}, but must be at least 1")
    configs = settings(options.budgets)
    text = text_of(options.text_file)
    model, tokenizer = load(options.model, options.device)
    try:
        for sparse in filter(None, configs.values()):
            enable_topk(model, sparse)  # a refusal should not wait for the dense pass
    except ValueError as error:
        raise UsageError(error) from None
    ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    share = len(ids) // options.passages
    if share < options.tokens:
        needed = options.passages * options.tokens
        raise UsageError(f"the text has {len(ids)} tokens, but the passages need {needed}")

    scores = {name: Score() for name in configs}
    for index in range(options.passages):
        start = index * share + (share - options.tokens) // 2  # the middle of its share
        passage = make_passage(tokenizer, ids[start:], options.tokens, seed=index)
        print(f"Totals after passage {index + 1}; + marks its keys found, from first to last")
        for name, config in configs.items():
            if config is None:
                disable(model)
            else:
                enable_topk(model, config)
            marks = "".join("+" if found else "." for found in read(model, passage, scores[name]))
            print(f"  {name:28}{scores[name]}   {marks}", flush=True)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a name or a folder (%(default)s)")
    parser.add_argument("--text-file", type=Path, metavar="FILE", help="a text (skiptile's docs)")
    parser.add_argument("--tokens", type=int, default=1024, help="in a passage (%(default)s)")
    parser.add_argument("--passages", type=int, default=1, help="how many (%(default)s)")
    parser.add_argument(
        "--budgets", type=int, nargs="+", default=[512], help="keys that a query sees (512)"
    )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=device, help="(%(default)s)")
    try:
        run(parser.parse_args(arguments))
    except UsageError as error:
        print(f"long_context: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
