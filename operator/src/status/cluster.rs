//! The StorageCluster's status.

use std::collections::HashSet;

use tierline_control::CallError;
use tierline_proto::VolumeInfo;

use super::PROGRESSING;
use crate::{
    api::{MetaStore, Verdict},
    fleet::observe::NodeView,
};

const MAX_UNOWNED_LISTED: usize = 32;

pub fn ready(failure: Option<&CallError>, pod_trouble: Option<String>) -> Verdict {
    match (failure, pod_trouble) {
        (None, _) => Verdict::yes("MetaServerAnswers", "the meta server answers"),
        (Some(_), Some(trouble)) => {
            Verdict::no("MetaServerDown", format!("the meta server cannot run: {trouble}"))
        }
        (Some(failure @ CallError::Unreachable(_)), None) => {
            Verdict::no(PROGRESSING, failure.to_string())
        }
        (Some(failure), None) => Verdict::no("MetaServerRefuses", failure.to_string()),
    }
}

pub fn up_to_date(nodes: &[NodeView]) -> Verdict {
    let live = || nodes.iter().filter(|node| node.ready);
    for node in live() {
        if let Some((pod, trouble)) = node.pods().find_map(|pod| Some((pod, pod.trouble.as_ref()?)))
        {
            let message = format!("pod {} on {} cannot run: {trouble}", pod.name, node.name);
            return Verdict::no("PodCannotRun", message);
        }
    }
    let behind = |node: &&NodeView| !node.has_its_tiers() || node.pods().any(|pod| pod.outdated);
    match live().find(|node| !node.is_serving()).or_else(|| live().find(behind)) {
        Some(node) => Verdict::no(
            PROGRESSING,
            format!("waiting for the agent and the plugin on {}", node.name),
        ),
        None => Verdict::yes("RolledOut", "every ready node runs the current agent and plugin"),
    }
}

/// The handles of the volumes whose handle and name are both missing from `owned`.
pub fn unowned(volumes: &[VolumeInfo], owned: &HashSet<String>) -> Vec<String> {
    let unclaimed = volumes.iter().filter(|volume| !owned.contains(&volume.spec.name));
    let handles = unclaimed.map(|volume| volume.id.to_string());
    handles.filter(|handle| !owned.contains(handle)).take(MAX_UNOWNED_LISTED).collect()
}

/// Following such values would start the meta server on an empty database.
pub fn ignored_values(asked: &MetaStore, recorded: &MetaStore) -> Option<String> {
    let differs =
        asked.claim != recorded.claim || asked.node.is_some() && asked.node != recorded.node;
    differs.then(|| {
        "the values meta.node and meta.claim are ignored: the metadata stays where the first \
         install put it; set them to match spec.meta"
            .into()
    })
}

#[cfg(test)]
mod tests {
    use tierline_proto::{VolumeId, VolumeSpec};

    use super::*;
    use crate::fleet::rollout::tests::settled_node;

    #[test]
    fn s8_a_volume_with_no_owner_is_reported() {
        let volumes = [(1, "bound"), (2, "being-made"), (3, "left")].map(|(id, name)| VolumeInfo {
            id: VolumeId(id),
            spec: VolumeSpec::new(name, 1),
            used: 0,
            inodes: 1,
        });
        let owned = [VolumeId(1).to_string(), "being-made".into()].into();
        assert_eq!(unowned(&volumes, &owned), [VolumeId(3).to_string()]);
    }

    #[test]
    fn values_that_would_move_the_metadata_are_reported() {
        let on = |node: &str| MetaStore { node: Some(node.into()), claim: None };
        let claim = MetaStore { node: None, claim: Some("state".into()) };
        assert_eq!(ignored_values(&MetaStore::default(), &on("a")), None);
        assert_eq!(ignored_values(&on("a"), &on("a")), None);
        assert!(ignored_values(&on("b"), &on("a")).is_some());
        assert!(ignored_values(&claim, &on("a")).is_some());
    }

    #[test]
    fn a_rollout_says_what_it_waits_for() {
        let mut nodes = [settled_node()];
        assert!(up_to_date(&nodes).holds);
        nodes[0].plugins[0].outdated = true;
        assert_eq!(up_to_date(&nodes).reason, PROGRESSING);
        nodes[0].agents[0].trouble = Some("no such image".into());
        assert_eq!(up_to_date(&nodes).message, "pod agent on node1 cannot run: no such image");
    }
}
