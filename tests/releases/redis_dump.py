"""A Redis's keys in a file. Redis's own dump would not do: its KV expires in a day, and older servers refuse it."""

import json

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file


def dump_redis(client, path):
    strings, sorted_sets = {}, {}
    for key in map(bytes.decode, client.keys()):
        if client.type(key) == b"zset":
            sorted_sets[key] = {name.decode(): score for name, score in client.zrange(key, 0, -1, withscores=True)}
        else:
            strings[key] = np.frombuffer(client.get(key), np.uint8)
    save_file(strings, path, {"sorted_sets": json.dumps(sorted_sets)})


def restore_redis(client, path):
    with safe_open(path, "numpy") as file:
        client.mset({key: tensor.tobytes() for key, tensor in file.get_tensors().items()})
        for key, scores in json.loads(file.metadata()["sorted_sets"]).items():
            client.zadd(key, scores)
