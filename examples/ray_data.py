"""Labels a Ray Data dataset. Needs `pip install "ray[data]"`.

python examples/ray_data.py FOLDER [MODEL]
"""

import sys

from PIL import Image

from prefill_pool.api import Pool

folder, model = sys.argv[1], sys.argv[2] if sys.argv[2:] else "HuggingFaceTB/SmolVLM-256M-Instruct"

# The pool joins the Ray that a program is already in. Here it comes first, and Ray Data joins the one that it starts.
with Pool(model=model, detail="low") as pool:
    import ray.data

    pictures, labels = ray.data.read_images(folder, mode="RGB", include_paths=True), []
    for batch in pictures.iter_batches(batch_size=256):
        images = map(Image.fromarray, batch["image"])
        answers = pool.ask(images, "Which shape is this?", choices=["circle", "square", "triangle"])
        for path, answer in zip(batch["path"], answers, strict=True):
            labels.append({"path": path, "shape": answer.answer, "probability": answer.probability})
    for row in ray.data.from_items(labels).sort("path").take(20):
        print(row)
