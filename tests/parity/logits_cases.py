"""Sampling options, and what transformers' logits processors make of them: `python -m tests.parity.logits_cases`."""

import json
from pathlib import Path

import numpy as np

PROMPT, ANSWER = [0, 3, 5, 8, 8, 13], [21, 3, 21, 30]
_BIAS = ((3, 2.5), (7, -4.0), (21, -6.0))
CASES = [
    {"temperature": 0.6},
    {"top_k": 5},
    {"top_k": 500},
    {"top_p": 0.8},
    {"min_p": 0.1},
    {"repetition_penalty": 1.4},
    {"repetition_penalty": 0.7},
    {"logit_bias": _BIAS},
    {"logit_bias": _BIAS, "repetition_penalty": 1.3},
    {"temperature": 1.8, "top_k": 12, "top_p": 0.9},
    {"temperature": 1.5, "top_p": 0.7, "min_p": 0.3},
    {"temperature": 1.3, "top_k": 20, "top_p": 0.95, "min_p": 0.05, "repetition_penalty": 1.2, "logit_bias": _BIAS},
]


def logits_of(seed):
    return np.random.default_rng(seed).normal(0, 2, 32).astype(np.float32)


def by_transformers(seed, options):
    """`generate` itself chooses the processors and their order."""
    import torch
    from transformers import GenerationConfig, LlamaConfig, LlamaForCausalLM

    given = {"top_k": 0} | {name: value for name, value in options.items() if name != "logit_bias"}
    bias = [[[token], value] for token, value in options.get("logit_bias", ())]
    config = GenerationConfig(do_sample=True, sequence_bias=bias or None, max_new_tokens=1, pad_token_id=1, **given)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=32, **sizes))
    model.lm_head.register_forward_hook(lambda *_: torch.tensor(logits_of(seed))[None, None])
    output = model.generate(torch.tensor([PROMPT + ANSWER]), config, output_scores=True, return_dict_in_generate=True)
    return [round(score, 5) if score > -np.inf else None for score in output.scores[0][0].tolist()]


if __name__ == "__main__":
    rows = ",\n".join(json.dumps(by_transformers(seed, options)) for seed, options in enumerate(CASES))
    Path(__file__).with_name("logits-processors.json").write_text(f"[\n{rows}\n]\n")
