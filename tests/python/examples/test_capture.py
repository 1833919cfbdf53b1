"""examples/capture.py, on a tiny random Llama."""

import codecs
import importlib.util
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")
safetensors_torch = pytest.importorskip("safetensors.torch")

WORDS = ["fog", "ferry", "pier", "horn", "café"]
TEXT = " ".join(WORDS[(index * index) % len(WORDS)] for index in range(40))
HEADS, KV_HEADS, HEAD_DIM = 4, 2, 16


@pytest.fixture(scope="module")
def capture():
    path = Path(__file__).parents[3] / "examples" / "capture.py"
    spec = importlib.util.spec_from_file_location("capture", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=HEADS * HEAD_DIM,
        intermediate_size=32,
        num_hidden_layers=3,
        num_attention_heads=HEADS,
        num_key_value_heads=KV_HEADS,
        initializer_range=0.2,
    )
    return transformers.LlamaModel(config).eval()


@pytest.fixture(scope="module")
def model_folder(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token=WORDS[0]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    model.save_pretrained(folder)
    return str(folder)


@torch.no_grad()
def attention_inputs(model, token_ids, layer):
    """q, k and v worked out from the hidden states of an ordinary forward pass."""
    hidden = model(torch.tensor([token_ids]), output_hidden_states=True).hidden_states[layer]
    block = model.layers[layer]
    x = block.input_layernorm(hidden)[0]
    cos, sin = model.rotary_emb(hidden, torch.arange(len(token_ids))[None])

    def project(name):
        return getattr(block.self_attn, f"{name}_proj")(x).unflatten(1, (-1, HEAD_DIM))

    def rotate(heads):
        first, second = heads.chunk(2, dim=-1)
        return heads * cos[0, :, None] + torch.cat([-second, first], dim=-1) * sin[0, :, None]

    return {"q": rotate(project("q")), "k": rotate(project("k")), "v": project("v")}


@pytest.mark.parametrize("layer", [0, 2])
def test_saves_what_attention_receives(capture, model, model_folder, tmp_path, layer):
    path = tmp_path / "layer.safetensors"
    options = ["--model", model_folder, "--text", TEXT, "--layer", str(layer), "--tokens", "24"]
    assert capture.main([str(path), *options]) == 0

    expected = attention_inputs(model, [WORDS.index(word) for word in TEXT.split()[:24]], layer)
    expected["weight"] = model.layers[layer].self_attn.q_proj.weight.detach()
    saved = safetensors_torch.load_file(path)
    assert saved["q"].shape == (24, HEADS, HEAD_DIM)
    torch.testing.assert_close(saved, {name: x.bfloat16() for name, x in expected.items()})
    assert list(tmp_path.iterdir()) == [path]


def test_the_demo_passes_on_a_capture(capture, model_folder, tmp_path):
    from skiptile.cli import main

    path = str(tmp_path / "layer.safetensors")
    assert capture.main([path, "--model", model_folder]) == 0
    assert main(["demo", "--tensors", path]) == 0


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
def test_reads_text_in_any_encoding(capture, tmp_path, mark, encoding):
    path = tmp_path / "text.txt"
    path.write_bytes(mark + "a café\r\nin the fog\r\n".encode(encoding))
    assert capture.read_text(path) == "a café\nin the fog\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--layer", "3"], "layers 0 to 2"),
        (["--tokens", "0"], "at least 1"),
        (["--text", " "], "empty"),
        (["--text-file", "absent.txt"], "absent.txt"),
        (["--text-file", "latin1.txt"], "latin1.txt is neither"),
        (["--model", "."], "cannot load the model"),
    ],
)
def test_bad_input_gets_an_error_and_no_file(
    capture, model_folder, tmp_path, monkeypatch, capsys, options, message
):
    monkeypatch.chdir(tmp_path)
    Path("latin1.txt").write_bytes("café au lait".encode("latin-1"))
    assert capture.main(["out.safetensors", "--model", model_folder, *options]) == 2
    assert message in capsys.readouterr().err
    assert not Path("out.safetensors").exists()


def test_an_interrupted_write_keeps_the_old_file(capture, tmp_path, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    path = tmp_path / "layer.safetensors"
    path.write_bytes(b"old")
    monkeypatch.setattr(capture.os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        capture.save({"q": torch.ones(4)}, path, {})
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]
