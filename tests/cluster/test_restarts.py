"""Mounts and data outlive the pods and the nodes that serve them."""

from contextlib import suppress

import pytest

import installation
from cluster import LAB, SYSTEM, Failed, Namespace, eventually, holds, run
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


class BusyPod:
    def __init__(self, namespace: Namespace, nodes: list[str]) -> None:
        self.namespace = namespace
        namespace.apply(claim())
        namespace.start(pod("busy", nodes[0], BUSY_WITH_OPEN_FILES), pod("witness", nodes[1]))
        self.node = namespace.get("pod/busy")["spec"]["nodeName"]
        self.await_progress()

    def phase(self) -> str:
        return self.namespace.get("pod/busy")["status"]["phase"]

    def steps(self) -> int:
        assert self.phase() == "Running", self.namespace.kubectl("logs", "busy")
        return int(self.namespace.shell("busy", "touch /tmp/steps; wc -l </tmp/steps"))

    def await_progress(self) -> None:
        before = self.steps()
        eventually("the pod to go on", lambda: self.steps() > before + 2)

    def stop_and_check(self) -> None:
        """It saw no error, and another node reads all that it wrote."""
        # The container may end before `touch` has reported back.
        with suppress(Failed):
            self.namespace.shell("busy", "touch /tmp/stop")
        eventually("the pod to end", lambda: self.phase() != "Running")
        assert (self.phase(), self.namespace.kubectl("logs", "busy")) == ("Succeeded", "")
        self.namespace.shell("witness", "cmp /data/original /data/copy")
        *numbers, last = self.namespace.shell("witness", "cat /data/lines").split("\n")
        assert numbers
        assert (numbers, last) == ([str(n + 1) for n in range(len(numbers))], "end")


def test_open_files_see_no_error_while_the_serving_pods_are_deleted(
    namespace: Namespace, nodes: list[str]
) -> None:
    busy = BusyPod(namespace, nodes)
    # The agent goes twice: only then does the mount depend on what the new plugin was handed.
    for component in ("agent", "plugin", "agent", "meta"):
        [old] = installation.pods(component, None if component == "meta" else busy.node)
        SYSTEM.kubectl("delete", "pod", old["metadata"]["name"])
        installation.await_successor(old)
        busy.await_progress()
        eventually("the plugin", lambda: holds("Ready", installation.pods("plugin", busy.node)[0]))
    busy.stop_and_check()


def test_open_files_see_no_error_while_an_upgrade_replaces_every_agent_and_plugin(
    namespace: Namespace, nodes: list[str]
) -> None:
    busy = BusyPod(namespace, nodes)
    old_pods = installation.pods("agent") + installation.pods("plugin")
    installation.helm(
        "upgrade", "resources.agent.requests.cpu=101m", "resources.plugin.requests.cpu=11m"
    )
    for old in old_pods:
        installation.await_successor(old)
    installation.await_settled()
    busy.await_progress()
    busy.stop_and_check()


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
