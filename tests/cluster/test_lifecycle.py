"""When a volume is made, grown and deleted."""

import installation
from cluster import SYSTEM, Namespace, eventually, run
from manifests import claim, pod, storage_class


def await_volume(namespace: Namespace, claim_name: str = "data") -> str:
    def bound() -> str | None:
        return namespace.get(f"pvc/{claim_name}")["spec"].get("volumeName")

    return eventually("the claim to bind", bound)


def await_gone(volume: str) -> None:
    def gone() -> bool:
        return not SYSTEM.kubectl("get", "pv", volume, "--ignore-not-found")

    eventually(f"{volume} to go", gone)


def test_a_larger_request_raises_the_quota_of_a_running_pod(
    namespace: Namespace, nodes: list[str]
) -> None:
    namespace.apply(claim("16Mi"))
    namespace.start(pod("user", nodes[0]))
    namespace.apply(claim("64Mi"))
    grown = {"storage": "64Mi"}
    eventually(
        "the claim to grow", lambda: namespace.get("pvc/data")["status"]["capacity"] == grown
    )
    size = "df -B1M --output=size /data | tail -1"
    eventually("the pod to see it", lambda: namespace.shell("user", size) == "64")
    namespace.shell("user", "dd if=/dev/zero of=/data/file bs=1M count=40")


def test_a_lazy_class_makes_its_volume_for_the_first_pod(
    namespace: Namespace, nodes: list[str]
) -> None:
    lazy = storage_class(namespace.name) | {"volumeBindingMode": "WaitForFirstConsumer"}
    namespace.apply(lazy, claim(storageClassName=namespace.name))
    namespace.describes("pvc/data", "Pending", "WaitForFirstConsumer")
    namespace.start(pod("user", nodes[0]))
    assert namespace.shell("user", "echo text >/data/file; cat /data/file") == "text"


def test_s8_a_retained_volume_keeps_its_files_for_another_claim(
    namespace: Namespace, nodes: list[str]
) -> None:
    retaining = storage_class(namespace.name) | {"reclaimPolicy": "Retain"}
    namespace.apply(retaining, claim(storageClassName=namespace.name))
    namespace.start(pod("first", nodes[0]))
    namespace.shell("first", "echo kept >/data/file")
    volume = await_volume(namespace)
    namespace.kubectl("delete", "pod/first", "pvc/data")
    SYSTEM.describes(f"pv/{volume}", "Released")

    SYSTEM.kubectl("patch", "pv", volume, "-p", '{"spec": {"claimRef": null}}')
    namespace.apply(claim(storageClassName=namespace.name, volumeName=volume))
    namespace.start(pod("second", nodes[1]))
    assert namespace.shell("second", "cat /data/file") == "kept"
    SYSTEM.kubectl(
        "patch", "pv", volume, "-p", '{"spec": {"persistentVolumeReclaimPolicy": "Delete"}}'
    )


def test_s8_a_volume_deleted_before_its_claim_leaks_nothing(
    namespace: Namespace, nodes: list[str]
) -> None:
    namespace.apply(claim())
    namespace.start(pod("user", nodes[0]))
    namespace.shell("user", "head -c 8M /dev/urandom >/data/file")
    eventually("the tiers' use to rise", lambda: installation.used_bytes() >= 16 << 20)
    volume = await_volume(namespace)
    SYSTEM.kubectl("delete", "pv", volume, "--wait=false")
    namespace.kubectl("delete", "pod/user", "pvc/data")
    await_gone(volume)
    eventually("the tiers to empty", installation.tiers_are_empty)


def test_s9_a_reinstall_finds_the_data_and_finishes_deletions(
    namespace: Namespace, nodes: list[str]
) -> None:
    namespace.apply(claim(), claim(name="unwanted"))
    namespace.start(pod("writer", nodes[0]))
    written = namespace.shell("writer", "head -c 8M /dev/urandom | tee /data/file | sha256sum")
    unwanted = await_volume(namespace, "unwanted")
    namespace.kubectl("delete", "pod/writer")

    run("helm", "uninstall", "tierline", "-n", SYSTEM.name)
    eventually("tierline's pods to go", lambda: not SYSTEM.all("pods"))
    namespace.kubectl("delete", "pvc/unwanted", "--wait=false")
    installation.install()

    namespace.start(pod("reader", nodes[2]))
    assert namespace.shell("reader", "sha256sum </data/file") == written
    await_gone(unwanted)
    installation.await_settled()
