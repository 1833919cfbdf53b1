"""The benchmark's cases for generate(), on a tiny Llama."""

import pytest
import torch
from transformers_helpers import tiny_model

from skiptile import adaptive, bench, sparse24
from skiptile.bench import generation, language_model, sparse24_model


@pytest.fixture
def calls(monkeypatch):
    """The length of the queries and the options, for each call of adaptive attention."""
    seen = {"attention": [], "_decode": []}

    def spy(name, function):
        def call(q, *arguments, **options):
            seen[name].append((q.shape[1], options))
            return function(q, *arguments, **options)

        return call

    for name in seen:
        monkeypatch.setattr(adaptive, name, spy(name, getattr(adaptive, name)))
    return seen


def test_only_skiptile_reads_the_prompt_at_the_density(calls):
    workload = language_model.first_token(tiny_model(num_hidden_layers=1), 2100, 0.5)
    assert workload.run().shape == workload.baselines["stock"]().shape == (1, 1)
    assert [(queries, options["density"]) for queries, options in calls["attention"]] == [
        (2100, 0.5)
    ]


@pytest.mark.parametrize("compiled", [False, True])
def test_each_run_generates_the_same_tokens_from_one_prefill(compiled, calls, monkeypatch):
    """On the CPU, generate() keeps the static cache of a compiled case but compiles nothing."""
    monkeypatch.setattr(generation, "NEW_TOKENS", 4)
    stock = tiny_model(num_hidden_layers=1)
    workload = language_model.new_tokens(stock, 2100, 0.5, compiled=compiled)
    assert list(workload.baselines) == ["stock eager", "stock compiled"][: 1 + compiled]
    for call in (workload.run, *workload.baselines.values()):
        first = call()
        assert first.shape == (1, workload.calls)
        assert torch.equal(call(), first)
    assert len(calls["attention"]) == 1
    assert [queries for queries, _ in calls["_decode"]] == [1] * 8


def test_the_sparse_model_and_its_dense_twin_generate_alike(monkeypatch):
    monkeypatch.setattr(generation, "NEW_TOKENS", 4)
    dense = tiny_model(num_hidden_layers=1)
    model = sparse24_model.converted(dense)
    counts = [
        sum(isinstance(layer, sparse24.SparseLinear) for layer in each.modules())
        for each in (model, dense)
    ]
    assert counts == [7, 0]
    workload = generation.new_tokens(model, dense, 9)
    assert torch.equal(workload.run(), workload.baselines["stock eager"]())


def test_the_cases_are_for_gpus():
    assert not list(sparse24_model.cases("cpu"))
    assert not list(language_model.cases("cpu"))
    operations = [case.operation for case in bench.select("cuda", ["generate()"])]
    assert (operations.count("adaptive.attention"), operations.count("adaptive.decode")) == (5, 7)
