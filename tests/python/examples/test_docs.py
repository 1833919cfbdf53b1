"""The examples in the README and in docs/ run as they are written."""

import re
import shlex
from pathlib import Path

import pytest
import torch
import transformers
from diffusers_helpers import diffusers
from diffusers_pipelines import STEPS, wan
from distributed_ranks import torchrun

from skiptile import bench, cli
from skiptile._tools import devices

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def tiny_wan(*name, dtype):
    """It takes any prompt, and makes a small video."""
    pipe, prompts = wan("cpu")
    pipe.transformer.type(dtype)

    class Tiny(type(pipe)):
        def __call__(self, prompt):
            embeddings = {name: x.to(self.device) for name, x in prompts.items()}
            size = {"num_frames": 21, "height": 128, "width": 128, "num_inference_steps": 3 * STEPS}
            return super().__call__(**embeddings, **size, output_type="latent")

    pipe.__class__ = Tiny
    return pipe


def promised_output(code):
    """A comment on a line that prints, or on the lines under it, says what it prints."""
    comments = re.findall(r"^ *print\(.*?(?:  # (.*))?\n((?: *# .*\n)*)", code, re.MULTILINE)
    lines = [line for beside, under in comments for line in (beside, *under.splitlines())]
    return [line.strip().removeprefix("# ") for line in lines if line]


@pytest.mark.filterwarnings("ignore:diffusers.enable_sparse")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_python_blocks(page, request, tmp_path, monkeypatch, capsys):
    """A page's blocks share their names. They use the GPU if there is one."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(diffusers.WanPipeline, "from_pretrained", tiny_wan)
    names = {"pipe": tiny_wan(dtype=torch.float32)} if page.name == "README.md" else {}
    for code in blocks(page, "python"):
        if "SmolLM2" in code:
            model = request.getfixturevalue("smollm2")
        if "smollm2-24.safetensors" in code:
            assert cli.main(["prune", model, "smollm2-24.safetensors"]) == 0
        if "enable_topk(model" in code and "model =" not in code:
            model = request.getfixturevalue("smollm2")
            names["model"] = transformers.AutoModelForCausalLM.from_pretrained(model)
        capsys.readouterr()
        if ranks := re.match(r"# torchrun .*--nproc-per-node (\d+)", code):
            Path("example.py").write_text(code)
            torchrun(int(ranks[1]), "example.py")
            continue
        exec(compile(code, page.name, "exec"), names)
        printed = capsys.readouterr().out
        for line in promised_output(code):
            assert line in printed


def commands():
    for page in PAGES:
        for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
            words = shlex.split(line, comments=True)
            if "skiptile" in words[:2]:
                yield words[words.index("skiptile") + 1 :]


@pytest.mark.parametrize("words", list(commands()), ids=" ".join)
def test_commands_parse_and_their_patterns_match(words, monkeypatch):
    options = cli._parser().parse_args(words)
    monkeypatch.setattr(devices, "multiplies_fp8", lambda device: True)
    assert options.command == words[0]
    if options.command == "bench":
        for device in [options.device] if options.device else ["cpu", "cuda"]:
            assert bench.select(device, options.only)
