"""`skiptile prune`: --method sparsegpt, and a model's folder as the output."""

import errno
import json
import os
import re
import shutil
import signal
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from checkpoint_helpers import (
    WORDS,
    as_portable,
    assert_same_tensors,
    in_fp8,
    logits,
    projections,
    pruned_,
    tiny_llama,
)
from helpers import on_each_device
from prune_helpers import OUT, UP, assert_refused, files, prune, write_model, write_text

from skiptile import sparse24
from skiptile.pruning import atomic

SPARSEGPT = ["--method", "sparsegpt"]
CALIBRATED = ["--calibration", "text.txt"]
BRIEFLY = [*SPARSEGPT, *CALIBRATED, "--samples", "0", "--epochs", "1"]


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_text()


def loaded(path, **changes):
    model = tiny_llama(seed=1, **changes)
    sparse24.load(model, path)
    return model


@on_each_device
def test_sparsegpt_keeps_more_than_wanda(device, capsys):
    dense = logits(write_model(tiny_llama(dtype=torch.bfloat16), eos_token=WORDS[1]))
    assert prune(*CALIBRATED, out="wanda.safetensors") == 0
    assert "warning: --method wanda badly hurts" in capsys.readouterr().err
    assert prune(*SPARSEGPT, *CALIBRATED, "--eval", "text.txt", device=device) == 0
    captured = capsys.readouterr()
    assert "warning" not in captured.err
    assert "Sampling: 1/1" in captured.err
    assert "Pruning blocks: 2/2" in captured.err
    assert "14 of 15" in captured.out
    written = safetensors.torch.load_file(OUT)
    assert {tensor.dtype for tensor in written.values()} == {torch.bfloat16, torch.int32}
    ours, wanda = ((logits(loaded(path)) - dense).norm() for path in (OUT, "wanda.safetensors"))
    assert ours < 0.7 * wanda


def test_sparsegpt_needs_no_text_repeats_itself_and_leaves_skipped_layers():
    model = write_model(tiny_llama(), eos_token=WORDS[1])
    options = ["--samples", "70", "--epochs", "1", "--skip", UP, "*.0.*"]
    for out in (OUT, "again.safetensors"):
        assert prune(*SPARSEGPT, *options, out=out) == 0
    assert OUT.read_bytes() == Path("again.safetensors").read_bytes()
    written = safetensors.torch.load_file(OUT)
    assert sum(name.endswith(".meta") for name in written) == 6
    for name, tensor in model.state_dict().items():
        if ".1." not in name or name == f"{UP}.weight":
            assert torch.equal(written[name], tensor)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([*SPARSEGPT, "--samples", "0"], "needs --calibration"),
        ([*SPARSEGPT, "--samples", "-1"], "--samples is -1"),
        ([*SPARSEGPT, "--samples", str(10**12)], "from 0 to"),
        ([*SPARSEGPT, "--epochs", "-1"], "--epochs is -1"),
        (["--epochs", "1"], "--epochs is for --method sparsegpt"),
        ([*SPARSEGPT, "--skip", "*"], "nothing to write"),
        (SPARSEGPT, "no token that begins or ends a text"),
    ],
)
def test_bad_options_are_refused(capsys, options, message):
    write_model(tiny_llama())
    assert_refused(capsys, options, message)


def test_sparsegpt_refuses_weights_that_it_cannot_work_with(capsys):
    model = tiny_llama()
    write_model(model, in_fp8(model.state_dict(), [UP]))
    assert_refused(capsys, SPARSEGPT, f"'{UP}.weight' is fp8")
    model.get_submodule(UP).weight.data[0, 0] = torch.inf
    write_model(model)
    assert_refused(capsys, BRIEFLY, "not finite")


def test_a_folder_generates_without_its_source():
    source = tiny_llama(tie_word_embeddings=True)
    write_model(source, {name: one.detach() for name, one in source.named_parameters()})
    transformers.GenerationConfig(max_new_tokens=5).save_pretrained("model")
    assert prune(*BRIEFLY, "--skip", UP, out="sparse/") == 0
    shutil.rmtree("model")

    model = transformers.AutoModelForCausalLM.from_pretrained("sparse")
    prompt = transformers.AutoTokenizer.from_pretrained("sparse")("fog horn", return_tensors="pt")
    assert prompt["input_ids"].tolist() == [[0, 3]]
    layers = [name for name in projections(model) if name != UP]
    assert all(isinstance(model.get_submodule(name), sparse24.SparseLinear) for name in layers)
    expected = loaded("sparse", tie_word_embeddings=True)
    torch.testing.assert_close(logits(model), logits(expected))
    tokens = model.generate(prompt["input_ids"])
    assert torch.equal(
        tokens, expected.generate(prompt["input_ids"], max_new_tokens=5, eos_token_id=None)
    )
    assert json.loads(Path("sparse/config.json").read_text())["quantization_config"] == {
        "quant_method": "skiptile",
        "version": 1,
        "layers": layers,
        "source": "model",
        "method": "sparsegpt",
    }


def test_an_empty_folder_is_filled_where_it_is(capsys):
    model = write_model(tiny_llama(dtype=torch.bfloat16))
    Path("sparse").mkdir()
    inode = Path("sparse").stat().st_ino
    assert prune("--eval", "text.txt", out="sparse") == 0
    assert "warning: --method magnitude wrecks" in capsys.readouterr().err
    assert Path("sparse").stat().st_ino == inode
    assert json.loads(Path("sparse/config.json").read_text())["dtype"] == "bfloat16"
    assert Path("sparse/generation_config.json").is_file()
    assert_same_tensors(
        safetensors.torch.load_file("sparse/model.safetensors"),
        as_portable(pruned_(model).state_dict(), projections(model)),
    )


def test_a_new_name_without_a_slash_is_one_file(capsys):
    write_model(pruned_(tiny_llama()))
    assert prune("--method", "none", out="sparse") == 0
    assert Path("sparse").is_file()
    (warning,) = re.findall("warning: .*", capsys.readouterr().err)
    assert "name it sparse/" in warning


def test_a_folder_never_replaces_anything(capsys):
    write_model(tiny_llama())
    Path("locked").mkdir(0o555)
    assert_refused(capsys, [], "not empty", out="model/")
    assert_refused(capsys, [], "not empty", out=".")
    assert_refused(capsys, [], "cannot write locked", out="locked")
    assert_refused(capsys, [], "name an empty folder", out="text.txt/")
    assert_refused(capsys, [], "name an empty folder", out="absent/sparse/")
    Path("model/tokenizer.json").write_text("{")
    assert_refused(capsys, [], "tokenizer", out="sparse/")


@pytest.mark.parametrize("exists", [False, True])
def test_a_file_that_arrives_meanwhile_is_kept(exists):
    def chunks():
        Path("sparse").mkdir(exist_ok=True)
        Path("sparse/second").write_text("precious")
        yield b"ours"

    if exists:
        Path("sparse").mkdir()
    with pytest.raises(OSError):
        atomic.write_folder(Path("sparse"), {"first": [b"ours"], "second": chunks()})
    assert set(Path().rglob("*")) == {Path("text.txt"), Path("sparse"), Path("sparse/second")}
    assert Path("sparse/second").read_text() == "precious"


@pytest.mark.parametrize("has_unnamed_files", [True, False])
def test_a_full_disk_leaves_no_folder(monkeypatch, capsys, has_unnamed_files):
    def fail(source, destination):
        raise OSError(errno.ENOSPC, "No space")

    write_model(tiny_llama())
    if not has_unnamed_files:
        monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY)  # how a kernel without them reads it
    monkeypatch.setattr(os, "replace", fail)
    assert_refused(capsys, [], "cannot write sparse: No space", out="sparse/")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_killed_write_leaves_no_folder():
    def chunks():
        yield b"begun"
        signal.raise_signal(signal.SIGKILL)

    try:
        os.close(os.open(".", os.O_TMPFILE | os.O_WRONLY))
    except OSError:
        pytest.skip("this file system has no unnamed files")
    before = files()
    if not (child := os.fork()):  # a new interpreter would spend seconds on imports
        try:
            atomic.write_folder(Path("sparse"), {"first": [b"whole"], "second": chunks()})
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert files() == before
