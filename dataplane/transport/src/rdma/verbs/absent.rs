//! Takes the place of the verbs in a build without them. No device opens, so none of these types
//! has a value, and the code above them needs no `cfg`.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Instant;

use tierline_memory::Region;

use super::Access;
use super::choice::PortFacts;
use super::lanes::Stripe;
use crate::wire::{Endpoint, PortAddress};

pub enum Device {}
pub enum Registration {}
pub enum QueuePair {}

pub fn open_devices(_: impl Fn(&str) -> bool) -> Result<Vec<Result<Arc<Device>, String>>, String> {
    Err("tierline was built without the rdma feature; use the image, or build with --features rdma"
        .to_owned())
}

impl Device {
    pub fn name(&self) -> &str {
        match *self {}
    }

    pub fn port_count(&self) -> u8 {
        match *self {}
    }

    pub fn port(&self, _: u8) -> io::Result<PortFacts> {
        match *self {}
    }
}

impl Registration {
    pub fn for_receiving(device: &Arc<Device>, _: &Region) -> io::Result<Self> {
        match **device {}
    }

    pub fn for_sending(device: &Arc<Device>, _: &Region) -> io::Result<Self> {
        match **device {}
    }

    pub unsafe fn of_addresses(
        device: &Arc<Device>,
        _: u64,
        _: u64,
        _: Access,
    ) -> io::Result<Self> {
        match **device {}
    }

    pub fn of_dma_buf(
        device: &Arc<Device>,
        _: BorrowedFd,
        _: u64,
        _: u64,
        _: Access,
    ) -> io::Result<Self> {
        match **device {}
    }

    pub fn is_with(&self, _: &Arc<Device>) -> bool {
        match *self {}
    }

    pub fn address(&self) -> u64 {
        match *self {}
    }

    pub fn remote_key(&self) -> u32 {
        match *self {}
    }
}

impl QueuePair {
    pub fn new(device: &Arc<Device>, _: u8, _: u8, _: PortAddress) -> io::Result<Self> {
        match **device {}
    }

    pub fn endpoint(&self) -> Endpoint {
        match *self {}
    }

    pub fn connect(&mut self, _: &Endpoint) -> io::Result<()> {
        match *self {}
    }

    pub fn post_write(&mut self, _: Stripe, _: u64, _: u32) -> io::Result<()> {
        match *self {}
    }

    pub fn finish_writes(&mut self, _: Instant) -> io::Result<()> {
        match *self {}
    }

    pub fn destroy(self) -> io::Result<()> {
        match self {}
    }
}
