"""`skiptile bench --plot`."""

import json
import sys

import pytest

from skiptile.bench import plot
from skiptile.cli import main

QUICK = ["bench", "--device", "cpu", "--only", "gather_decode"]


def test_the_chart_shows_the_figures_of_the_same_run(tmp_path, capsys):
    chart = tmp_path / "speed.svg"
    assert main([*QUICK, "--plot", str(chart), "--json"]) == 0
    (case,) = json.loads(capsys.readouterr().out)["cases"]
    assert case["name"] in chart.read_text()
    assert f"{case['vs_pytorch']:.2f}x {case['fastest_baseline']}" in chart.read_text()


def test_a_group_is_one_row_and_a_case_without_baselines_is_none():
    cases = [("a 1", "a", {"x": 1}), ("a 2", "a", {"x": 4}), ("b", None, {}), ("c", None, {"y": 3})]
    document = {
        "cases": [
            dict(zip(["name", "group", "vs_baselines"], case, strict=True)) for case in cases
        ],
        "geometric_means": [{"group": "a", "vs_baselines": {"x": 2}}],
    }
    assert plot.speed_ups(document) == {"a": {"x": 2}, "c": {"y": 3}}


@pytest.mark.parametrize(
    ("name", "words"), [("speed.txt", ".png"), ("absent/speed.png", "writable folder")]
)
def test_a_bad_file_is_refused_before_measuring(tmp_path, capsys, name, words):
    assert main([*QUICK, "--plot", str(tmp_path / name)]) == 2
    out, error = capsys.readouterr()
    assert not out
    assert words in error


def test_says_that_it_needs_matplotlib(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert main([*QUICK, "--plot", str(tmp_path / "speed.png")]) == 2
    assert "pip install matplotlib" in capsys.readouterr().err


def test_nothing_to_draw_keeps_the_table(tmp_path, capsys):
    chart = tmp_path / "speed.png"
    assert main([*QUICK, "--skip-baseline", "*", "--plot", str(chart)]) == 2
    out, error = capsys.readouterr()
    assert "gather_decode" in out
    assert "baseline" in error
    assert not chart.exists()


def test_a_long_label_keeps_clear_of_the_edge(tmp_path):
    from matplotlib.image import imread

    ratios = {"FlashAttention-2 dense, folded heads": 7.57, "skiptile dense": 30.0}
    case = {"name": "topk.decode MiniCPM4 128k, batch 16", "group": None, "vs_baselines": ratios}
    document = {"cases": [case], "geometric_means": [], "device_name": "H100", "pytorch": "2"}
    plot.draw(document, tmp_path / "speed.png")
    pixels = imread(tmp_path / "speed.png")
    assert pixels[:, :20].min() == pixels[:, -20:].min() == 1
