"""The shapes and settings of the models that the demo and the benchmark imitate."""

from dataclasses import dataclass

from ..topk import Config
from ..video import Layout


@dataclass(frozen=True)
class RopeModel:
    name: str
    heads: int
    kv_heads: int
    head_dim: int
    layout: str
    sections: tuple[int, int, int]
    pairing: str

    @property
    def frequencies(self) -> int:
        return sum(self.sections)


@dataclass(frozen=True)
class VideoModel:
    name: str
    batch: int
    heads: int
    head_dim: int
    layout: Layout
    density: float
    sink: int = 0


@dataclass(frozen=True)
class TopkModel:
    name: str
    heads: int
    kv_heads: int
    head_dim: int
    config: Config


QWEN3_VL = RopeModel("Qwen3-VL", 32, 8, 128, "interleaved", (24, 20, 20), "half")
ROPE_MODELS = (
    RopeModel("Qwen2.5-VL", 28, 4, 128, "chunked", (16, 24, 24), "half"),
    QWEN3_VL,
    RopeModel("Qwen3.5", 16, 4, 256, "interleaved", (11, 11, 10), "half"),
    RopeModel("GLM-4.1V", 32, 2, 128, "chunked", (8, 12, 12), "adjacent"),
    RopeModel("GLM-4.5V", 96, 8, 128, "chunked", (8, 12, 12), "half"),
    RopeModel("Ernie-4.5-VL", 20, 4, 128, "ernie", (22, 22, 20), "adjacent"),
)

HUNYUAN_VIDEO = VideoModel("HunyuanVideo", 1, 24, 128, Layout(33, 3600, 256), density=0.249)
WAN = VideoModel("Wan", 1, 40, 128, Layout(21, 3600), density=0.34, sink=3600)
COGVIDEOX = VideoModel("CogVideoX", 2, 48, 64, Layout(11, 4080, 226, text_first=True), density=0.25)
VIDEO_MODELS = (HUNYUAN_VIDEO, WAN, COGVIDEOX)

MINICPM4 = TopkModel("MiniCPM4", 32, 2, 128, Config())
NSA = TopkModel("NSA", 64, 4, 128, Config(topk=16, local_blocks=2, pooling="sum"))
MINIMAX_M3 = TopkModel("MiniMax-M3", 64, 4, 128, Config.minimax_m3())
QWEN4 = TopkModel("Qwen4", 16, 2, 256, Config.qwen4())
TOPK_MODELS = (MINICPM4, NSA)
