"""The examples, from start to end. The test runs this story, and the demo tells it."""

import json
import re
import textwrap
from pathlib import Path

import installation
from cluster import (
    EXAMPLES,
    IMAGE,
    LAB,
    SYSTEM,
    Namespace,
    Object,
    eventually,
    holds,
    schedulable_nodes,
)
from manifests import HOSTNAME

MIB = 1 << 20
DATASET_BYTES = 80 * MIB
REPLICAS = 2


def say(text: str) -> None:
    print(f"\n# {text}")


def show(output: str) -> str:
    print(textwrap.indent(output.rstrip(), "    "))
    return output


def apply_example(namespace: Namespace, flag: str, path: Path, node: str | None = None) -> None:
    rendered = namespace.kubectl("apply", "--dry-run=client", flag, path, "-o", "json")
    manifest = json.loads(rendered)
    things = manifest.get("items", [manifest])
    for pod in (thing["spec"]["template"]["spec"] for thing in things if thing["kind"] == "Job"):
        if node:
            pod["nodeSelector"] = {HOSTNAME: node}
        if LAB:
            lend_python(pod)
    show(namespace.apply(*things))


def lend_python(pod: Object) -> None:
    """The lab cannot pull PyTorch's image, but its nodes have tests/lab/python-env's folder."""
    container = pod["containers"][0]
    container["image"] = IMAGE
    container["env"].append({"name": "PATH", "value": "/opt/python/bin:/usr/bin"})
    container["volumeMounts"].append({"name": "python", "mountPath": "/opt/python"})
    pod["volumes"].append({"name": "python", "hostPath": {"path": "/cache/python"}})


def await_job(namespace: Namespace, name: str) -> dict[str, str]:
    """Returns the log of each of its pods, by node."""

    def ended() -> Object | None:
        job = namespace.get(f"job/{name}")
        return job if holds("Complete", job) or holds("Failed", job) else None

    job = eventually(f"the Job {name} to end", ended)
    logs = {}
    for pod in namespace.all("pods", "-l", f"job-name={name}"):
        node = namespace.get(f"node/{pod['spec']['nodeName']}")["metadata"]["labels"][HOSTNAME]
        print(f"  {pod['metadata']['name']}, on {node}:")
        logs[node] = show(namespace.kubectl("logs", pod["metadata"]["name"]))
    assert holds("Complete", job), f"the Job {name} failed"
    return logs


def epoch(log: str, number: int) -> tuple[float, str]:
    """Its loss, and the digest of the weights after it."""
    found = re.search(rf"^epoch {number}, loss (\S+), weights (\w+)$", log, re.MULTILINE)
    assert found, f"no epoch {number} in {log}"
    return float(found[1]), found[2]


def train_resume_and_delete(namespace: Namespace) -> None:
    say("Claim a volume, and train on it with pods on two nodes.")
    show(namespace.kubectl("apply", "-f", EXAMPLES / "claim.yaml"))
    apply_example(namespace, "-k", EXAMPLES / "training")
    logs = await_job(namespace, "train")
    assert len(logs) == 2, "the pods shared a node"
    (loss, weights), (_, other_weights) = (epoch(log, 2) for log in logs.values())
    assert weights == other_weights

    say(f"The tiers now hold {REPLICAS} copies of the dataset and the checkpoint.")
    eventually(
        "the tiers' use to rise", lambda: installation.used_bytes() >= REPLICAS * DATASET_BYTES
    )
    show(SYSTEM.kubectl("get", "storagetiers"))

    third = next(node for node in schedulable_nodes() if node not in logs)
    say(f"Resume from the checkpoint on {third}, which has not run the job.")
    apply_example(namespace, "-f", EXAMPLES / "training/resume.yaml", third)
    log = await_job(namespace, "resume")[third]
    assert f"resumed after epoch 2, weights {weights}" in log
    assert "wrote" not in log, "it did not find the dataset"
    assert epoch(log, 4)[0] < epoch(log, 3)[0] < loss

    say("Delete the claim, and its blocks are freed.")
    show(namespace.kubectl("delete", "job/train", "job/resume", "pvc/training-data"))
    eventually("the volume to go", lambda: not installation.tierline_volumes())
    eventually("the tiers to empty", installation.tiers_are_empty)
    show(SYSTEM.kubectl("get", "storagetiers"))


def demo() -> None:
    say("Install the chart, and add the tiers of examples/tiers.yaml.")
    show(installation.install())
    installation.await_settled()
    show(SYSTEM.kubectl("get", "pods", "-o", "wide"))
    train_resume_and_delete(Namespace.fresh())
    installation.uninstall()
    say("Done: the third node went on from the very weights that the first two saved.")


if __name__ == "__main__":
    demo()
