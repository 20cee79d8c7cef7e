"""Labels the pictures in a Parquet file's column `image`, on a server's pool. Needs `pip install "ray[data]"`.

prefill-pool serve --model HuggingFaceTB/SmolVLM-256M-Instruct --detail low &
python examples/ray_data.py PRODUCTS.parquet OUTPUT_FOLDER
"""

import sys
from pathlib import Path

from pydantic import BaseModel, Field

from prefill_pool.api import AskStage, Pool


class Listing(BaseModel, extra="forbid"):
    caption: str = Field(max_length=60)
    colour: str = Field(max_length=20)
    filled: bool


QUESTIONS = [
    {"name": "shape", "text": "Which shape is this?", "choices": ["circle", "square", "triangle"]},
    {"name": "listing", "text": "Describe the shape.", "schema": Listing},
]

source, target = (str(Path(argument).absolute()) for argument in sys.argv[1:])

# Joining the pool connects this program to the server's Ray, which Ray Data then runs on.
with Pool(pool="default"):
    import ray.data

    ray.data.read_parquet(source).map_batches(
        AskStage,
        fn_constructor_kwargs={"media_column": "image", "questions": QUESTIONS, "pool": "default"},
        batch_format="pyarrow",
        batch_size=256,
        compute=ray.data.ActorPoolStrategy(size=1),
        num_cpus=0.25,  # It mostly waits for the pool.
    ).write_parquet(target)
