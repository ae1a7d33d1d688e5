"""Single layers with frozen weights, beside eager mode, Inductor and ONNX Runtime.

Images come and go with their channels first. It needs the packages of networks.py.
"""

from collections.abc import Callable
from functools import partial

import timing

import networks
import onnx
import torch
from torch import nn


class Lambda(nn.Module):
    """A function of an input and of some parts, which are layers or weights."""

    def __init__(self, function: Callable[..., torch.Tensor], *parts: object) -> None:
        super().__init__()
        self.function, self.names = function, [f"part{at}" for at in range(len(parts))]
        for name, part in zip(self.names, parts, strict=True):
            setattr(self, name, nn.Buffer(part) if isinstance(part, torch.Tensor) else part)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.function(x, *(getattr(self, name) for name in self.names))


def one_operator(
    name: str, *operands: torch.Tensor, domain: str = "", **settings: int
) -> timing.Run:
    """In ONNX Runtime, whose exporter would not find it. All but the first operand are weights."""
    x, *weights = (onnx.numpy_helper.from_array(a.numpy(), f"a{n}") for n, a in enumerate(operands))
    helper, inputs = onnx.helper, [one.name for one in (x, *weights)]
    node = helper.make_node(name, inputs, ["result"], domain=domain, **settings)
    given = helper.make_tensor_value_info(x.name, x.data_type, x.dims)
    result = helper.make_empty_tensor_value_info("result")
    versions = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], name, [given], [result], weights)
    model = helper.make_model(graph, ir_version=10, opset_imports=versions)
    return networks.session_of(model, operands[:1])


def in_sequence(shape: tuple[int, ...], *layers: nn.Module) -> networks.Case:
    return networks.Case(nn.Sequential(*layers), (torch.randn(shape),))


def bytes_by_bytes() -> networks.Case:
    x, weights = (torch.randint(-128, 128, size).char() for size in [(197, 768), (768, 3072)])
    # ONNX Runtime is fast only with unsigned inputs.
    peer = one_operator("MatMulInteger", x.view(torch.uint8), weights)
    return networks.Case(Lambda(torch._int_mm, weights), (x,), peer)


def four_bits(size: int = 4096, group: int = 32) -> networks.Case:
    x, scales = torch.randn(1, size), torch.rand(size, size // group, 1)
    codes = torch.randint(256, (size, size // group, group // 2), dtype=torch.uint8)

    def layer(x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        halves = torch.stack([codes & 15, codes >> 4], -1).flatten(2)
        return x @ ((halves.float() - 8) * scales).flatten(1).T

    settings = {"K": size, "N": size, "bits": 4, "block_size": group}
    peer = one_operator(
        "MatMulNBits", x, codes, scales.flatten(), domain="com.microsoft", **settings
    )
    return networks.Case(Lambda(layer, codes, scales), (x,), peer)


STEM = nn.Conv2d(3, 64, 7, 2, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
RESIDUAL = Lambda(lambda x, layer: torch.relu(layer(x) + x), nn.Conv2d(128, 128, 3, 1, 1))
DEPTHWISE = nn.ReLU6(), nn.Conv2d(144, 144, 3, 1, 1, groups=144), nn.ReLU6()
FEED_FORWARD = nn.LayerNorm(768), nn.Linear(768, 3072), nn.GELU(), nn.Linear(3072, 768)
LAYERS: dict[str, networks.Make] = {
    "ResNet's stem": partial(in_sequence, (1, 3, 225, 225), *STEM),
    "3 x 3 and a residual": partial(in_sequence, (2, 128, 29, 29), RESIDUAL),
    "3 x 3 of stride 2": partial(in_sequence, (1, 256, 14, 14), nn.Conv2d(256, 512, 3, 2, 1)),
    "MobileNet's block": partial(
        in_sequence, (2, 24, 56, 56), nn.Conv2d(24, 144, 1), *DEPTHWISE, nn.Conv2d(144, 24, 1)
    ),
    "transposed 4 x 4": partial(in_sequence, (1, 96, 37, 37), nn.ConvTranspose2d(96, 48, 4, 2, 1)),
    "feed-forward, 13 tokens": partial(in_sequence, (13, 768), *FEED_FORWARD),
    "int8, 197 x 3072 x 768": bytes_by_bytes,
    "4 bits, one token": four_bits,
}

if __name__ == "__main__":
    networks.compare(LAYERS)
