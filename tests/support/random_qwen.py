"""Qwen2.5-VL and Qwen3-VL with seeded random weights, in shards of bf16, with files laid out as the published ones.

Widths, depths and the vocabulary are cut down. Head sizes, patches, windows, rotary values and limits are as published.
"""

from dataclasses import dataclass

import ml_dtypes
from safetensors.numpy import save_file

from tests.support.checkpoints import RandomTensors, byte_tokenizer, write_json_files

TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|' + part.type + '_pad|><|vision_end|>' }}"
    "{% endfor %}<|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
# Qwen3-VL's published template writes a system message only if it comes first. The checkpoints keep the one above,
# since stored answers have its text in their fingerprints.
QWEN3_TEMPLATE = TEMPLATE.replace(
    "in messages", "in messages[:1] + messages[1:] | rejectattr('role', 'eq', 'system') | list"
)
NAMES = ["endoftext", "im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad"]
TOKEN_IDS = dict(bos_token_id=256, eos_token_id=258, vision_start_token_id=259, vision_end_token_id=260)
TOKEN_IDS |= dict(image_token_id=261, video_token_id=262)
HEAD_SIZE, SHARDS = 128, 3


@dataclass(frozen=True)
class Sizes:
    vocabulary: int = 320  # more than the tokenizer has, as in the published models
    width: int = 512
    inner_width: int = 256
    layers: int = 4
    heads: int = 4
    kv_heads: int = 2
    vision_heads: int = 2
    vision_inner_width: int = 96
    vision_layers: int = 4
    deep_layers: tuple = (0, 1, 2)


SMALL = Sizes()


def write_qwen2_5_vl(folder, sizes=SMALL):
    tensors, width = RandomTensors(25, ml_dtypes.bfloat16), 80 * sizes.vision_heads
    _add_decoder(tensors, "model", sizes, has_bias=True)
    tensors.add("lm_head.weight", sizes.vocabulary, sizes.width, spread=0.1)
    tensors.add("visual.patch_embed.proj.weight", width, 3, 2, 14, 14)
    for block in (f"visual.blocks.{index}" for index in range(sizes.vision_layers)):
        _add_vision_attention(tensors, block, width)
        for name in ("norm1", "norm2"):
            tensors.add(f"{block}.{name}.weight", width, mean=1, spread=0.1)
        for name in ("gate", "up"):
            tensors.add_with_bias(f"{block}.mlp.{name}_proj", sizes.vision_inner_width, width)
        tensors.add_with_bias(f"{block}.mlp.down_proj", width, sizes.vision_inner_width)
    tensors.add("visual.merger.ln_q.weight", width, mean=1, spread=0.1)
    tensors.add_with_bias("visual.merger.mlp.0", 4 * width, 4 * width)
    tensors.add_with_bias("visual.merger.mlp.2", sizes.width, 4 * width)

    vision = _vision_config(sizes, width) | dict(hidden_act="silu", patch_size=14, window_size=112)
    vision |= dict(fullatt_block_indexes=[1, 3], tokens_per_second=2)
    config = text_config(sizes) | dict(model_type="qwen2_5_vl", vision_config=vision, tie_word_embeddings=False)
    config |= dict(max_position_embeddings=128000, rope_theta=1e6, use_sliding_window=False, sliding_window=32768)
    config |= dict(rope_scaling=dict(type="mrope", mrope_section=[16, 24, 24]))
    pictures = dict(min_pixels=3136, max_pixels=12845056, patch_size=14, temporal_patch_size=2, merge_size=2)
    pictures |= dict(image_mean=[0.48145466, 0.4578275, 0.40821073], image_std=[0.26862954, 0.26130258, 0.27577711])
    pictures |= dict(image_processor_type="Qwen2VLImageProcessor", processor_class="Qwen2_5_VLProcessor")
    return write_checkpoint(folder, tensors, config, {"preprocessor_config.json": pictures})


def write_qwen3_vl(folder, sizes=SMALL):
    tensors = RandomTensors(3, ml_dtypes.bfloat16)
    _add_decoder(tensors, "model.language_model", sizes, has_bias=False)
    vision, files = add_qwen3_encoder(tensors, sizes)
    text = text_config(sizes) | dict(model_type="qwen3_vl_text", head_dim=HEAD_SIZE, tie_word_embeddings=True)
    text |= dict(max_position_embeddings=262144, rope_theta=5e6, attention_bias=False)
    text |= dict(rope_scaling=dict(rope_type="default", mrope_section=[24, 20, 20], mrope_interleaved=True))
    config = dict(model_type="qwen3_vl", text_config=text, vision_config=vision, tie_word_embeddings=True)
    return write_checkpoint(folder, tensors, config, files)


def add_qwen3_encoder(tensors, sizes):
    """Returns its config, and the processor's files."""
    width = 64 * sizes.vision_heads

    def add_mlp(name, inputs, inner, outputs):
        tensors.add_with_bias(f"{name}.linear_fc1", inner, inputs)
        tensors.add_with_bias(f"{name}.linear_fc2", outputs, inner)

    tensors.add_with_bias("model.visual.patch_embed.proj", width, 3, 2, 16, 16)
    tensors.add("model.visual.pos_embed.weight", 2304, width, spread=0.5)
    for block in (f"model.visual.blocks.{index}" for index in range(sizes.vision_layers)):
        _add_vision_attention(tensors, block, width)
        for name in ("norm1", "norm2"):
            tensors.add_with_bias(f"{block}.{name}", width, mean=1, spread=0.1)
        add_mlp(f"{block}.mlp", width, sizes.vision_inner_width, width)
    deep_mergers = {f"deepstack_merger_list.{index}": 4 * width for index in range(len(sizes.deep_layers))}
    for merger, norm_width in ({"merger": width} | deep_mergers).items():
        tensors.add_with_bias(f"model.visual.{merger}.norm", norm_width, mean=1, spread=0.1)
        add_mlp(f"model.visual.{merger}", 4 * width, 4 * width, sizes.width)

    vision = _vision_config(sizes, width) | dict(hidden_act="gelu_pytorch_tanh", patch_size=16)
    vision |= dict(num_position_embeddings=2304, deepstack_visual_indexes=sizes.deep_layers)
    both = dict(patch_size=16, temporal_patch_size=2, merge_size=2, image_mean=[0.5] * 3, image_std=[0.5] * 3)
    both |= dict(processor_class="Qwen3VLProcessor")
    pictures = dict(size=dict(shortest_edge=65536, longest_edge=16777216), image_processor_type="Qwen2VLImageProcessor")
    videos = dict(size=dict(shortest_edge=4096, longest_edge=25165824), video_processor_type="Qwen3VLVideoProcessor")
    return vision, {"preprocessor_config.json": both | pictures, "video_preprocessor_config.json": both | videos}


def text_config(sizes):
    config = dict(vocab_size=sizes.vocabulary, hidden_size=sizes.width, intermediate_size=sizes.inner_width)
    config |= dict(num_hidden_layers=sizes.layers, num_attention_heads=sizes.heads, num_key_value_heads=sizes.kv_heads)
    return config | dict(rms_norm_eps=1e-6, hidden_act="silu")


def _vision_config(sizes, width):
    config = dict(depth=sizes.vision_layers, hidden_size=width, intermediate_size=sizes.vision_inner_width)
    config |= dict(num_heads=sizes.vision_heads, out_hidden_size=sizes.width)
    return config | dict(spatial_merge_size=2, temporal_patch_size=2)


def _add_vision_attention(tensors, block, width):
    tensors.add_with_bias(f"{block}.attn.qkv", 3 * width, width, spread=1.5 * width**-0.5)
    tensors.add_with_bias(f"{block}.attn.proj", width, width)


def _add_decoder(tensors, prefix, sizes, has_bias):
    """Qwen2's projections have a bias, where Qwen3 has norms of queries and keys."""
    tensors.add(f"{prefix}.embed_tokens.weight", sizes.vocabulary, sizes.width, spread=0.1)
    tensors.add(f"{prefix}.norm.weight", sizes.width, mean=1, spread=0.1)
    for layer in (f"{prefix}.layers.{index}" for index in range(sizes.layers)):
        for name in ("input_layernorm", "post_attention_layernorm"):
            tensors.add(f"{layer}.{name}.weight", sizes.width, mean=1, spread=0.1)
        for name, heads in dict(q=sizes.heads, k=sizes.kv_heads, v=sizes.kv_heads).items():
            projection = f"{layer}.self_attn.{name}_proj"
            tensors.add(f"{projection}.weight", heads * HEAD_SIZE, sizes.width, spread=1.4 * sizes.width**-0.5)
            if has_bias:
                tensors.add(f"{projection}.bias", heads * HEAD_SIZE, spread=0.1)
            elif name != "v":
                tensors.add(f"{layer}.self_attn.{name}_norm.weight", HEAD_SIZE, mean=1.4, spread=0.1)
        tensors.add(f"{layer}.self_attn.o_proj.weight", sizes.width, sizes.heads * HEAD_SIZE)
        for name in ("gate", "up"):
            tensors.add(f"{layer}.mlp.{name}_proj.weight", sizes.inner_width, sizes.width)
        tensors.add(f"{layer}.mlp.down_proj.weight", sizes.width, sizes.inner_width)


def write_checkpoint(folder, tensors, config, own_files):
    folder.mkdir(parents=True, exist_ok=True)
    shards = {name: f"model-{i % SHARDS + 1:05}-of-{SHARDS:05}.safetensors" for i, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({name: tensors[name] for name in tensors if shards[name] == shard}, folder / shard, {"format": "pt"})
    files = {
        "config.json": config | TOKEN_IDS,
        "model.safetensors.index.json": dict(metadata={}, weight_map=shards),
        "generation_config.json": dict(eos_token_id=[258, 256], pad_token_id=256),
        "chat_template.json": dict(chat_template=TEMPLATE),
        "tokenizer_config.json": dict(tokenizer_class="Qwen2Tokenizer", eos_token="<|im_end|>"),
        "tokenizer.json": byte_tokenizer([f"<|{name}|>" for name in NAMES]),
    }
    write_json_files(folder, files | own_files)
    return folder
