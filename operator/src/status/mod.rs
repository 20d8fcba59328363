//! Reports on the tiers and the cluster: looks every few seconds, and writes only what changed.

mod cluster;
mod tier;

use std::{collections::HashMap, fmt::Debug, time::Duration};

use anyhow::Result;
use k8s_openapi::jiff::Timestamp;
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{Patch, PatchParams},
    runtime::reflector::ObjectRef,
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::json;
use tierline_control::{CallError, MetaClient};
use tierline_proto::{NodeStatus, VolumeInfo};

use crate::{
    api::{Condition, MetaStore},
    backoff,
    claims::Owners,
    events::Events,
    fleet::{
        observe::{Caches, Observation},
        pod,
    },
    identity::{self, Identity},
    names,
};

const INTERVAL: Duration = Duration::from_secs(3);
/// The reason of a condition that time alone will mend, and that deserves no warning.
const PROGRESSING: &str = "Progressing";

/// What the meta server knows.
struct Census {
    agents: HashMap<String, NodeStatus>,
    volumes: Vec<VolumeInfo>,
}

impl Census {
    fn take(meta: &MetaClient) -> Result<Self, CallError> {
        let agents = meta.nodes()?.into_iter().map(|node| (node.name.to_string(), node)).collect();
        let mut volumes = Vec::<VolumeInfo>::new();
        loop {
            let page = meta.list_volumes(volumes.last().map(|volume| volume.id))?;
            if page.is_empty() {
                return Ok(Self { agents, volumes });
            }
            volumes.extend(page);
        }
    }
}

pub struct Reporter {
    pub client: Client,
    pub meta: MetaClient,
    pub events: Events,
    pub identity: Identity,
    /// Where the chart's values would put the meta server's state.
    pub asked_store: MetaStore,
    pub caches: Caches,
    pub owners: Owners,
}

impl Reporter {
    pub async fn run(self) {
        loop {
            backoff::persist("report status", || self.report()).await;
            tokio::time::sleep(INTERVAL).await;
        }
    }

    async fn report(&self) -> Result<()> {
        let meta = self.meta.clone();
        let census = tokio::task::spawn_blocking(move || Census::take(&meta)).await?;
        let seen = self.caches.observe();
        let mut outcome = self.report_cluster(&seen, &census).await;
        let agents = census.as_ref().ok().map(|census| &census.agents);
        for tier in &seen.tiers {
            let status = tier::status(tier, &seen.nodes, agents, Timestamp::now());
            self.warn_of(&**tier, &status.conditions).await;
            if tier.status.as_ref() != Some(&status) {
                outcome = outcome.and(self.write(&**tier, status).await);
            }
        }
        outcome
    }

    async fn report_cluster(
        &self,
        seen: &Observation,
        census: &Result<Census, CallError>,
    ) -> Result<()> {
        let Some(cluster) = self.caches.clusters.get(&ObjectRef::new(names::CLUSTER)) else {
            // It is the only way back to the data once the namespace is gone.
            return identity::publish(&self.client, self.identity.record.clone()).await.map(drop);
        };
        if let Some(note) = cluster::ignored_values(&self.asked_store, &cluster.spec.meta) {
            self.events.warn(&*cluster, "MetaStoreIsFixed", &note).await;
        }
        let meta_pod = self.caches.pods.find(|pod| pod::is_component(pod, names::META_COMPONENT));
        let ready = cluster::ready(census.as_ref().err(), meta_pod.and_then(|p| pod::trouble(&p)));

        let earlier = cluster.status.clone().unwrap_or_default();
        let mut status = earlier.clone();
        let (generation, now) = (cluster.metadata.generation, Timestamp::now());
        status.conditions = [("Ready", ready), ("UpToDate", cluster::up_to_date(&seen.nodes))]
            .map(|(type_, verdict)| {
                verdict.into_condition(type_, &earlier.conditions, generation, now)
            })
            .into();
        if let Ok(census) = census {
            status.volumes = census.volumes.len().try_into()?;
            status.unowned_volumes = cluster::unowned(&census.volumes, &self.owners.names().await?);
        }
        self.warn_of(&*cluster, &status.conditions).await;
        if status != earlier {
            self.write(&*cluster, status).await?;
        }
        Ok(())
    }

    async fn warn_of(&self, about: &impl Resource<DynamicType = ()>, conditions: &[Condition]) {
        for condition in conditions {
            if condition.status == "False" && condition.reason != PROGRESSING {
                self.events.warn(about, &condition.reason, &condition.message).await;
            }
        }
    }

    async fn write<K>(&self, object: &K, status: impl Serialize) -> Result<()>
    where
        K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned,
    {
        let api = Api::<K>::all(self.client.clone());
        let patch = Patch::Merge(json!({"status": status}));
        match api.patch_status(&object.name_any(), &PatchParams::default(), &patch).await {
            Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
            written => Ok(written.map(drop)?),
        }
    }
}
