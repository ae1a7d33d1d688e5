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

import timing

import onnxruntime
import torch
import transformers

Make = Callable[[], tuple[torch.nn.Module, tuple[torch.Tensor, ...]]]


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


SMALL_LLAMA = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS: dict[str, Make] = {
    "MiniLM, 8 x 37 padded tokens": lambda: (
        encoder("sentence-transformers/all-MiniLM-L6-v2"),
        (tokens(8, 37), torch.ones(8, 37, dtype=torch.long).tril(20)),
    ),
    "BERT, 19 tokens": lambda: (encoder("google-bert/bert-base-uncased"), (tokens(1, 19),)),
    "GPT-2, 101 tokens": lambda: (decoder("openai-community/gpt2"), (tokens(1, 101),)),
    "ResNet-50": lambda: (encoder("microsoft/resnet-50"), (torch.randn(1, 3, 224, 224),)),
}


def in_onnx_runtime(model: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> timing.Run:
    exported = torch.onnx.export(model, inputs, dynamo=True, verbose=False)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = timing.THREADS
    session = onnxruntime.InferenceSession(exported.model_proto.SerializeToString(), settings)
    feed = {one.name: x.numpy() for one, x in zip(session.get_inputs(), inputs, strict=True)}
    return partial(session.run, None, feed)


def speedup(name: str, make: Make) -> float:
    torch.compiler.reset()
    model, inputs = make()
    options = {"freeze": True, "fallback": False, "progress": False}
    ours = partial(torch.compile(model.eval(), backend="tir", options=options), *inputs)
    start = time.perf_counter()
    got = ours()
    waited, want = time.perf_counter() - start, model(*inputs)
    torch.testing.assert_close(got, want, rtol=1e-3, atol=2e-4 * float(want.abs().max()))

    inductor = partial(torch.compile(model), *inputs)
    with torch._inductor.config.patch(freezing=True):
        inductor()
    rounds = timing.in_turns(
        ours, partial(model, *inputs), inductor, in_onnx_runtime(model, inputs)
    )
    own, *peers = (1e3 * statistics.median(times) for times in zip(*rounds, strict=True))
    others = "eager {:.1f}, Inductor {:.1f}, ONNX Runtime {:.1f}".format(*peers)
    ratio = min(peers) / own
    print(f"{name}: {ratio:.2f} x; {own:.1f} ms; {others}; first call {waited:.0f} s", flush=True)
    return ratio


def generation(count: int = 32) -> None:
    """Tokens a second, with a static cache."""
    torch.compiler.reset()
    model, prompt = decoder(SMALL_LLAMA).model.eval(), tokens(1, 8)
    settings = {"do_sample": False, "cache_implementation": "static", "disable_compile": True}

    def generate(forward: Callable[..., object]) -> torch.Tensor:
        model.forward = forward
        return model.generate(prompt, min_new_tokens=count, max_new_tokens=count, **settings)

    options = {"freeze": True, "progress": False}
    fast = torch.compile(model.forward, backend="tir", dynamic=False, options=options)
    runs = partial(generate, fast), partial(generate, model.forward)
    torch.testing.assert_close(*(run() for run in runs))
    rounds = timing.in_turns(*runs, rounds=3)
    own, eager = (count / statistics.median(times) for times in zip(*rounds, strict=True))
    print(f"SmolLM2-135M: {own / eager:.2f} x eager; {own:.1f} tokens a second")


def main() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.utils.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    ratios = [speedup(name, make) for name, make in MODELS.items()]
    mean = statistics.geometric_mean(ratios)
    print(f"geometric mean {mean:.2f} x the fastest peer, worst {min(ratios):.2f}", flush=True)
    generation()


if __name__ == "__main__":
    main()
