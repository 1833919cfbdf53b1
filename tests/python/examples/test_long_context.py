"""examples/long_context.py, on a tiny random Llama that reads characters."""

import importlib.util
import json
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
    return ["--model", str(folder), "--device", "cpu", "--output", str(folder / "out")]


def test_only_a_budget_below_the_passage_changes_the_perplexity(example, options, capsys):
    assert (
        example.main([*options, "--tokens", "640", "--budgets", "256", "640", "--densities"]) == 0
    )
    rows = re.findall(r"  (\S.*?) +perplexity +(\S+) +pass keys +\d/8", capsys.readouterr().out)
    perplexity = {name: float(value) for name, value in rows}
    dense = perplexity.pop("dense")
    assert abs(perplexity.pop("adaptive defaults") - dense) < 0.015
    assert len(perplexity) == 6
    for name, value in perplexity.items():
        assert (abs(value - dense) < 0.015) == name.startswith("640"), name


def test_adaptive_attention_is_measured_and_plotted_beside_dense(example, options, tmp_path):
    changes = ["--tokens", "2200", "--densities", "0.4", "--budgets", "--output", str(tmp_path)]
    assert example.main([*options, *changes]) == 0
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    dense, defaults, sparse = results
    assert [each["density"] for each in results] == pytest.approx([1, 1, 0.4], abs=0.03)
    assert defaults["perplexity"] == pytest.approx(dense["perplexity"], rel=1e-4)
    assert sparse["perplexity"] != pytest.approx(dense["perplexity"], rel=1e-4)
    assert (tmp_path / "against_budget.png").read_bytes().startswith(b"\x89PNG")
    for axes, name in zip(example.plot(results, "").axes, example.PANELS, strict=True):
        assert [line.get_ydata()[0] for line in axes.lines] == [each[name] for each in results]


def test_8_bits_are_measured_alone(example, options, tmp_path):
    changes = ["--tokens", "2200", "--densities", "--budgets", "--precision", "int8"]
    assert example.main([*options, *changes, "--output", str(tmp_path)]) == 0
    dense, *others = json.loads((tmp_path / "results.json").read_text())["results"]
    moved = max(abs(each["perplexity"] / dense["perplexity"] - 1) for each in others)
    assert 0 < moved < 0.01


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
        (["--densities", "2"], "density is 2.0"),
        (["--keys", "0"], "keys is 0"),
        (["--output", __file__], "File exists"),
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
