import psutil
import pytest

from tests.support.cluster import HEAD, NODE, Cluster
from tests.support.processes import COMMAND, wait_for
from tests.support.samples import assert_same, chat, drawing, encoded, image, read_bodies, read_rows, write_batch

pytestmark = [pytest.mark.ray, pytest.mark.namespaces, pytest.mark.redis_server]


def test_a_node_joins_during_a_batch_shares_encodings_and_dies(tiny_model, tmp_path, alone):
    def workers_on(host):
        return [worker for worker in cluster.get("/stats")["workers"] if worker["node"] == host]

    photos, lines = 10, 300
    for seed in range(photos):
        drawing(seed).save(tmp_path / f"{seed}.bmp")
    # The first lines have earlier chats' pixels in other files: the router cannot know who has them, and Redis must.
    bodies = [chat(image(f"{line % photos}.bmp"), f"{line}", max_tokens=4) for line in range(lines)]
    bodies[photos:] = [body | {"cache_salt": f"{line}"} for line, body in enumerate(bodies[photos:])]
    batch, output = write_batch(tmp_path / "in.jsonl", bodies), tmp_path / "out.jsonl"
    with Cluster() as cluster:
        cluster.start_head()
        cluster.serve("--model", tiny_model, "--precision", "f32", "--state-dir", tmp_path / "state")
        assert encoded(*(cluster.chat(chat(image(seed), "What?")) for seed in range(photos))) == 5 * photos

        # The head's worker is frozen meanwhile, so that the batch is unfinished however fast this machine is.
        [on_head] = workers_on(HEAD)
        (frozen := psutil.Process(on_head["pid"])).suspend()
        submit = cluster.spawn(HEAD, COMMAND, "submit", batch, "-o", output)
        cluster.start_node(hidden=tmp_path)
        [on_node] = wait_for(lambda: [worker for worker in workers_on(NODE) if worker["tiles_encoded"] >= 200])
        cluster.kill(NODE)
        frozen.resume()
        assert submit.wait() == 0, cluster.log.read_text()
        wait_for(lambda: not workers_on(NODE))

        answers, stats = read_bodies(output), cluster.get("/stats")
        assert [row["custom_id"] for row in read_rows(output)] == [f"id-{line}" for line in range(lines)]
        assert {answer["prefill_pool"]["worker"] for answer in answers} == {on_head["id"], on_node["id"]}
        assert on_node["id"] in {answer["prefill_pool"]["worker"] for answer in answers[:photos]}
        assert encoded(*answers[:photos]) == 0 and stats["tiles"]["redis_hits"]
        assert stats["requests"]["completed"] == photos + lines
        checked = [*range(photos), *range(photos, lines, 7)]
        undisturbed = alone(*(chat(image(line % photos), f"{line}", max_tokens=4) for line in checked))
        assert_same([answers[line] for line in checked], undisturbed)
        assert cluster.password not in cluster.log.read_text() + str(stats)
