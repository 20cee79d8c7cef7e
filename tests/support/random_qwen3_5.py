"""Qwen3.5 with seeded random weights. Heads, convolutions, rotary values and file layout are as published."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from tests.support.checkpoints import RandomTensors, byte_tokenizer
from tests.support.random_qwen import NAMES, Sizes, add_qwen3_encoder, text_config, write_checkpoint

HEAD_SIZE, DELTA_HEAD_SIZE, THINKING_END = 256, 128, 264
# It behaves as the published ones do: it thinks unless told not to, takes a system message only at the start, and
# writes a tool's arguments as tags, if they are given as a mapping.
TEMPLATE = """\
{%- if tools %}{{ '<|im_start|>system\\n' ~ tools | tojson ~ '<tool_call><function=...><|im_end|>\\n' }}{% endif %}
{%- set asked = namespace(last=0) %}
{%- for message in messages %}{% if message.role == 'user' %}{% set asked.last = loop.index %}{% endif %}{% endfor %}
{%- for message in messages %}
{%- if message.role == 'system' and not loop.first %}{{ raise_exception('A system message comes first.') }}{% endif %}
{{- '<|im_start|>' ~ message.role ~ '\\n' }}
{%- if message.role == 'assistant' and loop.index > asked.last %}
{{- '<think>\\n' ~ (message.reasoning_content or '') ~ '\\n</think>\\n\\n' }}
{%- endif %}
{%- for part in message.content %}
{{- part.text if part.type == 'text' else '<|vision_start|><|' ~ part.type ~ '_pad|><|vision_end|>' }}
{%- endfor %}
{%- for call in message.tool_calls or [] %}{{ '<tool_call>\\n<function=' ~ call.function.name ~ '>\\n' }}
{%- for name in (call.function.arguments if call.function.arguments is mapping else []) %}
{{- '<parameter=' ~ name ~ '>\\n' ~ call.function.arguments[name] ~ '\\n</parameter>\\n' }}
{%- endfor %}{{ '</function>\\n</tool_call>' }}
{%- endfor %}{{ '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
{{- '<|im_start|>assistant\\n<think>\\n' ~ ('\\n</think>\\n\\n' if enable_thinking is false else '') }}
{%- endif %}"""


@dataclass(frozen=True)
class HybridSizes(Sizes):
    key_heads: int = 1
    value_heads: int = 2


SMALL = HybridSizes(320, 256, 192, 8, 2, 1, vision_layers=2, deep_layers=())
QWEN3_5_08B = HybridSizes(248320, 1024, 3584, 24, 8, 2, 12, 3072, 12, (), 16, 16)
QWEN3_5_4B = HybridSizes(248320, 2560, 9216, 32, 16, 4, 16, 4096, 24, (), 16, 32)


class QuickTensors(RandomTensors):
    """Billions of normal values take minutes, so large matrices repeat a million of them."""

    def add(self, name, *shape, mean=0.0, spread=None):
        if (size := int(np.prod(shape))) < 1 << 20:
            return super().add(name, *shape, mean=mean, spread=spread)
        pool = (self._random.standard_normal(1_000_003, np.float32) * (spread or np.prod(shape[1:]) ** -0.5)).astype(
            self._dtype
        )
        self[name] = np.resize(pool, size).reshape(shape)


def write_qwen3_5(folder, sizes=SMALL, template=TEMPLATE):
    tensors, prefix = QuickTensors(35, ml_dtypes.bfloat16), "model.language_model"
    kinds = ["linear_attention" if (index + 1) % 4 else "full_attention" for index in range(sizes.layers)]
    tensors.add(f"{prefix}.embed_tokens.weight", sizes.vocabulary, sizes.width, spread=1.6 * sizes.width**-0.5)
    tensors.add(f"{prefix}.norm.weight", sizes.width, spread=0.1)
    for layer, kind in ((f"{prefix}.layers.{index}", kind) for index, kind in enumerate(kinds)):
        for name in ("input_layernorm", "post_attention_layernorm"):
            tensors.add(f"{layer}.{name}.weight", sizes.width, spread=0.1)
        (_add_attention if kind == "full_attention" else _add_delta_net)(tensors, layer, sizes)
        for name in ("gate", "up"):
            tensors.add(f"{layer}.mlp.{name}_proj.weight", sizes.inner_width, sizes.width)
        tensors.add(f"{layer}.mlp.down_proj.weight", sizes.width, sizes.inner_width)
    tensors.add("mtp.norm.weight", sizes.width, spread=0.1)  # of a drafting head, which nothing here reads
    vision, files = add_qwen3_encoder(tensors, sizes)

    text = text_config(sizes) | dict(model_type="qwen3_5_text", head_dim=HEAD_SIZE, tie_word_embeddings=True)
    text |= dict(layer_types=kinds, attn_output_gate=True, max_position_embeddings=262144, eos_token_id=256)
    text |= dict(linear_num_key_heads=sizes.key_heads, linear_num_value_heads=sizes.value_heads)
    text |= dict(linear_key_head_dim=DELTA_HEAD_SIZE, linear_value_head_dim=DELTA_HEAD_SIZE, linear_conv_kernel_dim=4)
    rope = dict(rope_type="default", rope_theta=10**7, partial_rotary_factor=0.25)
    text["rope_parameters"] = rope | dict(mrope_section=[11, 11, 10], mrope_interleaved=True)
    config = dict(model_type="qwen3_5", text_config=text, vision_config=vision, tie_word_embeddings=True)
    config["architectures"] = ["Qwen3_5ForConditionalGeneration"]
    files["tokenizer.json"] = byte_tokenizer([*(f"<|{name}|>" for name in NAMES), "<think>", "</think>"])
    for token in files["tokenizer.json"]["added_tokens"][-2:]:
        token["special"] = False
    write_checkpoint(folder, tensors, config, files | {"chat_template.json": dict(chat_template=template)})
    (folder / "generation_config.json").unlink()
    return folder


def _add_attention(tensors, layer, sizes):
    for name, heads in dict(q=2 * sizes.heads, k=sizes.kv_heads, v=sizes.kv_heads).items():
        tensors.add(f"{layer}.self_attn.{name}_proj.weight", heads * HEAD_SIZE, sizes.width)
    for name in "qk":
        tensors.add(f"{layer}.self_attn.{name}_norm.weight", HEAD_SIZE, mean=0.3, spread=0.1)
    tensors.add(f"{layer}.self_attn.o_proj.weight", sizes.width, sizes.heads * HEAD_SIZE)


def _add_delta_net(tensors, layer, sizes):
    """Some heads forget within a few tokens, and some remember hundreds."""
    net, values = f"{layer}.linear_attn", sizes.value_heads * DELTA_HEAD_SIZE
    channels = 2 * sizes.key_heads * DELTA_HEAD_SIZE + values
    for name, outputs in dict(qkv=channels, z=values, b=sizes.value_heads, a=sizes.value_heads).items():
        tensors.add(f"{net}.in_proj_{name}.weight", outputs, sizes.width)
    tensors.add(f"{net}.conv1d.weight", channels, 1, 4)
    tensors[f"{net}.A_log"] = np.linspace(-5, 0, sizes.value_heads, dtype=np.float32)
    tensors.add(f"{net}.dt_bias", sizes.value_heads, mean=-1, spread=0.5)
    tensors.add(f"{net}.norm.weight", DELTA_HEAD_SIZE, mean=1, spread=0.1)
    tensors.add(f"{net}.out_proj.weight", sizes.width, values)
