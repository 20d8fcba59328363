//! The tickets that were given and not yet shown. No clock.

use std::time::Instant;

use hashlink::LruCache;
use tierline_pod_proto::Ticket;
use tierline_proto::Ino;

use crate::limits::{MAX_TICKETS, TICKET_LIFE};

/// What the kernel allowed when it opened the handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Directory,
    File { readable: bool },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grant {
    pub ino: Ino,
    pub access: Access,
    /// The user and the group of whoever asked for the ticket, if the kernel told them.
    pub asker: Option<(u32, u32)>,
}

pub struct Tickets(LruCache<Ticket, (Grant, Instant)>);

impl Tickets {
    pub fn new() -> Self {
        Self(LruCache::new(MAX_TICKETS))
    }

    pub fn issue(&mut self, ticket: Ticket, grant: Grant, now: Instant) {
        self.0.insert(ticket, (grant, now + TICKET_LIFE));
    }

    pub fn redeem(&mut self, ticket: Ticket, now: Instant) -> Option<Grant> {
        self.0.remove(&ticket).filter(|(_, until)| now < *until).map(|(grant, _)| grant)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GRANT: Grant = Grant { ino: Ino::ROOT, access: Access::Directory, asker: None };

    fn ticket(number: usize) -> Ticket {
        Ticket((number as u128).to_le_bytes())
    }

    #[test]
    fn a_ticket_is_good_once_for_a_while_and_the_oldest_give_way() {
        let (mut tickets, now) = (Tickets::new(), Instant::now());
        (0..=MAX_TICKETS).for_each(|number| tickets.issue(ticket(number), GRANT, now));
        assert_eq!(tickets.redeem(ticket(0), now), None);
        assert_eq!(tickets.redeem(ticket(1), now), Some(GRANT));
        assert_eq!(tickets.redeem(ticket(1), now), None);
        assert_eq!(tickets.redeem(ticket(2), now + TICKET_LIFE), None);
    }
}
