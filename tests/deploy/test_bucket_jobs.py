"""Jobs from bucket to bucket on a real cluster, whose nodes read their own media."""

from functools import partial

import pytest

from tests.support.bucket_cluster import BucketCluster, photo
from tests.support.cluster import HEAD, NODE, OTHER_NODE
from tests.support.processes import wait_for
from tests.support.s3 import SECRET

pytestmark = [pytest.mark.ray, pytest.mark.thorough, pytest.mark.namespaces, pytest.mark.redis_server, pytest.mark.weed]

PICTURES = 4200


@pytest.mark.timeout(900)
def test_only_names_and_answers_pass_the_head_and_a_job_outlives_a_node_and_the_head(tiny_model):
    def answered():
        return cluster.get("/v1/batches")["data"][0]["request_counts"]["completed"]

    with BucketCluster(tiny_model) as cluster:
        media_bytes = cluster.put_shards("photos", 6, PICTURES, partial(photo, side=400))
        before_bytes = cluster.traffic_bytes(HEAD)
        assert cluster.ask("photos", "--on-server").wait() == 0, cluster.log.read_text()
        print("The head's share:", share := (cluster.traffic_bytes(HEAD) - before_bytes) / media_bytes)
        assert all(worker["tiles_encoded"] > PICTURES / 10 for worker in cluster.get("/stats")["workers"])

        laptop = cluster.ask("photos", "--on-server", output="disturbed")
        wait_for(lambda: len(cluster.get("/v1/batches")["data"]) == 2 and answered() > PICTURES / 10)
        laptop.kill()
        cluster.kill(NODE)
        wait_for(lambda: answered() > PICTURES / 2)
        assert answered() < PICTURES
        for host in (HEAD, OTHER_NODE):
            cluster.kill(host)
        cluster.start()
        assert cluster.ask("photos", "--on-server", output="disturbed").wait() == 0, cluster.log.read_text()
        [progress] = [batch["progress"] for batch in cluster.get("/v1/batches")["data"]]
        print("After the head's death:", progress)
        assert progress["kept"] > PICTURES / 10 and progress["kept"] + progress["answered"] == PICTURES

        del cluster.environment["PREFILL_POOL_SERVER"], cluster.environment["PREFILL_POOL_REDIS"]
        alone = "--model", tiny_model, "--precision", "f32", "--detail", "low", "--in-process"
        assert cluster.ask("photos", *alone, output="local").wait() == 0, cluster.log.read_text()
        local = cluster.table("local")
        assert len(local) == PICTURES and len({row["answer"] for row in local}) > 5
        assert cluster.table("photos") == local and cluster.table("disturbed") == local
        logs = [
            cluster.log,
            *(path for path in (cluster.folder / "ray").glob("session_2*/logs/**/*") if path.is_file()),
        ]
        assert len(logs) > 20 and not [path for path in logs if SECRET.encode() in path.read_bytes()]
        assert share < 0.01
