//! StorageCluster: the operator's record of the installation.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Condition;

/// What was chosen at the first install. The operator writes it, and an uninstall keeps it.
#[derive(CustomResource, Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "tierline.dev",
    version = "v1alpha1",
    kind = "StorageCluster",
    category = "tierline",
    status = "StorageClusterStatus",
    doc = "The identity and health of the tierline installation.",
    printcolumn = r#"{"name":"Meta node","type":"string","jsonPath":".spec.meta.node"}"#,
    printcolumn = r#"{"name":"Volumes","type":"integer","jsonPath":".status.volumes"}"#,
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].status"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "self == oldSelf",
    "message": "spec cannot change: the data on the nodes belongs to this cluster id and meta store",
}]))]
pub struct StorageClusterSpec {
    /// Agents refuse a meta server with another id.
    #[schemars(pattern("^[0-9a-f]{32}$"))]
    pub cluster_id: String,
    pub meta: MetaStore,
}

/// Where the meta server keeps its state.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct MetaStore {
    /// The node that it runs on. With no claim, the state is in /var/lib/tierline/meta there.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// A PersistentVolumeClaim in the operator's namespace.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub claim: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct StorageClusterStatus {
    /// Ready: the meta server answers. UpToDate: every node runs what it should.
    #[serde(default)]
    pub conditions: Vec<Condition>,
    /// How many volumes the meta server holds.
    #[serde(default)]
    pub volumes: i64,
    /// The handles of up to 32 volumes that no PersistentVolume names. They are never deleted.
    #[serde(default)]
    pub unowned_volumes: Vec<String>,
}
