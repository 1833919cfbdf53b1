"""examples/video_model.py, on its own tiny pipeline and on one loaded from a folder."""

import importlib.util
from pathlib import Path

import pytest
from diffusers_helpers import Recorder
from helpers import on_each_device

Image = pytest.importorskip("PIL.Image")


@pytest.fixture(scope="module")
def example():
    path = Path(__file__).parents[3] / "examples" / "video_model.py"
    spec = importlib.util.spec_from_file_location("video_model", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def printed_difference(capsys):
    return float(capsys.readouterr().out.split()[-1])


@on_each_device
def test_it_runs_with_no_download(example, device, tmp_path, capsys):
    with Recorder() as recorder:
        assert example.main(["--device", device, "--output", str(tmp_path / "videos")]) == 0
    assert recorder.pattern == "d" * 4 + "s" * 12
    assert 0 < printed_difference(capsys) < 0.1
    for name in ("sparse.gif", "dense.gif"):
        with Image.open(tmp_path / "videos" / name) as gif:
            assert (gif.n_frames, gif.size) == (17, (128, 128))


def test_it_loads_a_pipeline_with_a_text_encoder(example, tmp_path, monkeypatch, capsys):
    transformers = pytest.importorskip("transformers")
    pipe, _ = example.tiny_pipeline("cpu", example.torch.float32)
    pieces = [(piece, 0.0) for piece in ("<pad>", "</s>", "<unk>", "▁", "▁fox")]
    config = transformers.UMT5Config(
        vocab_size=len(pieces), d_model=example.TINY_TEXT_DIM, d_ff=8, num_layers=1, num_heads=1
    )
    pipe.register_modules(
        tokenizer=transformers.T5Tokenizer(vocab=pieces, extra_ids=0),
        text_encoder=transformers.UMT5EncoderModel(config),
    )
    pipe.save_pretrained(tmp_path)

    generate = example.generate  # the pipeline's own size is too large for a test
    small = {"num_frames": 9, "height": 128, "width": 128}
    monkeypatch.setattr(
        example, "generate", lambda label, pipe, given: generate(label, pipe, given | small)
    )
    options = ["--model", str(tmp_path), "--device", "cpu", "--steps", "1", "--dense-steps", "0"]
    with Recorder() as recorder:
        assert example.main(options) == 0
    assert recorder.pattern == "ssss"
    assert 0 < printed_difference(capsys) < 0.1


@pytest.mark.parametrize(
    ("options", "message"), [(["--density", "2"], "density"), (["--model", "."], "model_index")]
)
def test_bad_input_gets_an_error(example, tmp_path, monkeypatch, capsys, options, message):
    monkeypatch.chdir(tmp_path)
    assert example.main(["--device", "cpu", *options]) == 2
    assert message in capsys.readouterr().err
