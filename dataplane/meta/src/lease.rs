//! Which node may be caching which inode, and the events that take that right away.
//!
//! A revoked lease stays in the table until its event is acknowledged. So whatever changes that
//! inode meanwhile finds it, and waits for the same event.

use std::collections::{HashMap, VecDeque, hash_map::Entry};
use std::{mem, time::Instant};

use tierline_proto::limits::LEASE_TERM;
use tierline_proto::{Event, Events, Ino, MetaError, NodeId, Ticket, VolumeId};

use crate::{Result, invalid};

/// About 30 MiB of the server's memory. Past this, a node is told to forget everything.
pub const MAX_LEASES_PER_NODE: usize = 200_000;
/// A node that lets this many leases or events wait for its acknowledgement is not renewed.
const MAX_BACKLOG: usize = 2 * MAX_LEASES_PER_NODE;
const EVENTS_PER_POLL: usize = 8192;

pub type File = (VolumeId, Ino);

#[derive(Clone, Copy, PartialEq)]
enum Lease {
    Held,
    /// By the event of this number.
    Revoked(u64),
}

/// The events that must be acknowledged before a change is answered.
#[derive(Debug, Default)]
pub struct Barrier(Vec<(Ticket, u64)>);

/// One ticket's leases.
struct Holder {
    ticket: Ticket,
    /// `None` once they have lapsed.
    expiry: Option<Instant>,
    leases: HashMap<File, Lease>,
    /// How many of them are not revoked.
    held: usize,
    /// Those after `acknowledged`, each with the database's next serial before its cause.
    events: VecDeque<(Event, u64)>,
    acknowledged: u64,
}

impl Holder {
    /// Returns the event's number.
    fn queue(&mut self, event: Event, serial: u64) -> u64 {
        self.events.push_back((event, serial));
        self.acknowledged + self.events.len() as u64
    }
}

/// The nodes that have a lease, held or revoked, on each inode.
#[derive(Default)]
struct Index(HashMap<File, Vec<NodeId>>);

impl Index {
    fn nodes(&self, file: File) -> impl Iterator<Item = NodeId> {
        self.0.get(&file).into_iter().flatten().copied()
    }

    fn remove(&mut self, file: File, node: NodeId) {
        if let Entry::Occupied(mut nodes) = self.0.entry(file) {
            nodes.get_mut().retain(|other| *other != node);
            if nodes.get().is_empty() {
                nodes.remove();
            }
        }
    }
}

#[derive(Default)]
pub struct Leases {
    holders: HashMap<NodeId, Holder>,
    index: Index,
    /// Nodes whose polls have something new to say.
    news: Vec<NodeId>,
}

impl Leases {
    /// Ends the leases of the node's earlier ticket.
    pub fn open(&mut self, ticket: Ticket, now: Instant) {
        self.close(ticket.node);
        let (leases, events) = Default::default();
        let expiry = Some(now + LEASE_TERM);
        let holder = Holder { ticket, expiry, leases, held: 0, events, acknowledged: 0 };
        self.holders.insert(ticket.node, holder);
    }

    pub fn close(&mut self, node: NodeId) {
        self.lapse(node);
        self.holders.remove(&node);
        self.news.push(node);
    }

    fn lapse(&mut self, node: NodeId) {
        let Some(holder) = self.holders.get_mut(&node) else { return };
        mem::take(&mut holder.leases).into_keys().for_each(|file| self.index.remove(file, node));
        holder.acknowledged += mem::take(&mut holder.events).len() as u64;
        (holder.expiry, holder.held) = (None, 0);
    }

    pub fn expire(&mut self, now: Instant) {
        let due = |holder: &&Holder| holder.expiry.is_some_and(|expiry| expiry <= now);
        let due: Vec<_> = self.holders.values().filter(due).map(|holder| holder.ticket).collect();
        due.into_iter().for_each(|ticket| self.lapse(ticket.node));
    }

    /// A node whose leases have lapsed gets none: its next poll will void all that it has heard.
    pub fn grant(&mut self, node: NodeId, file: File, serial: u64) {
        if self.holders.get(&node).is_some_and(|holder| holder.held >= MAX_LEASES_PER_NODE) {
            self.revoke_all(node, serial);
        }
        let Some(holder) = self.holders.get_mut(&node) else { return };
        if holder.expiry.is_some() {
            let earlier = holder.leases.insert(file, Lease::Held);
            holder.held += usize::from(earlier != Some(Lease::Held));
            if earlier.is_none() {
                self.index.0.entry(file).or_default().push(node);
            }
        }
    }

    pub fn revoke(
        &mut self,
        files: impl IntoIterator<Item = File>,
        spared: Option<NodeId>,
        serial: u64,
    ) -> Barrier {
        let mut barrier = Barrier::default();
        for file in files {
            for node in self.index.nodes(file).filter(|node| Some(*node) != spared) {
                let Some(holder) = self.holders.get_mut(&node) else { continue };
                let number = match holder.leases.get(&file) {
                    Some(Lease::Revoked(number)) => *number,
                    _ => {
                        let number = holder.queue(Event::Revoke(file.0, file.1), serial);
                        holder.leases.insert(file, Lease::Revoked(number));
                        holder.held -= 1;
                        self.news.push(node);
                        number
                    }
                };
                barrier.0.push((holder.ticket, number));
            }
        }
        barrier
    }

    pub fn revoke_all(&mut self, node: NodeId, serial: u64) {
        let Some(holder) = self.holders.get_mut(&node) else { return };
        let number = holder.queue(Event::RevokeAll, serial);
        let held = holder.leases.values_mut().filter(|lease| **lease == Lease::Held);
        held.for_each(|lease| *lease = Lease::Revoked(number));
        holder.held = 0;
        self.news.push(node);
    }

    /// Takes a poll's acknowledgement, and renews the node's leases.
    pub fn renew(
        &mut self,
        node: NodeId,
        acknowledged: u64,
        now: Instant,
        serial: u64,
    ) -> Result<()> {
        self.acknowledge(node, acknowledged)?;
        let holder = self.holders.get(&node).ok_or(MetaError::Rejoin)?;
        if holder.leases.len().max(holder.events.len()) > MAX_BACKLOG {
            return Err(MetaError::Rejoin);
        }
        if holder.expiry.is_none_or(|expiry| expiry <= now) {
            self.lapse(node);
            self.revoke_all(node, serial);
        }
        self.holders.entry(node).and_modify(|holder| holder.expiry = Some(now + LEASE_TERM));
        Ok(())
    }

    fn acknowledge(&mut self, node: NodeId, through: u64) -> Result<()> {
        let holder = self.holders.get_mut(&node).ok_or(MetaError::Rejoin)?;
        if through > holder.acknowledged + holder.events.len() as u64 {
            return Err(invalid(format!("event {through} has not been sent")));
        }
        while holder.acknowledged < through
            && let Some((event, _)) = holder.events.pop_front()
        {
            holder.acknowledged += 1;
            // A lease that was granted after the event is a new one, and stays.
            let ended = Lease::Revoked(holder.acknowledged);
            match event {
                Event::Revoke(volume, ino) => {
                    if holder.leases.get(&(volume, ino)) == Some(&ended) {
                        holder.leases.remove(&(volume, ino));
                        self.index.remove((volume, ino), node);
                    }
                }
                Event::RevokeAll => (holder.leases.extract_if(|_, lease| *lease == ended))
                    .for_each(|(file, _)| self.index.remove(file, node)),
            }
        }
        Ok(())
    }

    fn holder(&self, ticket: Ticket) -> Option<&Holder> {
        self.holders.get(&ticket.node).filter(|holder| holder.ticket == ticket)
    }

    pub fn events(&self, ticket: Ticket, acknowledged: u64) -> Result<Events> {
        let holder = self.holder(ticket).ok_or(MetaError::Rejoin)?;
        let page = holder.events.iter().take(EVENTS_PER_POLL);
        let events: Vec<_> = page.map(|(event, _)| event.clone()).collect();
        let last = holder.acknowledged + events.len() as u64;
        Ok(Events { through: if events.is_empty() { acknowledged } else { last }, events })
    }

    /// When the last of the leases that the barrier still waits for will lapse, unless renewed.
    pub fn blocked_until(&self, barrier: &Barrier) -> Option<Instant> {
        let waiting = |&(ticket, number): &(Ticket, u64)| {
            self.holder(ticket).filter(|holder| holder.acknowledged < number)?.expiry
        };
        barrier.0.iter().filter_map(waiting).max()
    }

    /// Every change with a serial below this has finished its revocations.
    pub fn oldest_revocation(&self) -> Option<u64> {
        self.holders.values().filter_map(|holder| Some(holder.events.front()?.1)).min()
    }

    pub fn held_by_another(&self, file: File, node: NodeId) -> bool {
        let others = self.index.nodes(file).filter(|other| *other != node);
        let mut leases = others.filter_map(|other| self.holders.get(&other)?.leases.get(&file));
        leases.any(|lease| *lease == Lease::Held)
    }

    pub fn take_news(&mut self) -> Vec<NodeId> {
        mem::take(&mut self.news)
    }
}
