"""A SigLIP with seeded random weights, in the real format. A text is up to 23 bytes, and a vector 32 numbers."""

import numpy as np
from safetensors.numpy import save_file

from tests.support.checkpoints import RandomTensors, byte_tokenizer, write_json_files

WIDTH, TOKENS = 32, 24


def write_tiny_siglip(folder, seed=0):
    folder.mkdir(parents=True, exist_ok=True)
    save_file(_weights(seed), folder / "model.safetensors", {"format": "pt"})
    tower = dict(hidden_size=WIDTH, intermediate_size=2 * WIDTH, num_hidden_layers=2, num_attention_heads=2)
    text = tower | dict(vocab_size=258, max_position_embeddings=TOKENS, pad_token_id=256, eos_token_id=257)
    tokenizer = byte_tokenizer(["<pad>", "<eos>"])
    own, end = {"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": "<eos>", "type_id": 0}}
    pair = [own, {"Sequence": {"id": "B", "type_id": 0}}, end]
    tokenizer["post_processor"] = dict(type="TemplateProcessing", single=[own, end], pair=pair)
    tokenizer["post_processor"]["special_tokens"] = {"<eos>": dict(id="<eos>", ids=[257], tokens=["<eos>"])}
    files = {
        "config.json": dict(
            model_type="siglip", text_config=text, vision_config=tower | dict(image_size=32, patch_size=4)
        ),
        "preprocessor_config.json": dict(image_processor_type="SiglipImageProcessor", resample=2)
        | dict(size={"height": 32, "width": 32}, image_mean=[0.4, 0.5, 0.6], image_std=[0.2, 0.3, 0.25]),
        "tokenizer_config.json": dict(tokenizer_class="PreTrainedTokenizerFast", eos_token="<eos>", pad_token="<pad>"),
        "tokenizer.json": tokenizer,
    }
    write_json_files(folder, files)
    return folder


def _weights(seed):
    tensors = RandomTensors(seed)
    add, add_with_bias = tensors.add, tensors.add_with_bias
    add_with_bias("vision_model.embeddings.patch_embedding", WIDTH, 3, 4, 4)
    add("vision_model.embeddings.position_embedding.weight", 64, WIDTH)
    add("vision_model.head.probe", 1, 1, WIDTH, spread=1)
    add("vision_model.head.attention.in_proj_weight", 3 * WIDTH, WIDTH)
    add("vision_model.head.attention.in_proj_bias", 3 * WIDTH, spread=0.1)
    add("text_model.embeddings.token_embedding.weight", 258, WIDTH, spread=1)
    add("text_model.embeddings.position_embedding.weight", TOKENS, WIDTH)
    layers = [f"{tower}_model.encoder.layers.{index}" for tower in ("vision", "text") for index in range(2)]
    norms = ["vision_model.post_layernorm", "vision_model.head.layernorm", "text_model.final_layer_norm"]
    for name in norms + [f"{layer}.layer_norm{which}" for layer in layers for which in (1, 2)]:
        add_with_bias(name, WIDTH, mean=1, spread=0.1)
    squares = [f"{layer}.self_attn.{name}_proj" for layer in layers for name in ("q", "k", "v", "out")]
    for name in [*squares, "vision_model.head.attention.out_proj", "text_model.head"]:
        add_with_bias(name, WIDTH, WIDTH)
    for name in [*layers, "vision_model.head"]:
        add_with_bias(f"{name}.mlp.fc1", 2 * WIDTH, WIDTH)
        add_with_bias(f"{name}.mlp.fc2", WIDTH, 2 * WIDTH)
    return tensors | {name: np.zeros(1, np.float32) for name in ("logit_scale", "logit_bias")}
