"""examples/long_context.py, on a tiny random Llama that reads characters."""

import importlib.util
import math
import re
import string
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from transformers_helpers import tiny_model


@pytest.fixture(scope="module")
def example():
    path = Path(__file__).parents[3] / "examples" / "long_context.py"
    spec = importlib.util.spec_from_file_location("long_context", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="module")
def tokenizer():
    vocabulary = {character: index for index, character in enumerate(string.printable)}
    characters = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=characters)


@pytest.fixture(scope="module")
def model():
    return tiny_model(vocab_size=len(string.printable))


@pytest.fixture(scope="module")
def options(model, tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    return ["--model", str(folder), "--device", "cpu"]


def test_only_a_budget_below_the_passage_changes_the_perplexity(example, options, capsys):
    assert example.main([*options, "--tokens", "640", "--budgets", "256", "640"]) == 0
    rows = re.findall(r"  (\S.*?) +perplexity +(\S+) +pass keys +\d/8", capsys.readouterr().out)
    perplexity = {name: float(value) for name, value in rows}
    dense = perplexity.pop("dense")
    assert len(perplexity) == 6
    for name, value in perplexity.items():
        assert (abs(value - dense) < 0.015) == name.startswith("640"), name


def test_a_passage_holds_its_answers_in_order_between_the_text(example, tokenizer):
    text = tokenizer("fog " * 200)["input_ids"]
    passage = example.make_passage(tokenizer, text, 640, seed=1)
    between = [token for token, kept in zip(passage.tokens, passage.is_text, strict=True) if kept]
    assert between == text[: len(between)]
    asked = [bytes(prompt + answer) for prompt, answer in passage.questions]
    places = [bytes(passage.tokens).index(question) for question in asked]
    assert places == sorted(set(places))
    assert len(passage.tokens) + max(map(len, asked)) == 640


def test_scores_are_the_models_own_loss_and_greedy_answers(example, model, tokenizer):
    passage = example.make_passage(tokenizer, tokenizer("fog " * 200)["input_ids"], 640, seed=1)
    prompt = passage.questions[2][0]
    greedy = model.generate(torch.tensor([passage.tokens + prompt]), max_new_tokens=6)
    passage.questions[2] = prompt, greedy[0, -6:].tolist()
    score = example.Score()
    assert example.read(model, passage, score) == [index == 2 for index in range(8)]

    tokens = torch.tensor([passage.tokens])
    loss = model(tokens, labels=tokens.where(torch.tensor(passage.is_text), -100)).loss
    assert math.isclose(score.loss / score.tokens, loss, rel_tol=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["--budgets", "300"], "multiple of 64"),
        (["--budgets", "65536"], "topk is 1024"),
        (["--tokens", "100"], "must be at least"),
        (["--passages", "0"], "at least 1"),
        (["--passages", "9999"], "the passages need"),
        (["--text-file", "absent.txt"], "absent.txt"),
        (["--model", "."], "cannot load the model"),
    ],
)
def test_bad_input_gets_an_error(example, options, tmp_path, monkeypatch, capsys, changes, message):
    monkeypatch.chdir(tmp_path)
    assert example.main([*options, *changes]) == 2
    assert message in capsys.readouterr().err
