"""Models from `transformers` on our back end, beside eager mode, Inductor and ONNX Runtime.

All but eager mode may pack their weights. It downloads the models, and needs the packages
onnxruntime and onnxscript.
"""

import logging
import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import timing

import onnx
import onnxruntime
import torch
import transformers


class Case(NamedTuple):
    model: torch.nn.Module
    inputs: tuple[torch.Tensor, ...]
    in_onnx_runtime: timing.Run | None = None  # by default, the exported model


Make = Callable[[], Case]


class FirstResult(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, **settings: object) -> None:
        super().__init__()
        self.model, self.settings = model, settings

    def forward(self, x: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        masking = {} if mask is None else {"attention_mask": mask}
        return self.model(x, **masking, **self.settings)[0]


def tokens(*shape: int) -> torch.Tensor:
    return torch.randint(1000, 8000, shape)


def encoder(name: str) -> FirstResult:
    return FirstResult(transformers.AutoModel.from_pretrained(name))


def decoder(name: str) -> FirstResult:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return FirstResult(model, use_cache=False)


def llama() -> FirstResult:
    """Eight layers of SmolLM2's shape, with random weights."""
    sizes = {"vocab_size": 8000, "hidden_size": 576, "intermediate_size": 1536}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    config = transformers.LlamaConfig(num_hidden_layers=8, **sizes, **heads)
    return FirstResult(transformers.LlamaModel(config), use_cache=False)


MODELS: dict[str, Make] = {
    "MiniLM, 8 x 37 padded tokens": lambda: Case(
        encoder("sentence-transformers/all-MiniLM-L6-v2"),
        (tokens(8, 37), torch.ones(8, 37, dtype=torch.long).tril(20)),
    ),
    "BERT, 19 tokens": lambda: Case(encoder("google-bert/bert-base-uncased"), (tokens(1, 19),)),
    "GPT-2, 101 tokens": lambda: Case(decoder("openai-community/gpt2"), (tokens(1, 101),)),
    "ResNet-50": lambda: Case(encoder("microsoft/resnet-50"), (torch.randn(1, 3, 224, 224),)),
    "Llama, 75 tokens": lambda: Case(llama(), (tokens(1, 75),)),
}


def session_of(model: onnx.ModelProto, inputs: tuple[torch.Tensor, ...]) -> timing.Run:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = timing.THREADS
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings)
    feed = {one.name: x.numpy() for one, x in zip(session.get_inputs(), inputs, strict=True)}
    return partial(session.run, None, feed)


def speedup(name: str, make: Make) -> float:
    torch.compiler.reset()
    model, inputs, in_onnx_runtime = make()
    options = {"freeze": True, "fallback": False, "progress": False}
    ours = partial(torch.compile(model.eval(), backend="tir", options=options), *inputs)
    start = time.perf_counter()
    got = ours()
    waited, want = time.perf_counter() - start, model(*inputs)
    torch.testing.assert_close(got, want, rtol=1e-3, atol=2e-4 * float(want.abs().max()))

    inductor = partial(torch.compile(model), *inputs)
    with torch._inductor.config.patch(freezing=True):
        inductor()
    if in_onnx_runtime is None:
        exported = torch.onnx.export(model, inputs, dynamo=True, verbose=False)
        in_onnx_runtime = session_of(exported.model_proto, inputs)
    rounds = timing.in_turns(ours, partial(model, *inputs), inductor, in_onnx_runtime)
    own, *peers = (1e3 * statistics.median(times) for times in zip(*rounds, strict=True))
    others = "eager {:.2f}, Inductor {:.2f}, ONNX Runtime {:.2f}".format(*peers)
    ratio = min(peers) / own
    print(f"{name}: {ratio:.2f} x; {own:.2f} ms; {others}; first call {waited:.0f} s", flush=True)
    return ratio


def compare(cases: dict[str, Make]) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.utils.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    ratios = [speedup(name, make) for name, make in cases.items()]
    mean = statistics.geometric_mean(ratios)
    print(f"geometric mean {mean:.2f} x the fastest peer, worst {min(ratios):.2f}")


if __name__ == "__main__":
    compare(MODELS)
