//! Kubernetes events, each said once.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::api::core::v1::ObjectReference;
use kube::{
    Client, Resource,
    runtime::events::{Event, EventType, Recorder, Reporter},
};
use parking_lot::Mutex;

use crate::names;

/// The API server forgets an event after an hour, so a lasting problem must be said again.
const REPEAT_AFTER: Duration = Duration::from_secs(20 * 60);
/// Past this many, the memory of what was said starts afresh.
const MAX_REMEMBERED: usize = 4096;
/// The API server's limit.
const MAX_NOTE_BYTES: usize = 1024;

/// An object's uid, and a note about it.
type Saying = (Option<String>, String);

#[derive(Clone)]
pub struct Events {
    client: Client,
    reporter: Reporter,
    said: Arc<Mutex<HashMap<Saying, Instant>>>,
}

impl Events {
    pub fn new(client: Client, pod_name: String) -> Self {
        let reporter = Reporter { controller: names::OPERATOR.into(), instance: Some(pod_name) };
        Self { client, reporter, said: Arc::default() }
    }

    pub async fn tell(&self, about: &impl Resource<DynamicType = ()>, reason: &str, note: &str) {
        self.publish(about.object_ref(&()), EventType::Normal, reason, note).await;
    }

    pub async fn warn(&self, about: &impl Resource<DynamicType = ()>, reason: &str, note: &str) {
        self.publish(about.object_ref(&()), EventType::Warning, reason, note).await;
    }

    /// An event that cannot be written goes to the log alone: no work waits for one.
    async fn publish(&self, about: ObjectReference, type_: EventType, reason: &str, note: &str) {
        let note = &note[..note.floor_char_boundary(MAX_NOTE_BYTES)];
        let saying = (about.uid.clone(), note.to_owned());
        if self.said.lock().get(&saying).is_some_and(|at| at.elapsed() < REPEAT_AFTER) {
            return;
        }
        tracing::info!(kind = about.kind, name = about.name, note, "{reason}");
        let event = Event {
            type_,
            reason: reason.into(),
            note: Some(note.into()),
            action: "Reconcile".into(),
            secondary: None,
        };
        // A recorder that is kept folds a new note into the last event that had its reason.
        let recorder = Recorder::new(self.client.clone(), self.reporter.clone());
        if let Err(error) = recorder.publish(&event, &about).await {
            tracing::warn!("cannot write that event: {error}");
            return;
        }
        let mut said = self.said.lock();
        if said.len() >= MAX_REMEMBERED {
            said.clear();
        }
        said.insert(saying, Instant::now());
    }
}
