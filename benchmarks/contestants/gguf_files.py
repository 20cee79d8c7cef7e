"""Writes a SmolVLM checkpoint as llama.cpp's two files. Its arguments are the model's id and a folder for them."""

import json
import sys
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

TYPES = {"f32": gguf.GGMLQuantizationType.F32, "q8_0": gguf.GGMLQuantizationType.Q8_0}

Tensors = dict[str, np.ndarray]


def read_json(model: Path, name: str) -> dict[str, Any]:
    return json.loads((model / f"{name}.json").read_text())


def describe_decoder(writer: gguf.GGUFWriter, model: Path) -> None:
    config = read_json(model, "config")["text_config"]
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    tokenizer = read_json(model, "tokenizer")
    added = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | added
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in added else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges([" ".join(pair) for pair in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(ids["<|im_start|>"])
    writer.add_eos_token_id(ids["<end_of_utterance>"])
    writer.add_add_bos_token(False)


def describe_encoder(writer: gguf.GGUFWriter, model: Path) -> None:
    whole, pixels = read_json(model, "config"), read_json(model, "preprocessor_config")
    config = whole["vision_config"]
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(gguf.VisionProjectorType.IDEFICS3)
    writer.add_vision_block_count(config["num_hidden_layers"])
    writer.add_vision_embedding_length(config["hidden_size"])
    writer.add_vision_feed_forward_length(config["intermediate_size"])
    writer.add_vision_head_count(config["num_attention_heads"])
    writer.add_vision_attention_layernorm_eps(config["layer_norm_eps"])
    writer.add_vision_use_gelu(True)
    writer.add_vision_image_size(config["image_size"])
    writer.add_vision_patch_size(config["patch_size"])
    writer.add_vision_projection_dim(whole["text_config"]["hidden_size"])
    writer.add_vision_projector_scale_factor(whole["scale_factor"])
    writer.add_vision_preproc_image_size(pixels["size"]["longest_edge"])
    writer.add_vision_image_mean(pixels["image_mean"])
    writer.add_vision_image_std(pixels["image_std"])


def renamed(tensors: Tensors, architecture: gguf.MODEL_ARCH) -> Tensors:
    """The tensors that the architecture has, under llama.cpp's names."""
    names = gguf.get_tensor_name_map(architecture, len(tensors))
    return {
        known: tensor
        for name, tensor in tensors.items()
        if (known := names.get_name(name.replace("text_model.", ""), (".weight", ".bias")))
    }


def with_paired_channels(tensors: Tensors, head_size: int) -> Tensors:
    """llama.cpp rotates neighbouring channels of a query or key, where transformers rotates a head's two halves."""
    return tensors | {
        name: weight.reshape(-1, 2, head_size // 2, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
        for name, weight in tensors.items()
        if name.endswith(("attn_q.weight", "attn_k.weight"))
    }


def finish(writer: gguf.GGUFWriter, tensors: Tensors, matrix_type: gguf.GGMLQuantizationType) -> None:
    for name, tensor in tensors.items():
        stored = matrix_type if tensor.ndim == 2 and "position" not in name else gguf.GGMLQuantizationType.F32
        writer.add_tensor(name, gguf.quantize(tensor, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write(model: Path, folder: Path) -> None:
    tensors = {name: tensor.float().numpy() for name, tensor in load_file(model / "model.safetensors").items()}
    head_size = read_json(model, "config")["text_config"]["head_dim"]
    parts = [
        (
            "decoder",
            "llama",
            describe_decoder,
            with_paired_channels(renamed(tensors, gguf.MODEL_ARCH.LLAMA), head_size),
        ),
        ("encoder", "clip", describe_encoder, renamed(tensors, gguf.MODEL_ARCH.MMPROJ)),
    ]
    folder.mkdir(parents=True, exist_ok=True)
    for part, architecture, describe, own_tensors in parts:
        for type_name, matrix_type in TYPES.items():
            writer = gguf.GGUFWriter(folder / f"{part}-{type_name}.gguf", architecture)
            describe(writer, model)
            finish(writer, own_tensors, matrix_type)


if __name__ == "__main__":
    write(Path(snapshot_download(sys.argv[1], allow_patterns=["*.json", "*.safetensors"])), Path(sys.argv[2]))
