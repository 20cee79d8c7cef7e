"""optimum-intel as a contestant. Its arguments are the model's folder, and the keywords of `load` as JSON."""

import json
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.contestants.protocol import TEMPLATE_OPTIONS, Answer, Answerer, Request, conversation, serve


def export(model: str, folder: Path, int8_weights: bool) -> None:
    from optimum.intel import OVModelForVisualCausalLM

    exported = OVModelForVisualCausalLM.from_pretrained(model, export=True, compile=False, load_in_8bit=int8_weights)
    exported.save_pretrained(folder.with_suffix(".draft"))
    folder.with_suffix(".draft").rename(folder)


def quantise(model: str, exported: Path, folder: Path, photos: Sequence[str]) -> None:
    """Gives the encoder int8 weights and activations, calibrated on the photos, and the rest int8 weights."""
    import nncf
    import numpy as np
    from optimum import intel
    from optimum.intel.openvino.quantization import OVCalibrationDataset
    from PIL import Image
    from transformers import AutoProcessor

    original = intel.OVModelForVisualCausalLM.from_pretrained(exported, compile=False)
    processor = AutoProcessor.from_pretrained(model).image_processor
    side = original.config.vision_config.image_size // original.config.vision_config.patch_size

    def encoder_inputs(photo: str) -> dict[str, Any]:
        tile = processor([Image.open(photo).convert("RGB")], do_image_splitting=False, return_tensors="np")
        return {
            "pixel_values": tile["pixel_values"][0],
            "patch_attention_mask": np.ones((1, side, side), bool),
            "patch_position_ids": np.arange(side * side)[None],
        }

    samples = nncf.Dataset([encoder_inputs(photo) for photo in photos])
    recipe = intel.OVPipelineQuantizationConfig(
        {"vision_embeddings_model": intel.OVQuantizationConfig(num_samples=len(photos))},
        default_config=intel.OVWeightQuantizationConfig(bits=8, sym=True),
    )
    intel.OVQuantizer(original).quantize(
        OVCalibrationDataset({"vision_embeddings_model": samples}),
        save_directory=folder.with_suffix(".draft"),
        ov_config=intel.OVConfig(quantization_config=recipe),
    )
    folder.with_suffix(".draft").rename(folder)


def load(
    model: str,
    exported: str,
    int8_weights: bool = False,
    int8: str = "",
    calibration: Sequence[str] = (),
    **options: Any,
) -> Answerer:
    """`exported` and `int8`, for the calibrated model, are folders that are filled on first use."""
    from optimum.intel import OVModelForVisualCausalLM
    from PIL import Image
    from transformers import AutoProcessor

    if not Path(exported).exists():
        export(model, Path(exported), int8_weights)
    if int8 and not Path(int8).exists():
        quantise(model, Path(exported), Path(int8), calibration)
    network = OVModelForVisualCausalLM.from_pretrained(int8 or exported, **options)
    processor = AutoProcessor.from_pretrained(model, use_fast=True)
    ahead = ThreadPoolExecutor(1)  # so that it, too, resizes the next photo while it infers

    def prepare(request: Request) -> Any:
        text = processor.apply_chat_template(conversation(request.question), **TEMPLATE_OPTIONS)
        return processor(text=text, images=[Image.open(request.photo).convert("RGB")], return_tensors="pt")

    def answer_one(inputs: Any, tokens: int) -> Answer:
        prompt_tokens = inputs["input_ids"].shape[1]
        output = network.generate(**inputs, max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False)[
            0, prompt_tokens:
        ]
        return Answer(processor.decode(output, skip_special_tokens=True), prompt_tokens, len(output))

    def answer(requests: Sequence[Request], tokens: int) -> list[Answer]:
        return [answer_one(inputs, tokens) for inputs in ahead.map(prepare, requests)]

    return answer


if __name__ == "__main__":
    serve(lambda: load(sys.argv[1], **json.loads(sys.argv[2])))
