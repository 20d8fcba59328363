//! The choices that are made once: the cluster's id, its key, and where its metadata lives.
//!
//! They are kept twice, in objects that no release owns. The StorageCluster survives the deletion
//! of the namespace, and the Secret survives the deletion of the CRDs. Only the Secret has the key,
//! which nothing on a disk depends on, so a lost key is simply replaced.

use anyhow::{Context, Result};
use k8s_openapi::{
    ByteString,
    api::core::v1::{Node, PersistentVolumeClaim, Secret},
};
use kube::{
    Api, Client, ResourceExt,
    api::{ListParams, ObjectMeta, PostParams},
};
use tierline_proto::{ClusterId, ClusterKey};

use crate::{
    api::{MetaStore, StorageCluster, StorageClusterSpec},
    fleet::node,
    names,
};

/// The Secret's copy of the StorageCluster's spec, as JSON.
const RECORD_ENTRY: &str = "cluster";
/// How many nodes are considered for the meta server.
const MAX_CANDIDATES: u32 = 200;

#[derive(Clone)]
pub struct Identity {
    pub id: ClusterId,
    pub record: StorageClusterSpec,
    pub key: ClusterKey,
    /// Changes when the key does, and says nothing about it.
    pub key_version: String,
}

impl Identity {
    pub async fn establish(client: &Client, asked: &MetaStore) -> Result<Self> {
        let secrets = Api::<Secret>::default_namespaced(client.clone());
        let secret = secrets.get_opt(names::IDENTITY_SECRET).await?;
        let cluster = Api::<StorageCluster>::all(client.clone()).get_opt(names::CLUSTER).await?;
        let record = match (cluster, &secret) {
            (Some(cluster), _) => cluster.spec,
            (None, Some(secret)) => {
                let record = serde_json::from_slice(entry(secret, RECORD_ENTRY)?)?;
                publish(client, record).await?.spec
            }
            (None, None) => publish(client, first_record(client, asked).await?).await?.spec,
        };
        let secret = match secret {
            Some(secret) => secret,
            None => secrets.create(&PostParams::default(), &new_secret(&record)?).await?,
        };
        Ok(Self {
            id: record.cluster_id.parse()?,
            record,
            key: ClusterKey::new(entry(&secret, names::KEY_ENTRY)?)?,
            key_version: secret.uid().unwrap_or_default(),
        })
    }
}

/// Creates the StorageCluster.
pub async fn publish(client: &Client, record: StorageClusterSpec) -> Result<StorageCluster> {
    let cluster = StorageCluster::new(names::CLUSTER, record);
    Ok(Api::all(client.clone()).create(&PostParams::default(), &cluster).await?)
}

fn entry<'a>(secret: &'a Secret, name: &str) -> Result<&'a [u8]> {
    let bytes = secret.data.as_ref().and_then(|data| data.get(name));
    bytes.map(|bytes| &bytes.0[..]).with_context(|| {
        format!("the Secret {} has no {name:?}; delete it to get a new one", secret.name_any())
    })
}

fn new_secret(record: &StorageClusterSpec) -> Result<Secret> {
    let entries = [
        (names::KEY_ENTRY, ClusterKey::generate_secret()?),
        (RECORD_ENTRY, serde_json::to_string(record)?),
    ];
    Ok(Secret {
        metadata: ObjectMeta { name: Some(names::IDENTITY_SECRET.into()), ..Default::default() },
        data: Some(entries.map(|(name, text)| (name.into(), ByteString(text.into()))).into()),
        immutable: Some(true),
        ..Default::default()
    })
}

async fn first_record(client: &Client, asked: &MetaStore) -> Result<StorageClusterSpec> {
    let nodes = Api::<Node>::all(client.clone());
    let mut meta = asked.clone();
    // The choice is for good, so a slip of the keyboard must not be recorded.
    if let Some(name) = &meta.claim {
        let claims = Api::<PersistentVolumeClaim>::default_namespaced(client.clone());
        claims.get_opt(name).await?.with_context(|| {
            format!("meta.claim: this namespace has no claim {name:?}; create it, or name another")
        })?;
    }
    if let Some(name) = &meta.node {
        let named = ListParams::default().fields(&format!("metadata.name={name}"));
        let found = nodes.list(&named).await?.items.pop();
        found.with_context(|| format!("meta.node: there is no node {name:?}; name another"))?;
    } else if meta.claim.is_none() {
        let candidates = nodes.list(&ListParams::default().limit(MAX_CANDIDATES)).await?;
        let chosen = choose_meta_node(&candidates.items);
        meta.node = Some(chosen.context("no Linux node is ready to run the meta server")?);
    }
    Ok(StorageClusterSpec { cluster_id: ClusterId::random()?.to_string(), meta })
}

/// A taint often marks a node that is set aside, or that may be taken away.
fn choose_meta_node(nodes: &[Node]) -> Option<String> {
    let taints = |node: &Node| node.spec.as_ref()?.taints.as_ref().map(Vec::len);
    let usable = nodes.iter().filter(|node| node::is_linux(node) && node::is_ready(node));
    usable.map(|node| (taints(node).unwrap_or(0), node.name_any())).min().map(|(_, name)| name)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn node(name: &str, os: &str, ready: &str, taints: usize) -> Node {
        serde_json::from_value(json!({
            "metadata": {"name": name, "labels": {"kubernetes.io/os": os}},
            "spec": {"taints": vec![json!({"key": "spot", "effect": "NoSchedule"}); taints]},
            "status": {"conditions": [{"type": "Ready", "status": ready}]},
        }))
        .unwrap()
    }

    #[test]
    fn the_meta_server_goes_to_a_ready_linux_node_and_avoids_taints() {
        let nodes = [
            node("a", "windows", "True", 0),
            node("b", "linux", "False", 0),
            node("c", "linux", "True", 1),
            node("d", "linux", "True", 0),
        ];
        assert_eq!(choose_meta_node(&nodes).as_deref(), Some("d"));
        assert_eq!(choose_meta_node(&nodes[..3]).as_deref(), Some("c"));
        assert_eq!(choose_meta_node(&nodes[..2]), None);
    }

    #[test]
    fn s9_the_secret_alone_can_restore_the_record() {
        let meta = MetaStore { node: Some("a".into()), claim: None };
        let record = StorageClusterSpec { cluster_id: ClusterId(7).to_string(), meta };
        let secret = new_secret(&record).unwrap();
        let copy = serde_json::from_slice(entry(&secret, RECORD_ENTRY).unwrap());
        assert_eq!(record, copy.unwrap());
        assert_eq!(secret.metadata.owner_references, None);
    }
}
