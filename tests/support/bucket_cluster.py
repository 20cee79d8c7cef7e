"""A head without workers, two nodes, and a fourth host with SeaweedFS and Redis."""

import contextlib
import io
import json
import tempfile

import numpy as np
from PIL import Image

from tests.support.archive_bytes import tar_bytes
from tests.support.cluster import HEAD, NODE, OTHER_NODE, STORE, Cluster
from tests.support.processes import COMMAND, wait_for
from tests.support.s3 import S3Server
from tests.support.samples import drawing


def photo(seed, side):
    """A JPEG of grainy patches. With a side of 400 pixels it has about 110 kB, as ImageNet's have on average."""
    grain = np.random.default_rng(seed).integers(-90, 90, (side, side, 3), np.int16)
    pixels = (np.asarray(drawing(seed, (side, side))) + grain).clip(0, 255).astype(np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


class BucketCluster(Cluster):
    def __init__(self, model):
        super().__init__((HEAD, NODE, OTHER_NODE, STORE))
        self._model = model

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            stack.push(super().__exit__)
            super().__enter__()
            self.store = self.inside(STORE, lambda: S3Server(self.folder / "store", STORE).start())
            self.environment = {name: it for name, it in self.environment.items() if not name.startswith("AWS_")}
            self.environment |= self.store.environment | {"AWS_EC2_METADATA_DISABLED": "true"}
            self.environment["PREFILL_POOL_MEDIA_PREFIXES"] = json.dumps(["s3://bucket/in"])
            self.environment["PREFILL_POOL_OUTPUT_PREFIXES"] = json.dumps(["s3://bucket/out"])
            self.start_redis(STORE)
            self.start()
            stack.pop_all()
        return self

    def start(self):
        """Each time, the head has nothing on its disk from before."""
        disk = tempfile.mkdtemp(dir=self.folder)
        self.environment["XDG_STATE_HOME"] = disk
        self.start_head(cores=0)
        for host in (NODE, OTHER_NODE):
            self.start_node(disk, host)
        self.serve("--model", self._model, "--precision", "f32", "--detail", "low", "--state-dir", f"{disk}/server")
        wait_for(lambda: [worker["state"] for worker in self.get("/stats")["workers"]] == ["ready"] * 2)

    def put_shards(self, name, shards, pictures, picture_of):
        """Returns their size in bytes. `picture_of` is given a seed."""
        size_bytes = 0
        for shard in range(shards):
            data = tar_bytes({f"{it:06}.jpg": picture_of([shard, it]) for it in range(pictures // shards)})
            self.inside(STORE, self.store.put, f"in/{name}/{shard:03}.tar", data)
            size_bytes += len(data)
        return size_bytes

    def ask(self, name, *flags, output=None, tokens=2):
        """From the store's host, which stands for a laptop."""
        places = f"s3://bucket/in/{name}", "Red?", "-o", f"s3://bucket/out/{output or name}.jsonl"
        laptop = f"XDG_STATE_HOME={self.folder}/laptop"
        return self.spawn(STORE, "env", laptop, COMMAND, "ask", *places, "--max-tokens", tokens, *flags)

    def table(self, name):
        return [json.loads(line) for line in self.inside(STORE, self.store.get, f"out/{name}.jsonl").splitlines()]
