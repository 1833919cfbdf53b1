"""`skiptile prune`."""

import codecs
import errno
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest
import safetensors.torch
import torch
import transformers
from checkpoint_helpers import (
    FORMATS,
    as_portable,
    assert_same_tensors,
    in_fp8,
    logits,
    projections,
    pruned_,
    tiny_llama,
)
from helpers import on_each_device
from huggingface_hub.errors import EntryNotFoundError
from prune_helpers import OUT, TOKENS, UP, assert_refused, files, prune, write_model, write_text

from skiptile import cli, sparse24
from skiptile.cli.text_file import read_text
from skiptile.pruning import output


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_text()


def assert_written(model):
    expected = as_portable(model.state_dict(), projections(model))
    assert_same_tensors(safetensors.torch.load_file(OUT), expected)


@torch.no_grad()
def perplexity(model, window):
    windows = torch.tensor([TOKENS]).split(window, dim=1)
    total = sum(model(ids, labels=ids).loss * (ids.numel() - 1) for ids in windows)
    return (total / (len(TOKENS) - len(windows))).exp().item()


@torch.no_grad()
def wanda_(model, windows):
    inputs = {model.get_submodule(name): [] for name in projections(model)}
    hooks = [
        layer.register_forward_hook(lambda layer, x, _: inputs[layer].append(x[0][0]))
        for layer in inputs
    ]
    for window in windows:
        model(window)
    for hook, (layer, seen) in zip(hooks, inputs.items(), strict=True):
        hook.remove()
        scores = (layer.weight.abs() * torch.cat(seen).norm(dim=0)).unflatten(1, (-1, 4))
        lowest = scores.topk(2, largest=False).indices
        layer.weight.unflatten(1, (-1, 4)).scatter_(2, lowest, 0)
    return model


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_magnitude_writes_the_portable_format(capsys, dtype):
    model = write_model(tiny_llama(dtype=dtype))
    before = files()
    dense_bytes = sum(tensor.nbytes for tensor in model.state_dict().values())
    assert prune("--method", "magnitude", "--eval", "text.txt") == 0
    assert_written(pruned_(model))
    with safetensors.safe_open(OUT, "pt") as file:
        assert file.metadata()["skiptile.sparse24.version"] == "1"
    assert files() == before | {OUT: OUT.read_bytes()}

    captured = capsys.readouterr()
    written = sum(tensor.nbytes for tensor in safetensors.torch.load_file(OUT).values())
    assert re.search(f"Total +{dense_bytes / 1e3:.2f} kB +{written / 1e3:.2f} kB", captured.out)
    assert "14 of 15" in captured.out
    assert "lm_head (it is the output head)" in captured.out
    assert "Pruning: 15/15" in captured.err


def test_wanda_weighs_each_channel_by_its_inputs():
    model = write_model(tiny_llama())
    assert prune("--method", "wanda", "--calibration", "text.txt") == 0
    assert_written(wanda_(model, torch.tensor([TOKENS]).split(64, dim=1)))
    assert not torch.equal(logits(model), logits(pruned_(tiny_llama())))


@on_each_device
def test_perplexity_is_that_of_the_input_and_the_output(device, capsys):
    model = write_model(tiny_llama())
    options = ["--calibration", "text.txt", "--eval", "text.txt", "--window", "40"]
    assert prune(*options, device=device) == 0
    printed = re.search(r"Perplexity: (\S+) before, (\S+) after", capsys.readouterr().out)
    expected = [perplexity(model, 40)]
    sparse24.load(model, OUT, skip="*")
    expected.append(perplexity(model, 40))
    tolerance = 2e-3 if device == "cpu" else 1e-2  # a GPU runs it in bf16
    assert list(map(float, printed.groups())) == pytest.approx(expected, rel=tolerance)
    assert printed[1] != printed[2]


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("format_name", FORMATS)
def test_none_takes_weights_pruned_elsewhere(format_name, shards):
    model = pruned_(tiny_llama(dtype=torch.bfloat16))
    if format_name == "bitmask":
        sparsity = {"format": "sparse-24-bitmask", "sparsity_structure": "2:4"}
        model.config.quantization_config = {
            "quant_method": "compressed-tensors",
            "sparsity_config": sparsity,
        }
    write_model(model, FORMATS[format_name](model.state_dict(), projections(model)), shards)
    assert prune("--method", "none") == 0
    assert_written(model)


def test_none_leaves_dense_what_is_dense(capsys):
    model = pruned_(tiny_llama())
    torch.nn.init.normal_(model.get_submodule(UP).weight)
    write_model(model)
    assert prune("--method", "none", "--skip", "*.0.self_attn.q_proj") == 0
    written = safetensors.torch.load_file(OUT)
    assert torch.equal(written[f"{UP}.weight"], model.get_submodule(UP).weight)
    assert "model.layers.0.self_attn.q_proj.weight" in written
    assert f"{UP} (its weight is not 2:4)" in capsys.readouterr().out


@pytest.mark.parametrize("options", [["--method", "none"], ["--calibration", "text.txt"]])
def test_fp8_weights_stay_fp8(options):
    model = pruned_(tiny_llama())
    state = in_fp8(model.state_dict(), [UP])
    write_model(model, FORMATS["bitmask"](state, [UP]))
    assert prune(*options, "--eval", "text.txt") == 0
    state[f"{UP}.scale"] = state.pop(f"{UP}.weight_scale")[:, 0]
    assert_same_tensors(safetensors.torch.load_file(OUT), as_portable(state, projections(model)))


def test_a_tied_head_is_written_once():
    model = tiny_llama(tie_word_embeddings=True)
    model.save_pretrained("model")
    assert prune() == 0
    assert "lm_head.weight" not in safetensors.torch.load_file(OUT)
    loaded = tiny_llama(seed=1, tie_word_embeddings=True)
    sparse24.load(loaded, OUT)
    torch.testing.assert_close(logits(loaded), logits(pruned_(model)))


@pytest.mark.parametrize("shards", [1, 2])
def test_a_name_is_fetched(monkeypatch, capsys, shards):
    def download(name, file):
        if name != "someone/tiny":
            raise OSError("no such repository")
        if not Path("model", file).exists():
            raise EntryNotFoundError(file)
        return shutil.copy(Path("model", file), "cache")

    model = write_model(tiny_llama(), shards=shards)
    Path("cache").mkdir()
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert_refused(capsys, [], "modle is not a folder", "no such repository", model="modle")
    assert prune(model="someone/tiny") == 0
    assert_written(pruned_(model))


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (b"", "utf-16-le"),
        (b"", "utf-16-be"),
    ],
)
@pytest.mark.parametrize("content", ["a café\nin the 霧\n", "霧の 港\n", "|---|---|\n|#$% ^&*|\n"])
def test_reads_text_in_any_encoding(mark, encoding, newline, content):
    Path("text.txt").write_bytes(mark + content.replace("\n", newline).encode(encoding))
    assert read_text(Path("text.txt")) == content


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "too short"),
        (b"fog", "too short"),
        ("café au lait".encode("latin-1"), "byte 3"),
        (b"fog on the\0pier.", "NUL"),
        ("fog horn".encode("utf-32"), "neither"),
    ],
)
def test_a_bad_text_is_refused(capsys, content, message):
    write_model(tiny_llama())
    Path("text.txt").write_bytes(content)
    assert_refused(capsys, ["--eval", "text.txt"], "text.txt", message)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--method", "wanda"], "needs --calibration"),
        (["--method", "none", "--calibration", "text.txt"], "is for --method wanda"),
        (["--method", "none"], "not 2:4"),
        (["--eval", "absent.txt"], "absent.txt"),
        (["--window", "1"], "at least 2"),
        (["--window", "65"], "at most 64"),
        (["--skip", "mlp"], "--skip has 'mlp'"),
        (["--skip", "*"], "nothing to write"),
    ],
)
def test_bad_options_are_refused(capsys, options, message):
    write_model(tiny_llama())
    assert_refused(capsys, options, message)


@pytest.mark.parametrize(
    "out",
    [
        "model",
        "model/model.safetensors",
        "model/new",
        "alias/new",
        "blob",
        "text.txt",
        "absent/out",
    ],
)
def test_the_output_never_replaces_an_input(capsys, out):
    write_model(tiny_llama())
    Path("alias").symlink_to("model")
    Path("model/model.safetensors").rename("blob")
    Path("model/model.safetensors").symlink_to("../blob")
    assert_refused(capsys, ["--eval", "text.txt"], f"cannot write {out}", out=out)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (f"{UP}.weight", torch.zeros(44, 36), "[44, 32]"),
        (f"{UP}.weight", torch.zeros(44, 32, dtype=torch.int8), "int8"),
        (f"{UP}.weight", None, "missing"),
        ("model.layers.2.mlp.up_proj.weight", torch.zeros(44, 32), "no place"),
    ],
)
def test_tensors_that_do_not_fit_the_config_are_named(capsys, name, tensor, message):
    model = tiny_llama()
    state = model.state_dict() | {name: tensor}
    write_model(model, {key: value for key, value in state.items() if value is not None})
    assert_refused(capsys, [], "model", f"'{name}'", message)


def test_a_damaged_folder_is_refused(capsys):
    write_model(tiny_llama())
    assert_refused(capsys, [], "is a file", model="model/model.safetensors")
    Path("model/tokenizer.json").write_text("{")
    assert_refused(capsys, ["--eval", "text.txt"], "tokenizer")
    weights = Path("model/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-1])
    assert_refused(capsys, [], str(weights), "is truncated")
    weights.rename("model/pytorch_model.bin")
    assert_refused(capsys, [], "pickles")
    config = Path("model/config.json")
    config.write_text(json.dumps({"model_type": "vit"}))
    assert_refused(capsys, [], "not a causal language model")
    config.write_text("{")
    assert_refused(capsys, [], "cannot read model/config.json")
    config.unlink()
    assert_refused(capsys, [], "model/config.json is missing")


def test_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setattr(cli, "HAS_TORCH", False)
    assert_refused(capsys, [], "pip install torch transformers")


@pytest.mark.parametrize("has_unnamed_files", [True, False])
@pytest.mark.parametrize(
    ("failure", "status"), [(KeyboardInterrupt(), 130), (OSError(errno.ENOSPC, "No space"), 2)]
)
def test_a_failed_write_keeps_the_old_file(monkeypatch, has_unnamed_files, failure, status):
    def fail(descriptor):
        raise failure

    model = write_model(tiny_llama())
    OUT.write_bytes(b"old")
    before = files()
    if not has_unnamed_files:
        monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY)  # how a kernel without them reads it
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail)
        assert prune() == status
    assert files() == before
    assert prune() == 0
    assert files().keys() == before.keys()
    assert_written(pruned_(model))


def test_the_output_is_what_safetensors_reads():
    dtypes = torch.bool, torch.uint8, torch.int64, torch.float8_e4m3fn, torch.half, torch.complex64
    tensors = {str(dtype): torch.arange(15).view(3, 5).to(dtype) for dtype in dtypes}
    tensors |= {"scalar": torch.tensor(2.0), "empty": torch.ones(0, 3)}
    output.write(OUT, tensors, lambda items, label: items)
    assert_same_tensors(safetensors.torch.load_file(OUT), tensors)


def test_a_killed_write_leaves_nothing():
    try:
        os.close(os.open(".", os.O_TMPFILE | os.O_WRONLY))
    except OSError:
        pytest.skip("this file system has no unnamed files")
    script = """
import os, pathlib, signal, torch
from skiptile.pruning import output
os.fsync = lambda descriptor: signal.raise_signal(signal.SIGKILL)
output.write(pathlib.Path("out.safetensors"), {"bias": torch.ones(4)}, lambda items, label: items)
"""
    before = files()
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert files() == before


@torch.no_grad()
def test_smollm2_gives_the_same_logits_sparse_as_dense():
    name = "HuggingFaceTB/SmolLM2-135M"
    try:
        dense = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, use_safetensors=True
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip(f"cannot fetch {name}")
    story = (
        "The lighthouse keeper wound the clock at dusk, trimmed the wick and wrote the weather in "
        "his book. Nothing had happened for eleven days, which was how he liked it. On the twelfth "
        "a rowing boat came round the point with a goat standing in the bow."
    )
    Path("text.txt").write_text(story)
    assert prune("--method", "wanda", "--calibration", "text.txt", model=name) == 0
    sparse = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    assert len(sparse24.load(sparse, OUT).converted) == 7 * 30

    tokens = torch.tensor([tokenizer(story)["input_ids"]])
    unpruned = dense(tokens).logits
    written = safetensors.torch.load_file(OUT)
    for layer in projections(dense):
        sparse24.mask_(dense.get_submodule(layer).weight, written[f"{layer}.meta"])
    expected = dense(tokens).logits
    torch.testing.assert_close(sparse(tokens).logits, expected, rtol=0, atol=2e-3)
    assert (expected - unpruned).abs().max() > 1


def test_a_write_protected_output_is_kept(capsys):
    write_model(tiny_llama())
    OUT.write_text("precious")
    OUT.chmod(0o444)
    assert_refused(capsys, [], str(OUT), "write-protected")
