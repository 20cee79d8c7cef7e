"""The peer, optimum-intel, answering requests from standard input. Runs in its own environment.

Each input line is `{"requests": [[photo path, question], ...]}`; each output line has their answers and the seconds.
"""

import argparse
import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("exported", type=Path, help="the folder for the exported model, filled on first use")
    parser.add_argument("--int8-weights", action="store_true")
    parser.add_argument("--ov-config", type=json.loads, default={})
    args = parser.parse_args()
    replies, sys.stdout = sys.stdout, sys.stderr

    from optimum.intel import OVModelForVisualCausalLM
    from PIL import Image
    from transformers import AutoProcessor

    if not args.exported.exists():
        model = OVModelForVisualCausalLM.from_pretrained(
            args.model, export=True, compile=False, load_in_8bit=args.int8_weights
        )
        model.save_pretrained(args.exported)
    model = OVModelForVisualCausalLM.from_pretrained(args.exported, ov_config=args.ov_config)
    processor = AutoProcessor.from_pretrained(args.model)

    def prepare(request: list[str]) -> dict[str, object]:
        photo, question = request
        messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        return processor(text=text, images=[Image.open(photo)], return_tensors="pt")

    def answer(inputs: dict[str, object]) -> str:
        return processor.decode(model.generate(**inputs, max_new_tokens=1, do_sample=False)[0, -1:])

    print("{}", file=replies, flush=True)
    with ThreadPoolExecutor(1) as ahead:  # so that the peer, too, resizes the next photo while it infers
        for line in sys.stdin:
            started = time.perf_counter()
            answers = [answer(inputs) for inputs in ahead.map(prepare, json.loads(line)["requests"])]
            print(json.dumps({"answers": answers, "seconds": time.perf_counter() - started}), file=replies, flush=True)


if __name__ == "__main__":
    main()
