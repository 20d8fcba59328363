//! Leader election on a Lease. No clocks are compared: a lease lapses when it is seen not to change.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use k8s_openapi::{
    api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::MicroTime, jiff::Timestamp,
};
use kube::{Api, Client, api::PostParams};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::{backoff::explain, names};

const TERM: Duration = Duration::from_secs(30);
/// A leader stops this long after its last renewal began, well before another may start.
const RENEW_DEADLINE: Duration = Duration::from_secs(22);
const RENEW_INTERVAL: Duration = Duration::from_secs(4);
const CAMPAIGN_INTERVAL: Duration = Duration::from_secs(1);
/// A new leader's first deadline counts from up to this long after its lease was written.
const CALL_TIMEOUT: Duration = Duration::from_secs(6);
const _: () = assert!(RENEW_DEADLINE.as_secs() + CALL_TIMEOUT.as_secs() < TERM.as_secs());

pub struct Election {
    leases: Api<Lease>,
    candidate: String,
}

fn holder(lease: &Lease) -> Option<&str> {
    lease.spec.as_ref()?.holder_identity.as_deref().filter(|holder| !holder.is_empty())
}

fn may_take(holder: Option<&str>, candidate: &str, unchanged_for: Duration) -> bool {
    holder.is_none_or(|holder| holder == candidate) || unchanged_for > TERM
}

impl Election {
    pub fn new(client: Client, candidate: String) -> Self {
        Self { leases: Api::default_namespaced(client), candidate }
    }

    pub async fn win(&self) {
        let mut last_change = (None, Instant::now());
        loop {
            match timeout(CALL_TIMEOUT, self.campaign(&mut last_change)).await {
                Ok(Ok(true)) => return,
                Ok(Ok(false)) => {}
                Ok(Err(error)) => tracing::warn!("cannot take the lease: {}", explain(&error)),
                Err(_) => tracing::warn!("cannot take the lease: the API server is silent"),
            }
            sleep(CAMPAIGN_INTERVAL).await;
        }
    }

    /// Renews the lease, and returns once this process can no longer be sure that it leads.
    pub async fn keep(&self) -> anyhow::Error {
        let mut deadline = Instant::now() + RENEW_DEADLINE;
        loop {
            let renewal = async {
                sleep(RENEW_INTERVAL).await;
                (Instant::now(), timeout(CALL_TIMEOUT, self.renew()).await)
            };
            match timeout_at(deadline, renewal).await {
                Ok((began, Ok(Ok(true)))) => deadline = began + RENEW_DEADLINE,
                Ok((_, Ok(Ok(false)))) => return anyhow!("another operator has taken the lease"),
                Ok((_, Ok(Err(error)))) => tracing::warn!("cannot renew: {}", explain(&error)),
                Ok((_, Err(_))) => tracing::warn!("cannot renew: the API server is silent"),
                Err(_) => return anyhow!("the lease was not renewed in time"),
            }
        }
    }

    /// Lets a successor start at once.
    pub async fn resign(&self) -> Result<()> {
        let release = async {
            match self.leases.get_opt(names::OPERATOR).await? {
                Some(lease) if holder(&lease) == Some(&self.candidate) => {
                    self.write(lease, None).await
                }
                _ => Ok(()),
            }
        };
        timeout(CALL_TIMEOUT, release).await?.context("cannot give up the lease")
    }

    async fn campaign(&self, last_change: &mut (Option<String>, Instant)) -> Result<bool> {
        let lease = self.leases.get_opt(names::OPERATOR).await?.unwrap_or_default();
        if lease.metadata.resource_version != last_change.0 {
            *last_change = (lease.metadata.resource_version.clone(), Instant::now());
        }
        self.take(lease, last_change.1.elapsed()).await
    }

    async fn renew(&self) -> Result<bool> {
        let lease = self.leases.get_opt(names::OPERATOR).await?.unwrap_or_default();
        self.take(lease, Duration::ZERO).await
    }

    async fn take(&self, lease: Lease, unchanged_for: Duration) -> Result<bool> {
        if !may_take(holder(&lease), &self.candidate, unchanged_for) {
            return Ok(false);
        }
        self.write(lease, Some(self.candidate.clone())).await?;
        Ok(true)
    }

    /// Fails if the lease has changed since it was read.
    async fn write(&self, mut lease: Lease, holder: Option<String>) -> Result<()> {
        lease.metadata.name = Some(names::OPERATOR.into());
        let spec = lease.spec.get_or_insert_default();
        spec.holder_identity = holder;
        spec.lease_duration_seconds = Some(TERM.as_secs().try_into()?);
        spec.renew_time = Some(MicroTime(Timestamp::now()));
        if lease.metadata.resource_version.is_some() {
            self.leases.replace(names::OPERATOR, &PostParams::default(), &lease).await?;
        } else {
            self.leases.create(&PostParams::default(), &lease).await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lease_is_taken_only_when_free_ours_or_lapsed() {
        assert!(may_take(None, "a", Duration::ZERO));
        assert!(may_take(Some("a"), "a", Duration::ZERO));
        assert!(!may_take(Some("b"), "a", TERM));
        assert!(may_take(Some("b"), "a", TERM + Duration::from_secs(1)));
    }
}
