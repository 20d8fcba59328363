"""Mounts and data outlive the pods and the nodes that serve them."""

import pytest

import installation
from cluster import LAB, SYSTEM, Namespace, eventually, holds, run
from manifests import claim, pod, storage_class

# Until /tmp/stop appears, one process numbers the lines of a file that it never flushes, while
# another copies a file past the page cache. Each opens its files once. Any error ends the pod.
BUSY_WITH_OPEN_FILES = """
head -c 8M /dev/urandom >/data/original
mkfifo /tmp/silence
(
    exec >/data/lines 3<>/tmp/silence
    line=0
    until [[ -e /tmp/stop ]]; do echo $((++line)); read -t 0.05 -u 3 || true; done
    echo end
) &
exec 3</data/original 4>/data/copy
until [[ -e /tmp/stop ]]; do
    dd iflag=direct,fullblock bs=4K count=1 status=none <&3 >&4
    echo step >>/tmp/steps
    sleep 0.1
done
dd bs=1M status=none <&3 >&4
wait $!
"""


def test_open_files_see_no_error_while_the_serving_pods_are_deleted(
    namespace: Namespace, nodes: list[str]
) -> None:
    namespace.apply(claim())
    namespace.start(pod("busy", nodes[0], BUSY_WITH_OPEN_FILES), pod("witness", nodes[1]))
    node = namespace.get("pod/busy")["spec"]["nodeName"]

    def steps() -> int:
        assert holds("Ready", namespace.get("pod/busy")), namespace.kubectl("logs", "busy")
        return int(namespace.shell("busy", "touch /tmp/steps; wc -l </tmp/steps"))

    def await_progress() -> None:
        before = steps()
        eventually("the pod to go on", lambda: steps() > before + 2)

    await_progress()
    # The agent goes twice: only then does the mount depend on what the new plugin was handed.
    for component, where in (("agent", node), ("plugin", node), ("agent", node), ("meta", None)):
        [old] = installation.pods(component, where)
        SYSTEM.kubectl("delete", "pod", old["metadata"]["name"])
        installation.await_successor(old)
        await_progress()
        eventually("the plugin", lambda: holds("Ready", installation.pods("plugin", node)[0]))

    namespace.shell("busy", "touch /tmp/stop")
    eventually("the pod to end", lambda: namespace.get("pod/busy")["status"]["phase"] != "Running")
    assert namespace.kubectl("logs", "busy") == ""
    assert namespace.get("pod/busy")["status"]["phase"] == "Succeeded"
    namespace.shell("witness", "cmp /data/original /data/copy")
    *numbers, last = namespace.shell("witness", "cat /data/lines").split("\n")
    assert numbers
    assert (numbers, last) == ([str(n + 1) for n in range(len(numbers))], "end")


@pytest.mark.skipif(not LAB, reason="only the lab can crash a node")
def test_a_synced_file_outlives_a_crash_of_its_only_node(
    namespace: Namespace, nodes: list[str]
) -> None:
    namespace.apply(
        storage_class(namespace.name, replicas="1"), claim(storageClassName=namespace.name)
    )
    namespace.start(pod("writer", nodes[2]))
    script = "head -c 10M /dev/urandom | tee /data/file | sha256sum; sync /data/file"
    written = namespace.shell("writer", script)

    # That takes its DRAM tiers too.
    run(LAB, "stop-node", nodes[2])
    run(LAB, "start-node", nodes[2])

    namespace.start(pod("reader", nodes[2]))
    assert namespace.shell("reader", "sha256sum </data/file") == written
    installation.await_settled()
