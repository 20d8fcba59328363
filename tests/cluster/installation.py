"""The chart and its pods."""

from cluster import EXAMPLES, IMAGE, LAB, REPOSITORY, SYSTEM, Failed, Object, eventually, holds, run


def helm(verb: str, *settings: str) -> str:
    """Installs or upgrades the chart. The lab has the image under the chart's default name."""
    repository, _, tag = IMAGE.rpartition(":")
    image = () if LAB else (f"image.repository={repository}", f"image.tag={tag}")
    create = ["--create-namespace"] if verb == "install" else []
    values = (f"--set-string={setting}" for setting in image + settings)
    chart = REPOSITORY / "charts/tierline"
    return run("helm", verb, "tierline", chart, "-n", SYSTEM.name, *create, *values)


def install() -> str:
    """Installs the chart and the example tiers, and returns what helm and kubectl said."""
    return helm("install") + SYSTEM.kubectl("apply", "-f", EXAMPLES / "tiers.yaml")


def uninstall() -> None:
    """Removes the tests' volumes first, since that takes the operator."""
    SYSTEM.kubectl("delete", "namespaces", "-l", "tierline.dev/test", "--wait=false")
    eventually("every volume to go", lambda: not tierline_volumes())
    SYSTEM.kubectl("delete", "-f", EXAMPLES / "tiers.yaml")
    run("helm", "uninstall", "tierline", "-n", SYSTEM.name)


def tierline_volumes() -> list[Object]:
    volumes = SYSTEM.all("persistentvolumes")
    return [v for v in volumes if v["spec"].get("csi", {}).get("driver") == "csi.tierline.dev"]


def await_settled() -> None:
    def settled() -> bool:
        clusters = SYSTEM.all("storageclusters")
        tiers_ready = all(holds("Ready", tier) for tier in SYSTEM.all("storagetiers"))
        return tiers_ready and any(holds("Ready", c) and holds("UpToDate", c) for c in clusters)

    eventually("every tier and pod to be ready", settled)


def used_bytes() -> int:
    return sum(tier["status"]["usedBytes"] for tier in SYSTEM.all("storagetiers"))


def tiers_are_empty() -> bool:
    """An empty tier still has a page of its own records on each node."""
    tiers = SYSTEM.all("storagetiers")
    return all(node["usedBytes"] <= 4096 for tier in tiers for node in tier["status"]["nodes"])


def pods(component: str, node: str | None = None) -> list[Object]:
    found = SYSTEM.all("pods", "-l", f"app.kubernetes.io/component={component}")
    return [pod for pod in found if node in (None, pod["spec"].get("nodeName"))]


def await_successor(old: Object) -> None:
    component = old["metadata"]["labels"]["app.kubernetes.io/component"]

    def replaced() -> bool:
        found = pods(component, old["spec"]["nodeName"])
        return any(
            p["metadata"]["uid"] != old["metadata"]["uid"] and holds("Ready", p) for p in found
        )

    eventually(f"a new {component} pod", replaced)


def diagnostics() -> str:
    """All that can be had; a part that cannot is replaced by the reason."""
    commands = [
        ["get", "pods,pvc", "--all-namespaces", "-o", "wide"],
        ["get", "storagetiers,storageclusters,pv", "-o", "wide"],
        ["get", "events", "--all-namespaces", "--field-selector", "type=Warning"],
        [
            "logs",
            "-l",
            "app.kubernetes.io/name=tierline",
            "--prefix",
            "--tail=25",
            "--ignore-errors",
        ],
    ]
    parts = []
    for command in commands:
        try:
            parts.append(SYSTEM.kubectl(*command, "--request-timeout=15s"))
        except Failed as error:
            parts.append(str(error))
    return "\n".join(parts)
