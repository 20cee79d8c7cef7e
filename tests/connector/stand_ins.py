"""What vLLM hands to the connector and the middleware, and its part in calling them."""

import json
from types import SimpleNamespace as Fields

from prefill_pool_vllm.bodies import Rewriter
from prefill_pool_vllm.embeddings import Embeddings
from prefill_pool_vllm.loads import Loads
from prefill_pool_vllm.redis_reader import RedisReader
from prefill_pool_vllm.served import Served
from tests.support.samples import chat, image

CHAT = "/v1/chat/completions"
TOKENS = 5 * 16  # of a drawing, on the tiny model


def vllm_config(folder, options=None, role="ec_consumer", model_type="idefics3", processor_options=None, **changes):
    model = {"model": str(folder), "revision": None, "dtype": "torch.float32"}
    model |= dict.fromkeys(["hf_overrides", "hf_config_path", "quantization"]) | changes
    multimodal = Fields(mm_processor_kwargs=processor_options, media_io_kwargs={})
    extra = {"redis": "redis://127.0.0.1:1"} | (options or {})
    return Fields(
        model_config=Fields(**model, hf_config=Fields(model_type=model_type), multimodal_config=multimodal),
        ec_transfer_config=Fields(ec_role=role, ec_connector_extra_config=extra, engine_id="secret"),
        load_config=Fields(load_format="auto"),
        lora_config=None,
    )


class Engine:
    def __init__(self, folder, redis, **config):
        """`redis` is a URL, or a client that stands for the connection."""
        served = Served(vllm_config(folder, **config))
        self.rewriter = Rewriter(served.tiling, served.secret, allows_embeds=False)
        self.reader = RedisReader(redis)
        if not isinstance(redis, str):
            self.reader._connect = lambda: redis
        self.reader.check()
        self.loads = Loads(Embeddings(self.reader, served.acceptable_traits()), served.secret)

    def rewritten(self, body, path=CHAT):
        return json.loads(self.rewriter.rewritten(path, json.dumps(body).encode()))

    def uuid(self, picture, **fields):
        return self.rewritten(chat(image(picture), **fields))["messages"][0]["content"][0].get("uuid")

    def has(self, identifier, salt=None, tokens=TOKENS):
        features = [Fields(identifier="another"), Fields(identifier=identifier)]
        self.loads.consider(
            Fields(cache_salt=salt, mm_features=features, get_num_encoder_embeds=[1, tokens].__getitem__)
        )
        return self.loads.has(identifier)

    def load(self, identifier, **request):
        """One step. None for a miss."""
        is_hit = self.has(identifier, **request)
        self.loads.allocate(identifier)
        delivered = self.loads.end_step()
        assert list(delivered) == [identifier] * is_hit
        return delivered.get(identifier)
