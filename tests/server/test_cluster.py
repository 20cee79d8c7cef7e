import psutil
import pytest

from tests.support.cluster import HEAD, NODE, Cluster
from tests.support.processes import COMMAND, wait_for
from tests.support.samples import assert_same, chat, drawing, encoded, image, read_bodies, read_rows, write_batch

pytestmark = [pytest.mark.ray, pytest.mark.namespaces, pytest.mark.redis_server]


def test_nodes_share_encodings_join_and_die_during_batches(tiny_model, tmp_path, alone):
    def submit(name, bodies):
        output = tmp_path / f"{name}.out"
        return cluster.spawn(HEAD, COMMAND, "submit", write_batch(tmp_path / name, bodies), "-o", output), output

    def nodes():
        return {worker["id"]: worker["node"] for worker in cluster.get("/stats")["workers"]}

    def answered_on(bodies):
        return [node_of[body["prefill_pool"]["worker"]] for body in bodies]

    def node_has_encoded(tiles):
        return any(w["node"] == NODE and w["tiles_encoded"] >= tiles for w in cluster.get("/stats")["workers"])

    for seed in range(60):
        for suffix in ("png", "bmp"):
            drawing(seed).save(tmp_path / f"{seed}.{suffix}")
    with Cluster() as cluster:
        cluster.start_head()
        cluster.start_node(hidden=tmp_path)
        cluster.serve("--model", tiny_model, "--precision", "f32", "--state-dir", tmp_path / "state")
        node_of = nodes()

        # Equal pixels in other files: the router cannot know who has them, and Redis must.
        answers = []
        for suffix, seeds in [("png", range(60)), ("bmp", range(59, -1, -1))]:
            process, output = submit(suffix, [chat(image(f"{seed}.{suffix}"), "What?") for seed in seeds])
            assert process.wait() == 0, cluster.log.read_text()
            answers.append(read_bodies(output))
        first, second = answers[0], answers[1][::-1]
        assert set(answered_on(first)) == {HEAD, NODE} and answered_on(first) != answered_on(second)
        assert (encoded(*first), encoded(*second)) == (300, 0) and cluster.get("/stats")["tiles"]["redis_hits"]
        assert_same(second, alone(*(chat(image(seed), "What?") for seed in range(60))))

        # The head's worker is frozen meanwhile, so that the batch is unfinished however fast this machine is.
        cluster.kill(NODE)
        wait_for(lambda: NODE not in nodes().values())
        bodies = [chat(image(f"{line % 60}.png"), f"{line}", cache_salt=f"{line}", max_tokens=4) for line in range(450)]
        process, output = submit("long", bodies)
        wait_for(lambda: cluster.get("/v1/batches")["data"][0]["request_counts"].get("total") == 450)
        head_worker = psutil.Process(cluster.get("/stats")["workers"][0]["pid"])
        head_worker.suspend()
        cluster.start_node(hidden=tmp_path)
        wait_for(lambda: node_has_encoded(300))
        node_of |= nodes()
        cluster.kill(NODE)
        assert cluster.get("/stats")["requests"]["completed"] < 120 + 450 - 100
        head_worker.resume()
        assert process.wait() == 0, cluster.log.read_text()

        assert [row["custom_id"] for row in read_rows(output)] == [f"id-{line}" for line in range(450)]
        assert set(answered_on(read_bodies(output))) == {HEAD, NODE}
        assert cluster.get("/stats")["requests"]["completed"] == 120 + 450
        undisturbed = (chat(image(line % 60), f"{line}", max_tokens=4) for line in range(0, 450, 7))
        assert_same(read_bodies(output)[::7], alone(*undisturbed))
        assert cluster.password not in cluster.log.read_text() + str(cluster.get("/stats"))
