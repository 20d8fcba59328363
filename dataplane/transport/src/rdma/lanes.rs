//! The queue pairs of one connection, one for each port of the client.
//!
//! The holder stripes a range over them, waits until its NICs have every acknowledgement, and only
//! then replies on the connection. A lane serves no other connection, so closing the lanes fences
//! all that this connection's requests exposed.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tierline_memory::{Buffer, Pool, View};

use super::choice::choose_partner;
use super::fabric::{Fabric, Source};
use super::registry::Registry;
use super::verbs::{QueuePair, Registration};
use super::window::Window;
use crate::DevicePieces;
use crate::error::violation;
use crate::limits::{MAX_PORTS, PROBE_BYTES, STRIPE_BYTES, WRITE_PATIENCE};
use crate::path::{Fault, Meter, Meters, Path};
use crate::session::Responder;
use crate::wire::{Endpoint, LaneFault, LaneKey, Reply, Target};

pub struct Lanes {
    open: BTreeMap<u8, Lane>,
    fabric: Arc<Fabric>,
    /// Counts stripes, so that small transfers take the lanes in turn too.
    stripes: usize,
}

struct Lane {
    queue_pair: QueuePair,
    registry: Arc<Registry>,
}

/// Keeps bytes unchanged while a NIC reads them.
type Owner = Arc<dyn Send + Sync>;

/// The bytes of one RDMA WRITE.
#[cfg_attr(not(feature = "rdma"), expect(dead_code))]
pub struct Stripe {
    pub registration: Arc<Registration>,
    pub addresses: Range<u64>,
    _owner: Owner,
}

impl Lanes {
    pub fn new(fabric: Arc<Fabric>) -> Self {
        Self { open: BTreeMap::new(), fabric, stripes: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub fn port_name(&self, lane: u8) -> String {
        self.fabric.port_name(lane)
    }

    /// The client's ports that have no lane.
    pub fn missing(&self) -> Vec<u8> {
        (0..self.fabric.ports.len() as u8).filter(|lane| !self.open.contains_key(lane)).collect()
    }

    /// For lanes with no transfer under way.
    pub fn close_where(&mut self, unwanted: impl Fn(u8) -> bool) {
        self.open.retain(|lane, _| !unwanted(*lane));
    }

    /// Closes every lane, and only then lets go of `exposed`, which the peer was told to write to.
    pub fn fence<T>(&mut self, exposed: &mut Vec<T>) {
        if !self.close_all() {
            exposed.drain(..).for_each(std::mem::forget);
        }
        exposed.clear();
    }

    /// Whether the peer can no longer write through any of them.
    pub fn close_all(&mut self) -> bool {
        let mut fenced = true;
        for lane in std::mem::take(&mut self.open).into_values() {
            if let Err(error) = lane.queue_pair.destroy() {
                tracing::error!("cannot fence a queue pair, so its buffers are lost: {error}");
                fenced = false;
            }
        }
        fenced
    }

    fn create(&mut self, lane: u8, port: usize, source: Source) -> io::Result<Endpoint> {
        let registry = self.fabric.ports[port].registry.clone();
        let Source { number, gid_index, address, .. } = source;
        let queue_pair = QueuePair::new(&registry.device, number, gid_index, address)?;
        let endpoint = queue_pair.endpoint();
        self.open.insert(lane, Lane { queue_pair, registry });
        Ok(endpoint)
    }

    /// The client's first step.
    pub fn offer(&mut self, lane: u8) -> io::Result<Endpoint> {
        let port = usize::from(lane);
        self.create(lane, port, self.fabric.ports[port].setting.resolve()?)
    }

    /// The holder's answer to an offer.
    pub fn accept(&mut self, lane: u8, theirs: &Endpoint) -> io::Result<Endpoint> {
        if usize::from(lane) >= MAX_PORTS {
            return Err(violation(format!("a node may use at most {MAX_PORTS} ports")));
        }
        let ports = self.fabric.ports.iter().enumerate();
        let up: Vec<_> =
            ports.filter_map(|(at, port)| Some((at, port.setting.resolve().ok()?))).collect();
        let addresses: Vec<_> = up.iter().map(|(_, source)| source.address).collect();
        let (port, source) = choose_partner(&addresses, &theirs.port, lane)
            .map(|partner| up[partner])
            .ok_or_else(|| io::Error::other("it has no working port on that kind of network"))?;
        let ours = self.create(lane, port, source)?;
        self.join(lane, theirs).map(|()| ours)
    }

    /// Each end's last step.
    pub fn join(&mut self, lane: u8, theirs: &Endpoint) -> io::Result<()> {
        self.lane(lane)?.queue_pair.connect(theirs)
    }

    fn lane(&mut self, lane: u8) -> io::Result<&mut Lane> {
        self.open.get_mut(&lane).ok_or_else(|| violation(format!("lane {lane} is not open")))
    }

    fn keys(&self) -> impl Iterator<Item = LaneKey> {
        self.open.iter().map(|(&lane, open)| LaneKey { lane, key: open.registry.pool.remote_key() })
    }

    pub fn target_on(&self, lane: u8, buffer: &Buffer) -> Target {
        memory_target(buffer, self.keys().filter(|key| key.lane == lane))
    }

    pub fn send_probe(&mut self, target: &Target) -> Result<(), Fault> {
        self.write(&self.fabric.probe.clone(), target, 0)
    }

    /// Names `len` bytes from `at` on in `window`, if a lane reaches them.
    pub fn target_in(&self, window: &Window, at: u64, len: usize) -> Option<Target> {
        let (mut address, mut keys) = (None, Vec::new());
        for (&lane, open) in &self.open {
            if let Some((registration, start)) = window.reach(&open.registry.device, at, len) {
                keys.push(LaneKey { lane, key: registration.remote_key() });
                address = Some(start);
            }
        }
        Some(Target::Memory { address: address?, keys })
    }

    /// `target`, with only the lanes that can read `pieces`, if there are any.
    pub fn narrow(&self, target: &Target, pieces: &DevicePieces) -> Option<Target> {
        let Target::Memory { address, keys } = target else { return None };
        let reads = |key: &LaneKey| {
            let device = &self.open.get(&key.lane)?.registry.device;
            pieces.window.reach(device, pieces.at, pieces.range.len()).map(|_| *key)
        };
        let keys: Vec<_> = keys.iter().filter_map(reads).collect();
        (!keys.is_empty()).then_some(Target::Memory { address: *address, keys })
    }

    pub fn write_from_device(
        &mut self,
        pieces: &DevicePieces,
        target: &Target,
        offset: u32,
    ) -> Result<(), Fault> {
        let len = pieces.range.len();
        let locate = |registry: &Registry| {
            let reached = pieces.window.reach(&registry.device, pieces.at, len);
            reached.ok_or_else(|| io::Error::other("the GPU's memory is no longer registered"))
        };
        self.write_stripes(len, locate, &pieces.owner, target, offset)
    }

    pub fn write(&mut self, bytes: &View, target: &Target, offset: u32) -> Result<(), Fault> {
        let locate = |registry: &Registry| {
            Ok((registry.for_sending(bytes.region())?, bytes.as_ptr().addr() as u64))
        };
        let owner: Owner = Arc::new(bytes.clone());
        self.write_stripes(bytes.len(), locate, &owner, target, offset)
    }

    /// Posts every stripe, and then waits for all of them.
    fn write_stripes(
        &mut self,
        len: usize,
        locate: impl Fn(&Registry) -> io::Result<(Arc<Registration>, u64)>,
        owner: &Owner,
        target: &Target,
        offset: u32,
    ) -> Result<(), Fault> {
        let (address, keys) = match target {
            Target::Memory { address, keys } if !keys.is_empty() => (*address, keys),
            _ => return Err(violation("a target names no lane").into()),
        };
        let failed =
            |lane| move |error| Fault::Lane(LaneFault { lane, reason: format!("{error}") });
        let stripes = len.div_ceil(STRIPE_BYTES);
        let turns = || keys.iter().cycle().skip(self.stripes % keys.len()).take(stripes);
        let used: Vec<LaneKey> = turns().take(keys.len()).copied().collect();
        self.stripes = self.stripes.wrapping_add(stripes);

        for (first, &LaneKey { lane, key }) in used.iter().enumerate() {
            let Lane { queue_pair, registry } = self.lane(lane)?;
            let (registration, from) = locate(registry).map_err(failed(lane))?;
            for start in (first..stripes).step_by(used.len()).map(|stripe| stripe * STRIPE_BYTES) {
                let addresses = from + start as u64..from + len.min(start + STRIPE_BYTES) as u64;
                let (registration, _owner) = (registration.clone(), owner.clone());
                let to = address.wrapping_add(u64::from(offset) + start as u64);
                let stripe = Stripe { registration, addresses, _owner };
                queue_pair.post_write(stripe, to, key).map_err(failed(lane))?;
            }
        }
        let deadline = Instant::now() + WRITE_PATIENCE;
        for LaneKey { lane, .. } in used {
            self.lane(lane)?.queue_pair.finish_writes(deadline).map_err(failed(lane))?;
        }
        Ok(())
    }
}

fn memory_target(buffer: &Buffer, keys: impl Iterator<Item = LaneKey>) -> Target {
    Target::Memory { address: buffer.as_ptr().expose_provenance() as u64, keys: keys.collect() }
}

impl Path for Lanes {
    fn target(&self, buffer: &Buffer) -> Target {
        memory_target(buffer, self.keys())
    }

    fn send(
        &mut self,
        responder: &Responder,
        reply: &Reply,
        bytes: &View,
        target: &Target,
        offset: u32,
    ) -> Result<(), Fault> {
        self.write(bytes, target, offset)?;
        Ok(responder.reply(reply)?)
    }

    /// The bytes were placed before the reply was sent.
    fn receive(&self, _: &mut dyn Read, _: &mut [u8]) -> io::Result<()> {
        Ok(())
    }

    fn meter<'a>(&self, meters: &'a Meters) -> &'a Meter {
        &meters.rdma
    }
}

/// Never zero, and with a period that no packet size divides.
pub(super) fn probe_pattern() -> impl Iterator<Item = u8> {
    (1..=251).cycle().take(PROBE_BYTES)
}

/// Cleared, since it may hold the pattern of an earlier test.
pub fn probe_buffer(pool: &Pool) -> Option<Buffer> {
    let mut buffer = pool.take(PROBE_BYTES, Duration::ZERO)?;
    buffer.fill(0);
    Some(buffer)
}

pub fn is_probe(buffer: &Buffer) -> bool {
    buffer.iter().copied().eq(probe_pattern())
}
