"""vLLM as a contestant. Its arguments are the model's folder, and those of `LLM` as JSON.

With `"int8": FOLDER` among them, it runs an int8 checkpoint, which it writes there on first use.
With `"isa"`, it picks its kernels as on a CPU with only that instruction set.
"""

import json
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.contestants.protocol import TEMPLATE_OPTIONS, Answer, Answerer, Request, conversation, serve

_FLOAT_LAYERS = ["lm_head", "re:.*modality_projection.*"]


def write_int8_checkpoint(model: Path, folder: Path) -> None:
    """vLLM cannot quantise dense layers as it loads, but runs W8A8 checkpoints: a scale a row, and one a token."""
    import torch
    from safetensors.torch import load_file, save_file

    draft = folder.with_suffix(".draft")
    shutil.copytree(model, draft, ignore=shutil.ignore_patterns("*.safetensors", "onnx"), dirs_exist_ok=True)
    tensors = load_file(model / "model.safetensors")
    for name in [name for name, tensor in tensors.items() if ".layers." in name and tensor.ndim == 2]:
        weight = tensors[name].float()
        tensors[f"{name}_scale"] = scale = weight.abs().amax(1, keepdim=True).clamp(min=1e-8) / 127
        tensors[name] = (weight / scale).round().to(torch.int8)
    save_file(tensors, draft / "model.safetensors")

    int8 = {"num_bits": 8, "type": "int"}
    scheme = {
        "targets": ["Linear"],
        "weights": int8 | {"strategy": "channel", "dynamic": False, "symmetric": True},
        # Symmetric ones would go to an AMX kernel that refuses the encoder's inputs, which have three axes.
        "input_activations": int8 | {"strategy": "token", "dynamic": True, "symmetric": False},
    }
    config = json.loads((model / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "config_groups": {"all": scheme},
        "ignore": _FLOAT_LAYERS,
    }
    (draft / "config.json").write_text(json.dumps(config))
    draft.rename(folder)


def hide_newer_instructions(isa: str) -> None:
    """vLLM has no switch for its own kernels. It chooses among them by asking PyTorch what the CPU has."""
    import torch

    for feature in ["amx_tile", "avx512_bf16", *["avx512"] * (isa == "avx2")]:
        setattr(torch.cpu, f"_is_{feature}_supported", lambda: False)


def load(model: Path, settings: dict[str, Any]) -> Answerer:
    if isa := settings.pop("isa"):
        hide_newer_instructions(isa)
    from PIL import Image
    from transformers import AutoProcessor
    from vllm import LLM, SamplingParams

    processor = AutoProcessor.from_pretrained(model)
    if int8 := settings.pop("int8", None):
        if not Path(int8).exists():
            write_int8_checkpoint(model, Path(int8))
        model = Path(int8)
    llm = LLM(str(model), **settings)

    def answer(requests: Sequence[Request], tokens: int) -> list[Answer]:
        # Each photo is decoded once, and its path as a uuid spares vLLM from hashing the pixels for every question.
        photos = {photo: Image.open(photo).convert("RGB") for photo in {request.photo for request in requests}}
        prompts = [
            {
                "prompt": processor.apply_chat_template(conversation(question), **TEMPLATE_OPTIONS),
                "multi_modal_data": {"image": photos[photo]},
                "multi_modal_uuids": {"image": [photo]},
            }
            for photo, question in requests
        ]
        outputs = llm.generate(
            prompts, SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True), use_tqdm=False
        )
        return [Answer(o.outputs[0].text, len(o.prompt_token_ids), len(o.outputs[0].token_ids)) for o in outputs]

    return answer


if __name__ == "__main__":
    serve(lambda: load(Path(sys.argv[1]), json.loads(sys.argv[2])))
