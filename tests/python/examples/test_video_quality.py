"""examples/video_quality.py, on a tiny V-JEPA 2 with random weights and a clip that it is given."""

import importlib.util
import json
import wave
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from skiptile import reference, video

av = pytest.importorskip("av")

CLIP_FRAMES = 16
SMALL = ["--frames", "8", "--size", "96", "--dtype", "float32"]  # 2,304 tokens


@pytest.fixture(scope="module")
def example():
    path = Path(__file__).parents[3] / "examples" / "video_quality.py"
    spec = importlib.util.spec_from_file_location("video_quality", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    torch.manual_seed(0)
    config = transformers.VJEPA2Config(
        patch_size=4,
        hidden_size=64,
        num_attention_heads=2,
        num_hidden_layers=3,
        pred_hidden_size=12,
        pred_num_attention_heads=1,
        pred_num_hidden_layers=1,
        initializer_range=0.15,  # attention is then far from uniform
    )
    folder = tmp_path_factory.mktemp("model")
    transformers.VJEPA2Model(config).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """Lossless. Red is ten times the frame's number, and the other colours are noise."""
    pixels = np.random.default_rng(0).integers(0, 256, (CLIP_FRAMES, 24, 32, 3), np.uint8)
    pixels[..., 0] = 10 * np.arange(CLIP_FRAMES)[:, None, None]
    path = tmp_path_factory.mktemp("clip") / "clip.mov"
    with av.open(str(path), "w") as container:
        stream = container.add_stream("png", rate=8, width=32, height=24, pix_fmt="rgb24")
        for picture in pixels:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
        container.mux(stream.encode())
    return path


@pytest.fixture
def run(example, model, clip, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *options, clip=clip: example.main([str(clip), "--model", model, *SMALL, *options])


def written_methods():
    methods = json.loads(Path("video_quality/results.json").read_text())["methods"]
    return {(method["family"], method["setting"]): method for method in methods}


def test_at_density_1_only_8_bits_move_a_layer(run):
    assert run("--layers", "1", "--densities", "1", "--tolerances", "--precision", "int8") == 0
    for method in written_methods().values():
        assert 0.001 < method["layers"][0]["error"] < 0.05


def test_frames_are_picked_resized_and_normalised(example, clip):
    pixels = example.read_clip(clip, frames=4, stride=5, size=16)
    assert pixels.shape == (1, 4, 3, 16, 16)
    red = (torch.tensor([0, 50, 100, 150]) / 255 - 0.485) / 0.229
    torch.testing.assert_close(pixels[0, :, 0], red[:, None, None].expand(4, 16, 16))


def test_the_exact_pass_is_the_stock_model(example, model, clip):
    pixels = example.read_clip(clip, frames=4, stride=1, size=32)
    stock = transformers.AutoModel.from_pretrained(model, crop_size=32)
    encoder = example.load_encoder(model, 32, None)
    features = example.encode(encoder, pixels, torch.float32, example.attention.dense)
    torch.testing.assert_close(features, stock.get_vision_features(pixels), rtol=0, atol=1e-3)


@pytest.mark.parametrize("density", [0.25, 0.6, 1])
def test_the_bands_density_is_that_of_its_mask(example, density):
    layout = video.Layout(5, 200)
    _, covered, _ = example.band_method(layout, density).attend(*torch.randn(3, 1, 1000, 1, 8))
    mask = reference.video.mask(
        layout, temporal=False, half_width=video.half_width(layout, density)
    )
    assert covered == pytest.approx(mask.mean())


def test_layers_are_judged_on_exact_inputs_and_features_on_the_sparse_models_own(example):
    def three_layers(attend):
        x = torch.ones(1, 4, 1, 8)
        for _ in range(3):
            x = attend(x, x, x)
        return x

    method = example.Method(example.BAND, 0.5, lambda q, k, v: (1.1 * v, 0.4, None))
    (result,) = example.measure(three_layers, [method])
    assert result.errors == pytest.approx([0.1] * 3, rel=1e-4)
    assert result.feature_error == pytest.approx(1.1**3 - 1, rel=1e-4)


def test_the_plot_shows_each_error_against_the_speed_up(example):
    layers = [example.Layer(0.1, 0.2, None, 1, 6), example.Layer(0.3, 0.2, None, 3, 6)]
    figure = example.plot([example.Result(example.BAND, 0.2, layers, 0.5)], "title")
    points = [axes.lines[0].get_xydata().tolist() for axes in figure.axes]
    assert points == [[[3, 0.2]], [[3, 0.5]], [[0, 0.1], [1, 0.3]]]


def test_it_measures_both_families(run, capsys):
    assert run("--layers", "2", "--densities", "1", "0.25", "--tolerances", "0.1") == 0
    methods, printed = written_methods(), capsys.readouterr().out
    assert "2,304 tokens, 2 layers" in printed
    assert len(methods) == 5
    for (family, setting), method in methods.items():
        errors = [layer["error"] for layer in method["layers"]]
        densities = [layer["density"] for layer in method["layers"]]
        if setting == 0.25:
            assert min(*errors, method["feature_error"]) > 0.01
            assert densities == pytest.approx([0.25] * 2, abs=0.05)
        else:  # a tolerance leaves so few tokens exact
            assert max(*errors, method["feature_error"]) < 1e-4
            assert densities == [1, 1]
        (row,) = [
            line for line in printed.splitlines() if line.startswith(f"{family} {setting:g} ")
        ]
        figures = np.mean(errors), max(errors), method["feature_error"]
        assert row.split()[-3:] == [f"{figure:.3f}" for figure in figures]
    assert Path("video_quality/error_against_speed.png").read_bytes().startswith(b"\x89PNG")


def test_it_runs_in_bfloat16_with_no_tolerance(run):
    assert run("--dtype", "bfloat16", "--layers", "1", "--densities", "0.25", "--tolerances") == 0
    assert [0.01 < method["feature_error"] < 1 for method in written_methods().values()] == [
        True
    ] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--frames", "10"], "has 8 frames at --stride 2"),
        (["--frames", "3"], "--frames is 3, but must be a multiple of 2"),
        (["--size", "30"], "--size is 30, but must be a multiple of 4"),
        (["--layers", "4"], "--layers is 4"),
        (["--model", "bert"], "must be V-JEPA 2"),
        (["--output", "bert/config.json"], "config.json"),
    ],
)
def test_bad_options_get_an_error(run, capsys, options, message):
    transformers.BertConfig().save_pretrained("bert")
    assert run(*options) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "options", [["--densities", "2"], ["--tolerances", "0"], ["--stride", "0"]]
)
def test_values_out_of_range_get_an_error(run, capsys, options):
    with pytest.raises(SystemExit, match="2"):
        run(*options)
    assert f"{options[0]}: {options[1]} must" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["missing.mp4", "text.mp4", "sound.wav"])
def test_a_file_that_is_no_video_is_named(run, capsys, name):
    Path("text.mp4").write_text("no video")
    with wave.open("sound.wav", "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(1600))
    assert run(clip=name) == 2
    assert name in capsys.readouterr().err
