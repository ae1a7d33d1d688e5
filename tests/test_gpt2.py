import runpy
from pathlib import Path

import numpy as np
import pytest

GPT2 = runpy.run_path(str(Path(__file__).parents[1] / "tutorials" / "gpt2.py"))
WORDS, WIDTH, HEADS, LAYERS = 101, 24, 3, 2


def random_weights():
    shapes = {
        "wte.weight": (WORDS, WIDTH),
        "wpe.weight": (32, WIDTH),
        "ln_f.weight": (WIDTH,),
        "ln_f.bias": (WIDTH,),
    }
    in_a_layer = {
        "ln_1": (WIDTH,), "attn.c_attn": (WIDTH, 3 * WIDTH), "attn.c_proj": (WIDTH, WIDTH),
        "ln_2": (WIDTH,), "mlp.c_fc": (WIDTH, 4 * WIDTH), "mlp.c_proj": (4 * WIDTH, WIDTH),
    }  # fmt: skip
    for layer in range(LAYERS):
        for name, shape in in_a_layer.items():
            shapes |= {f"h.{layer}.{name}.weight": shape, f"h.{layer}.{name}.bias": shape[-1:]}
    rng = np.random.default_rng(0)
    return {name: rng.standard_normal(shape, np.float32) / 2 for name, shape in shapes.items()}


def reference(w, tokens):
    """In float64, one position and one head at a time, with no mask."""

    def norm(x, name):
        return (x - x.mean(1)[:, None]) / np.sqrt(x.var(1) + 1e-5)[:, None] * w[
            name + ".weight"
        ] + w[name + ".bias"]

    def dense(x, name):
        return x.dot(w[name + ".weight"]) + w[name + ".bias"]

    x = w["wte.weight"][tokens].astype(np.float64) + w["wpe.weight"][: len(tokens)]
    for layer in (f"h.{number}." for number in range(LAYERS)):
        q, k, v = np.split(dense(norm(x, layer + "ln_1"), layer + "attn.c_attn"), 3, 1)
        mixed = np.empty_like(x)
        for at in range(len(tokens)):
            for own in np.split(np.arange(WIDTH), HEADS):
                shares = np.exp(k[: at + 1, own].dot(q[at, own]) / np.sqrt(len(own)))
                mixed[at, own] = np.average(v[: at + 1, own], 0, shares)
        x = x + dense(mixed, layer + "attn.c_proj")
        h = dense(norm(x, layer + "ln_2"), layer + "mlp.c_fc")
        x = x + dense(
            h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3))), layer + "mlp.c_proj"
        )
    return norm(x, "ln_f").dot(w["wte.weight"].T)


@pytest.mark.parametrize("tokens", [[100], [7, 0, 100, 7, 55, 3, 21]])
def test_logits_match_numpy(tokens):
    weights = random_weights()
    logits = GPT2["compile_model"](weights, len(tokens), HEADS)(tokens)
    np.testing.assert_allclose(logits, reference(weights, tokens), rtol=0, atol=1e-4)


def test_the_head_is_padded_by_factor():
    sch = GPT2["padded_head"](random_weights(), np.zeros((5, WIDTH), np.float32))
    assert sch.program.buffers["out_pad"].shape == (5, 128)
