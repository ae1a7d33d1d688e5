"""GPT-2 on a prompt, through three kernels made from plain jax.numpy, beside `transformers`.

pip install '.[tutorials]'
python tutorials/gpt2.py "The capital of France is"
"""

import argparse
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

import tir
from tir.codegen import build
from tir.schedule import Schedule, auto_schedule

MODEL = "openai-community/gpt2"
PROMPT = "A compiler that proves each step of a schedule can never give a wrong"
HEAD_TILE = 64  # 50257 is 29 x 1733, so no useful tile divides the vocabulary
# The part of a tile that is summed at once. It takes 12 of the 16 vector registers of AVX2.
ROWS, LANES = 6, 16
TOLERANCE = 1e-3


def layer_norm(x, w, name):
    centred = x - x.mean(-1, keepdims=True)
    variance = (centred**2).mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt(variance + 1e-5) * w[f"{name}.weight"] + w[f"{name}.bias"]


def linear(x, w, name):
    return x @ w[f"{name}.weight"] + w[f"{name}.bias"]


def attention(qkv, heads):
    length = len(qkv)
    q, k, v = qkv.reshape(length, 3, heads, -1).transpose(1, 2, 0, 3)
    scores = jnp.where(jnp.tri(length, dtype=bool), q @ k.mT / math.sqrt(q.shape[-1]), -jnp.inf)
    return (jax.nn.softmax(scores) @ v).swapaxes(0, 1).reshape(length, -1)


def embed(w, tokens):
    return w["wte.weight"][tokens] + w["wpe.weight"][: len(tokens)]


def block(w, x, heads):
    qkv = linear(layer_norm(x, w, "ln_1"), w, "attn.c_attn")
    x += linear(attention(qkv, heads), w, "attn.c_proj")
    hidden = jax.nn.gelu(linear(layer_norm(x, w, "ln_2"), w, "mlp.c_fc"))
    return x + linear(hidden, w, "mlp.c_proj")


def head(w, x):
    return layer_norm(x, w, "ln_f") @ w["wte.weight"].T


def padded_head(w, x):
    """The head's schedule.

    The vocabulary is padded by factor, to whole tiles, and the padding moves into those tiles.
    """
    sch = Schedule(tir.from_jax(head, w, x))
    *rows, _, _ = sch.get_loops("out")  # a single token has no loop over the rows
    stages = sch.pad_einsum("out", [*[1] * len(rows), HEAD_TILE, 1])
    *rows, words, depth = sch.get_loops("out")
    tiles, panels, lanes = sch.split(words, [None, HEAD_TILE // LANES, LANES])
    if rows:
        strips, row = sch.split(rows[0], [None, min(len(x), ROWS)])
        sch.reorder(tiles, panels, strips, depth, row, lanes)
        sch.unroll(row)
    else:
        sch.reorder(tiles, panels, depth, lanes)
    for copy in stages.reads:
        sch.compute_at(copy, panels)
        sch.transform_layout(copy.name, lambda word, k: (word // LANES, k, word % LANES))
        word, k = sch.get_loops(copy)[-2:]
        sch.reorder(k, word)
        sch.vectorize(word)
    if stages.write:
        sch.reverse_compute_at(stages.write, panels)
    sch.vectorize(lanes)
    sch.parallel(tiles)
    return sch


def callable_on_pytrees(sch):
    """The rules schedule what is still unscheduled.

    A kernel takes the leaves of the function's arguments.
    """
    kernel = build(auto_schedule(sch.program, "c").program, "c")
    return lambda *args: kernel(*jax.tree.leaves(args))


def compile_model(weights, length, heads):
    """A function from `length` tokens to their logits.

    `weights` has the names that the checkpoint has.
    """
    # Arrays that are mapped from a checkpoint's file may be misaligned, and a kernel would copy
    # those at every call.
    weights = {
        name: np.require(array, requirements=["C", "ALIGNED"]) for name, array in weights.items()
    }
    outer = {name: array for name, array in weights.items() if not name.startswith("h.")}
    layers = {}
    for name in weights.keys() - outer.keys():
        _, number, rest = name.split(".", 2)
        layers.setdefault(int(number), {})[rest] = weights[name]
    tokens = jax.ShapeDtypeStruct((length,), np.int32)
    x = jax.eval_shape(embed, outer, tokens)
    run_embed = callable_on_pytrees(Schedule(tir.from_jax(embed, outer, tokens)))
    one_block = tir.from_jax(functools.partial(block, heads=heads), layers[0], x)
    run_block = callable_on_pytrees(Schedule(one_block))
    run_head = callable_on_pytrees(padded_head(outer, x))

    def logits(tokens):
        x = run_embed(outer, np.asarray(tokens, np.int32))
        for number in sorted(layers):
            x = run_block(layers[number], x)
        return run_head(outer, x)

    return logits


def main():
    parser = argparse.ArgumentParser(
        description="Runs GPT-2 on a prompt, and compares its logits with those of transformers."
    )
    parser.add_argument("prompt", nargs="?", default=PROMPT)
    prompt = parser.parse_args().prompt

    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.GPT2LMHeadModel.from_pretrained(MODEL)
    tokens = tokenizer.encode(prompt)
    most = model.config.n_positions
    if not 0 < len(tokens) <= most:
        parser.error(f"the prompt has {len(tokens)} tokens, but GPT-2 takes from 1 to {most}")
    weights = {name: tensor.numpy() for name, tensor in model.transformer.state_dict().items()}

    head_weights = {name: weights[name] for name in ("ln_f.weight", "ln_f.bias", "wte.weight")}
    sch = padded_head(head_weights, weights["wte.weight"][tokens])
    print(f"The head's steps:\n\n{sch.trace}\n\nWhat they make of it:\n\n{sch.program}\n")
    logits = compile_model(weights, len(tokens), model.config.n_head)(tokens)
    likeliest = np.argsort(-logits[-1])[:5]
    print(f"After {prompt!r}:", *(repr(tokenizer.decode(word)) for word in likeliest))

    with torch.no_grad():
        expected = model(torch.tensor([tokens])).logits[0].numpy()
    difference = np.abs(logits - expected).max()
    print(
        f"The largest difference from transformers, over {logits.size:,} logits: {difference:.1e}"
    )
    if not difference <= TOLERANCE:
        raise SystemExit(f"That is more than {TOLERANCE}.")


if __name__ == "__main__":
    main()
