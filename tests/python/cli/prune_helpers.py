"""The inputs of `skiptile prune`, in the working directory."""

from pathlib import Path

import tokenizers
import transformers
from checkpoint_helpers import WORDS, save

from skiptile import cli

TOKENS = [(index * index // 3) % len(WORDS) for index in range(150)]
OUT = Path("out.safetensors")
UP = "model.layers.1.mlp.up_proj"


def write_text():
    Path("text.txt").write_text(" ".join(WORDS[token] for token in TOKENS), encoding="utf-8")


def write_model(model, state=None, shards=1, **special_tokens):
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token=WORDS[0]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special_tokens)
    wrapped.save_pretrained("model")
    model.config.save_pretrained("model")
    save(Path("model"), state or model.state_dict(), shards)
    return model


def files():
    """A folder is there too, as None."""
    return {path: path.read_bytes() if path.is_file() else None for path in Path().rglob("*")}


def prune(*options, model="model", out=OUT, device="cpu"):
    return cli.main(["prune", model, str(out), "--device", device, *options])


def assert_refused(capsys, options, *mentions, **arguments):
    before = files()
    assert prune(*options, **arguments) == 2
    captured = capsys.readouterr()
    assert captured.out == ""
    line = captured.err.splitlines()[-1]
    assert line.startswith("skiptile prune: ")
    for mention in mentions:
        assert mention in line
    assert files() == before
