"""Run a language model on long passages with sparse attention, and plot what it gains and loses.

    python examples/long_context.py
    python examples/long_context.py --text-file book.txt --tokens 8192 --densities 0.15 0.25 0.5

Each passage is running text with eight labelled pass keys planted at even steps. The model reads it
once, which gives the perplexity of the text between them. It then generates each pass key from its
cache, and must get all five digits right. Adaptive attention runs with its defaults, and with each
of --densities and --keys. Each of --budgets is spent in three ways: on top-k blocks, on a local
window, and on a window with the first block. With --precision, adaptive attention reads the passage
in 8 bits, and one more setting does so with no sparsity.
Needs `pip install "skiptile[examples]"`.
"""

import argparse
import json
import math
import random
import statistics
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from matplotlib.figure import Figure

from skiptile import topk
from skiptile.cli.errors import UsageError
from skiptile.cli.text_file import read_text
from skiptile.integrations.transformers import (
    disable,
    enable_adaptive_attention,
    enable_topk,
    report,
)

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
PANELS = {
    "perplexity": "Perplexity",
    "pass_keys_found": "Pass keys found",
    "prompt_ms": "Time to read a passage (ms)",
    "new_token_ms": "Time for each new token (ms)",
}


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
    densities: list[float] = field(default_factory=list)
    prompt_seconds: list[float] = field(default_factory=list)
    new_token_seconds: list[float] = field(default_factory=list)

    def figures(self) -> dict[str, float]:
        return {
            "density": statistics.mean(self.densities),
            "perplexity": math.exp(self.loss / self.tokens),
            "pass_keys_found": self.found,
            "pass_keys_asked": self.asked,
            "prompt_ms": 1000 * statistics.median(self.prompt_seconds),
            "new_token_ms": 1000 * statistics.median(self.new_token_seconds),
        }

    def __str__(self) -> str:
        return (
            "perplexity {perplexity:8.2f}   pass keys {pass_keys_found:2}/{pass_keys_asked}   "
            "density {density:.2f}   {prompt_ms:7.1f} ms + {new_token_ms:.1f} a token"
        ).format_map(self.figures())


@dataclass
class Setting:
    """With neither `adaptive` nor `blocks`, it is the stock model."""

    name: str
    method: str  # its settings share a line in the plot
    adaptive: dict[str, Any] | None = None
    blocks: topk.Config | None = None

    def apply(self, model: Any) -> None:
        if self.adaptive is not None:
            enable_adaptive_attention(model, **self.adaptive)
        elif self.blocks is not None:
            enable_topk(model, self.blocks)
        else:
            disable(model)

    def density(self, model: Any, tokens: int) -> float:
        """The share of the causal pairs that the passage just read had computed."""
        if self.adaptive is not None:
            return statistics.mean(row.density for row in report(model))
        seen = tokens if self.blocks is None else min(self.blocks.topk * BLOCK, tokens)
        return 1 - (1 - seen / tokens) ** 2


def settings(options: argparse.Namespace) -> list[Setting]:
    """A window is a top-k choice in which every block is forced, so it sees as many keys."""
    every, rounding = [Setting("dense", "dense")], {"precision": options.precision}
    if options.precision:
        name = f"dense {options.precision}"
        every.append(Setting(name, name, {"density": 1, "keys": options.tokens, **rounding}))
    every.append(Setting("adaptive defaults", "adaptive defaults", rounding))
    for keys in options.keys:
        for density in options.densities:
            name, method = f"adaptive {density}, {keys} keys", f"adaptive, {keys} keys"
            every.append(Setting(name, method, {"density": density, "keys": keys, **rounding}))
    for budget in options.budgets:
        if budget % BLOCK or budget < 4 * BLOCK:
            raise UsageError(f"a budget is {budget}, but must be a multiple of 64 from 256")
        blocks = budget // BLOCK
        for method, first, local in (
            ("top-k", 1, blocks // 4),
            ("window", 0, blocks),
            ("window + first block", 1, blocks - 1),
        ):
            config = topk.Config(block=BLOCK, topk=blocks, init_blocks=first, local_blocks=local)
            every.append(Setting(f"{budget} {method}", method, blocks=config))
    return every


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


def clock(model: Any) -> float:
    if model.device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


@torch.inference_mode()
def read(model: Any, passage: Passage, score: Score) -> list[bool]:
    """Add to `score`, and return which keys were found."""
    tokens = torch.tensor(passage.tokens, device=model.device)
    if model.device.type == "cuda" and not score.tokens:
        model.base_model(tokens[None])  # a GPU's first pass loads its kernels
    cache, start = transformers.DynamicCache(), clock(model)
    hidden = model.base_model(tokens[None], past_key_values=cache).last_hidden_state[0]
    score.prompt_seconds.append(clock(model) - start)
    scored = torch.tensor(passage.is_text[1:], device=model.device).nonzero()[:, 0]
    for rows in scored.split(LOGIT_ROWS):
        logits = model.get_output_embeddings()(hidden[rows]).float()
        loss = torch.nn.functional.cross_entropy(logits, tokens[rows + 1], reduction="sum")
        score.loss += loss.item()
    score.tokens += len(scored)

    found = []
    for prompt, answer in passage.questions:
        asked = torch.cat([tokens, tokens.new_tensor(prompt)])[None]
        start = clock(model)
        said = model.generate(
            asked,
            attention_mask=torch.ones_like(asked),
            past_key_values=cache,
            max_new_tokens=len(answer),
            do_sample=False,
            repetition_penalty=1.0,  # an answer is a repetition
            pad_token_id=0,
        )[0, asked.shape[1] :]
        score.new_token_seconds.append((clock(model) - start) / len(said))
        found.append(said.tolist() == answer)
        cache.crop(len(tokens) - cache.get_seq_length())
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


def plot(results: Sequence[dict[str, Any]], title: str) -> Figure:
    figure = Figure(figsize=(10, 7), layout="constrained")
    figure.suptitle(title)
    dense, *sparse = results
    for axes, (name, label) in zip(figure.subplots(2, 2).flat, PANELS.items(), strict=True):
        axes.axhline(dense[name], color="black", linestyle="--", linewidth=1, label="dense")
        for method in dict.fromkeys(each["method"] for each in sparse):
            points = [(each["density"], each[name]) for each in sparse if each["method"] == method]
            axes.plot(*zip(*sorted(points), strict=True), marker="o", label=method)
        axes.set(xlabel="Share of the passage's pairs computed", ylabel=label, xlim=(0, 1.05))
        if name == "perplexity":
            axes.set_yscale("log")  # a window's can be many times the others'
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter("{x:g}")
            axes.legend()
        else:
            axes.set_ylim(0, 1.1 * max(1, *(each[name] for each in results)))
    return figure


def run(options: argparse.Namespace) -> None:
    if options.passages < 1:
        raise UsageError(f"--passages is {options.passages}, but must be at least 1")
    every = settings(options)
    text = text_of(options.text_file)
    model, tokenizer = load(options.model, options.device)
    try:
        for setting in every:
            setting.apply(model)  # a refusal should not wait for the dense pass
        options.output.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        raise UsageError(error) from None
    ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    share = len(ids) // options.passages
    if share < options.tokens:
        needed = options.passages * options.tokens
        raise UsageError(f"the text has {len(ids)} tokens, but the passages need {needed}")

    scores = [Score() for _ in every]
    for index in range(options.passages):
        start = index * share + (share - options.tokens) // 2  # the middle of its share
        passage = make_passage(tokenizer, ids[start:], options.tokens, seed=index)
        print(f"Totals after passage {index + 1}; + marks its keys found, from first to last")
        for setting, score in zip(every, scores, strict=True):
            setting.apply(model)
            marks = "".join("+" if found else "." for found in read(model, passage, score))
            score.densities.append(setting.density(model, len(passage.tokens)))
            print(f"  {setting.name:28}{score}   {marks}", flush=True)

    results: list[dict[str, Any]] = [
        {"name": setting.name, "method": setting.method, **score.figures()}
        for setting, score in zip(every, scores, strict=True)
    ]
    names = "model", "tokens", "passages", "device", "precision"
    inputs = {name: getattr(options, name) for name in names}
    document = {**inputs, "results": results}
    (options.output / "results.json").write_text(json.dumps(document, indent=1))
    title = f"{options.model}, {options.passages} x {options.tokens:,} tokens, on {options.device}"
    plot(results, title).savefig(options.output / "against_budget.png", dpi=110)
    print(f"The plot and its figures are in {options.output}")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL, help="a name or a folder (%(default)s)")
    add("--text-file", type=Path, metavar="FILE", help="a text (skiptile's docs)")
    add("--tokens", type=int, default=4096, help="in a passage (%(default)s)")
    add("--passages", type=int, default=1, help="how many (%(default)s)")
    add("--densities", type=float, nargs="*", default=[0.25], help="of adaptive attention (0.25)")
    add("--keys", type=int, nargs="+", default=[512], help="that it gives a new token (512)")
    add("--precision", choices=["int8"], help="in which it reads a passage (the model's)")
    add("--budgets", type=int, nargs="*", default=[512], help="top-k's keys, or none (512)")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    add("--device", choices=["cpu", "cuda"], default=device, help="(%(default)s)")
    add("--output", type=Path, default="long_context", help="a folder (%(default)s)")
    try:
        run(parser.parse_args(arguments))
    except UsageError as error:
        print(f"long_context: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
