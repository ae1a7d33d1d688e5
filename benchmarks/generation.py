"""Tokens a second from a small Llama, beside eager mode, llama.cpp and the memory's limit.

It downloads the model. It needs the package gguf, and llama.cpp's programs on the PATH.
"""

import json
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import timing

import gguf
import torch
import transformers

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 32
ROUNDS = 5


def in_pytorch(model: transformers.PreTrainedModel) -> tuple[timing.Run, timing.Run]:
    """Ours and eager mode's, by `generate` with a static cache. A short prompt is included."""
    prompt = torch.randint(1000, 8000, (1, 8))
    settings = {"do_sample": False, "cache_implementation": "static", "disable_compile": True}

    def generate(forward: Callable[..., object]) -> torch.Tensor:
        model.forward = forward
        return model.generate(prompt, min_new_tokens=TOKENS, max_new_tokens=TOKENS, **settings)

    options = {"freeze": True, "progress": False}
    fast = torch.compile(model.forward, backend="tir", dynamic=False, options=options)
    runs = partial(generate, fast), partial(generate, model.forward)
    torch.testing.assert_close(*(run() for run in runs))
    return runs


def write_gguf(model: transformers.PreTrainedModel, path: Path) -> None:
    """For timing only: it has no tokenizer, and llama.cpp pairs a head's rows in another way."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        writer.add_tensor(names.get_name(name, [".weight"]), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def in_llama_cpp(path: Path) -> float:
    settings = ["-p", "0", "-n", str(TOKENS), "-t", str(timing.THREADS), "-r", "1", "-o", "json"]
    done = subprocess.run(["llama-bench", "-m", path, *settings], capture_output=True, check=True)
    return json.loads(done.stdout)[0]["avg_ts"]


def main() -> None:
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).eval()
    ours, eager = in_pytorch(model)
    as_large = torch.ones(model.num_parameters())
    with tempfile.TemporaryDirectory() as folder:
        wide, narrow = Path(folder, "f32.gguf"), Path(folder, "q8.gguf")
        write_gguf(model, wide)
        subprocess.run(["llama-quantize", wide, narrow, "Q8_0"], capture_output=True, check=True)
        rates = {
            "ours": lambda: TOKENS / timing.seconds(ours),
            "eager": lambda: TOKENS / timing.seconds(eager),
            "llama.cpp, f32": partial(in_llama_cpp, wide),
            "llama.cpp, 8 bits": partial(in_llama_cpp, narrow),
            "only summing as many f32 weights": lambda: 1 / timing.seconds(as_large.sum),
        }
        rounds = [[rate() for rate in rates.values()] for _ in range(ROUNDS)]
    for name, found in zip(rates, zip(*rounds, strict=True), strict=True):
        print(f"{name}: {statistics.median(found):.1f} tokens a second")


if __name__ == "__main__":
    main()
