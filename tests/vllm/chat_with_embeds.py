"""For vLLM's Python: answers the chats in a JSON file. It takes a model's folder, that file and an output."""

import json
import sys
from pathlib import Path


def main(model, chats, output):
    from vllm import LLM, SamplingParams

    llm = LLM(
        model,
        dtype="float32",
        enable_mm_embeds=True,
        enforce_eager=True,
        max_model_len=1024,
        max_num_batched_tokens=1024,
        max_num_seqs=1,
        kv_cache_memory_bytes=64 << 20,
        skip_mm_profiling=True,
        enable_prefix_caching=False,
    )
    answers = []
    for chat in json.loads(Path(chats).read_text()):
        sampling = SamplingParams(temperature=0, max_tokens=chat["max_tokens"], logprobs=5, ignore_eos=True)
        [result] = llm.chat(chat["messages"], sampling, chat_template_content_format="openai", use_tqdm=False)
        [answer] = result.outputs
        tops = [sorted((rival.logprob for rival in top.values()), reverse=True)[:5] for top in answer.logprobs]
        answers.append({"prompt": result.prompt_token_ids, "tokens": list(answer.token_ids), "logprobs": tops})
    Path(output).write_text(json.dumps(answers))


if __name__ == "__main__":
    main(*sys.argv[1:])
