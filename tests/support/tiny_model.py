"""A SmolVLM with seeded random weights, in the real format, that answers in a millisecond.

A tile is 32 pixels and 16 tokens, and a picture up to 2 x 2 tiles and one more. Each byte of text is a token.
"""

from pathlib import Path

from safetensors.numpy import save_file

from tests.support.checkpoints import RandomTensors, byte_tokenizer, write_json_files

TEMPLATE = (
    "<|im_start|>{% for message in messages %}{{ message.role | capitalize }}:"
    "{{ ' ' if message.content[0].type == 'text' }}"
    "{% for part in message.content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}"
    "<end_of_utterance>\n{% endfor %}{{ 'Assistant:' if add_generation_prompt }}"
)
SPECIAL_TOKENS = ["<|im_start|>", "<end_of_utterance>", "<image>", "<fake_token_around_image>", "<global-img>"] + [
    f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)
]
VOCABULARY, CONTEXT = 256 + len(SPECIAL_TOKENS), 1024
WIDTH, VISION_WIDTH, LAYERS = 64, 32, 2


def write_tiny_model(folder: Path, seed=0, takes_video=False) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    save_file(_weights(seed), folder / "model.safetensors", {"format": "pt"})
    text = dict(model_type="llama", vocab_size=VOCABULARY, hidden_size=WIDTH, intermediate_size=2 * WIDTH)
    text |= dict(num_hidden_layers=LAYERS, num_attention_heads=2, num_key_value_heads=1, head_dim=32)
    text |= dict(max_position_embeddings=CONTEXT, rope_theta=1000.0, pad_token_id=256)
    vision = dict(hidden_size=VISION_WIDTH, intermediate_size=2 * VISION_WIDTH, num_hidden_layers=LAYERS)
    vision |= dict(num_attention_heads=2, image_size=32, patch_size=4)
    files = {
        "config.json": dict(model_type="idefics3", text_config=text, vision_config=vision, scale_factor=2)
        | dict(image_token_id=258, pad_token_id=256, tie_word_embeddings=False),
        "preprocessor_config.json": dict(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
        | dict(image_processor_type="Idefics3ImageProcessor", image_mean=[0.4, 0.5, 0.6], image_std=[0.2, 0.3, 0.25]),
        "processor_config.json": dict(processor_class="Idefics3Processor", image_seq_len=16),
        "generation_config.json": dict(eos_token_id=257),
        "chat_template.json": dict(chat_template=TEMPLATE),
        "tokenizer_config.json": dict(tokenizer_class="PreTrainedTokenizerFast", eos_token="<end_of_utterance>"),
        "tokenizer.json": byte_tokenizer(SPECIAL_TOKENS),
    }
    if takes_video:
        files["config.json"]["model_type"] = "smolvlm"
        sampling = dict(fps=1, max_frames=12, video_size={"longest_edge": 32})
        files["preprocessor_config.json"] |= dict(image_processor_type="SmolVLMImageProcessor", video_sampling=sampling)
        files["processor_config.json"]["processor_class"] = "SmolVLMProcessor"
    write_json_files(folder, files)
    return folder


def _weights(seed):
    tensors = RandomTensors(seed)
    add, add_with_bias = tensors.add, tensors.add_with_bias
    vision, text = "model.vision_model", "model.text_model"
    add_with_bias(f"{vision}.embeddings.patch_embedding", VISION_WIDTH, 3, 4, 4)
    add(f"{vision}.embeddings.position_embedding.weight", 64, VISION_WIDTH)
    add_with_bias(f"{vision}.post_layernorm", VISION_WIDTH, mean=1, spread=0.1)
    add("model.connector.modality_projection.proj.weight", WIDTH, 4 * VISION_WIDTH)
    add(f"{text}.embed_tokens.weight", VOCABULARY, WIDTH, spread=0.5)
    add(f"{text}.norm.weight", WIDTH, mean=1, spread=0.1)
    add("lm_head.weight", VOCABULARY, WIDTH, spread=0.3)
    for index in range(LAYERS):
        layer = f"{vision}.encoder.layers.{index}"
        for name in ("layer_norm1", "layer_norm2"):
            add_with_bias(f"{layer}.{name}", VISION_WIDTH, mean=1, spread=0.1)
        for name in ("q", "k", "v", "out"):
            add_with_bias(f"{layer}.self_attn.{name}_proj", VISION_WIDTH, VISION_WIDTH)
        add_with_bias(f"{layer}.mlp.fc1", 2 * VISION_WIDTH, VISION_WIDTH)
        add_with_bias(f"{layer}.mlp.fc2", VISION_WIDTH, 2 * VISION_WIDTH)
        layer = f"{text}.layers.{index}"
        for name in ("input_layernorm", "post_attention_layernorm"):
            add(f"{layer}.{name}.weight", WIDTH, mean=1, spread=0.1)
        for name, outputs in dict(q=WIDTH, k=32, v=32, o=WIDTH).items():
            add(f"{layer}.self_attn.{name}_proj.weight", outputs, WIDTH, spread=0.17)
        for name, shape in dict(gate=(2 * WIDTH, WIDTH), up=(2 * WIDTH, WIDTH), down=(WIDTH, 2 * WIDTH)).items():
            add(f"{layer}.mlp.{name}_proj.weight", *shape)
    return tensors
