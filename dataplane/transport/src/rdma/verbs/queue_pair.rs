//! One end of a reliable connection, which carries RDMA WRITEs.

use std::collections::VecDeque;
use std::ffi::CStr;
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Instant;
use std::{io, mem, ptr};

use rdma_sys::{self as sys, ibv_qp_attr_mask as Mask, ibv_qp_state as State};
use rustix::event::{PollFd, PollFlags, Timespec};
use tierline_proto::limits::BLOCK_BYTES;

use super::{Device, Owned, check, doing};
use crate::limits::STRIPE_BYTES;
use crate::rdma::lanes::Stripe;
use crate::wire::{Endpoint, LinkLayer, PortAddress};

/// A whole block can be in flight on one queue pair.
const DEPTH: usize = BLOCK_BYTES as usize / STRIPE_BYTES;
/// 4.096 us x 2^16 is 0.27 s for each try.
const ACK_TIMEOUT: u8 = 16;
/// The most that is finite everywhere: Soft-RoCE takes 7 to mean for ever.
const RETRIES: u8 = 6;
/// Lets RoCE v2 cross routers.
const HOP_LIMIT: u8 = 64;
const PACKET_NUMBER_MASK: u32 = (1 << 24) - 1;

pub struct QueuePair {
    // Fields drop in this order: what the NIC reads is let go after the queue pair is gone.
    pair: Owned<sys::ibv_qp>,
    completions: Owned<sys::ibv_cq>,
    channel: Owned<sys::ibv_comp_channel>,
    /// Oldest first, which is the order in which writes complete.
    in_flight: VecDeque<Stripe>,
    endpoint: Endpoint,
    port: u8,
    gid_index: u8,
    _device: Arc<Device>,
}

impl QueuePair {
    pub fn new(
        device: &Arc<Device>,
        port: u8,
        gid_index: u8,
        address: PortAddress,
    ) -> io::Result<Self> {
        let failed = doing("create a queue pair");
        let context = device.context.as_ptr();
        // SAFETY: each object is released before those that it was made from, here and in the
        // struct, which holds the device. Zero is a valid value of each attribute.
        let (channel, completions, pair, number) = unsafe {
            let channel = sys::ibv_create_comp_channel(context);
            let channel = Owned::new(channel, sys::ibv_destroy_comp_channel).map_err(&failed)?;
            let queue =
                sys::ibv_create_cq(context, DEPTH as _, ptr::null_mut(), channel.as_ptr(), 0);
            let completions = Owned::new(queue, sys::ibv_destroy_cq).map_err(&failed)?;
            let mut shape: sys::ibv_qp_init_attr = mem::zeroed();
            (shape.send_cq, shape.recv_cq) = (queue, queue);
            (shape.cap.max_send_wr, shape.cap.max_send_sge) = (DEPTH as u32, 1);
            (shape.cap.max_recv_wr, shape.cap.max_recv_sge) = (1, 1);
            shape.qp_type = sys::ibv_qp_type::IBV_QPT_RC;
            shape.sq_sig_all = 1;
            let pair = sys::ibv_create_qp(device.domain.as_ptr(), &mut shape);
            let owned = Owned::new(pair, sys::ibv_destroy_qp).map_err(&failed)?;
            (channel, completions, owned, (*pair).qp_num)
        };
        // Random, so that late packets for an earlier owner of this number are dropped.
        let first_packet = RandomState::new().hash_one(number) as u32 & PACKET_NUMBER_MASK;
        Ok(Self {
            pair,
            completions,
            channel,
            in_flight: VecDeque::with_capacity(DEPTH),
            endpoint: Endpoint { port: address, queue_pair: number, first_packet },
            port,
            gid_index,
            _device: device.clone(),
        })
    }

    pub fn endpoint(&self) -> Endpoint {
        self.endpoint
    }

    /// Makes it ready to receive and to send. Neither end may send before both have done this.
    pub fn connect(&mut self, theirs: &Endpoint) -> io::Result<()> {
        let ours = self.endpoint;
        // SAFETY: the attributes are plain integers.
        let mut attributes: sys::ibv_qp_attr = unsafe { mem::zeroed() };
        attributes.port_num = self.port;
        attributes.qp_access_flags = sys::ibv_access_flags::IBV_ACCESS_REMOTE_WRITE.0;
        attributes.path_mtu = ours.port.mtu.min(theirs.port.mtu).into();
        attributes.dest_qp_num = theirs.queue_pair;
        (attributes.rq_psn, attributes.sq_psn) = (theirs.first_packet, ours.first_packet);
        (attributes.timeout, attributes.retry_cnt) = (ACK_TIMEOUT, RETRIES);
        let route = &mut attributes.ah_attr;
        (route.port_num, route.dlid) = (self.port, theirs.port.lid);
        if ours.port.layer == LinkLayer::Ethernet {
            route.is_global = 1;
            route.grh.dgid.raw = theirs.port.gid;
            (route.grh.sgid_index, route.grh.hop_limit) = (self.gid_index, HOP_LIMIT);
        }
        // What only SENDs and READs need must be given too, and stays zero.
        let initial = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS;
        let receiving = Mask::IBV_QP_AV
            | Mask::IBV_QP_PATH_MTU
            | Mask::IBV_QP_DEST_QPN
            | Mask::IBV_QP_RQ_PSN
            | Mask::IBV_QP_MAX_DEST_RD_ATOMIC
            | Mask::IBV_QP_MIN_RNR_TIMER;
        let sending = Mask::IBV_QP_SQ_PSN
            | Mask::IBV_QP_TIMEOUT
            | Mask::IBV_QP_RETRY_CNT
            | Mask::IBV_QP_RNR_RETRY
            | Mask::IBV_QP_MAX_QP_RD_ATOMIC;
        for (state, given) in [
            (State::IBV_QPS_INIT, initial),
            (State::IBV_QPS_RTR, receiving),
            (State::IBV_QPS_RTS, sending),
        ] {
            attributes.qp_state = state;
            let given = (given | Mask::IBV_QP_STATE).0 as _;
            // SAFETY: the queue pair is alive, and the attributes hold no pointer.
            check(unsafe { sys::ibv_modify_qp(self.pair.as_ptr(), &mut attributes, given) })
                .map_err(doing("connect a queue pair"))?;
        }
        Ok(())
    }

    /// Starts to write `stripe` to `address` at the peer.
    pub fn post_write(&mut self, stripe: Stripe, address: u64, key: u32) -> io::Result<()> {
        let Stripe { registration, addresses: Range { start, end }, .. } = &stripe;
        if *start < registration.addresses.start || *end > registration.addresses.end {
            return Err(io::Error::other("the bytes to send are not registered"));
        }
        if self.in_flight.len() == DEPTH {
            return Err(io::Error::other("more than a block is in flight"));
        }
        let length = u32::try_from(end - start).map_err(io::Error::other)?;
        let mut source = sys::ibv_sge { addr: *start, length, lkey: registration.local_key };
        // SAFETY: zero is a valid value of each field, and the request is copied by the call. The
        // bytes and their registration are held until it completes or the queue pair is gone.
        check(unsafe {
            let mut request: sys::ibv_send_wr = mem::zeroed();
            (request.sg_list, request.num_sge) = (&mut source, 1);
            request.opcode = sys::ibv_wr_opcode::IBV_WR_RDMA_WRITE;
            request.wr.rdma = sys::rdma_t { remote_addr: address, rkey: key };
            sys::ibv_post_send(self.pair.as_ptr(), &mut request, &mut ptr::null_mut())
        })
        .map_err(doing("post a write"))?;
        self.in_flight.push_back(stripe);
        Ok(())
    }

    /// Sleeps until the peer's NIC has acknowledged every write. An error is final.
    pub fn finish_writes(&mut self, deadline: Instant) -> io::Result<()> {
        while !self.reap()? {
            // SAFETY: the completion queue is alive.
            check(unsafe { sys::ibv_req_notify_cq(self.completions.as_ptr(), 0) })?;
            // What completed before the queue was armed raises no event.
            if !self.reap()? {
                self.await_event(deadline)?;
            }
        }
        Ok(())
    }

    /// Takes the completions that are there, and says whether all writes are done.
    fn reap(&mut self) -> io::Result<bool> {
        // SAFETY: completions are plain integers, and the array has room for DEPTH of them.
        let (completions, count) = unsafe {
            let mut completions: [sys::ibv_wc; DEPTH] = mem::zeroed();
            let queue = self.completions.as_ptr();
            let count = sys::ibv_poll_cq(queue, DEPTH as _, completions.as_mut_ptr());
            (completions, count)
        };
        let count = usize::try_from(count)
            .map_err(|_| io::Error::other("the completion queue has failed"))?;
        for completion in completions.iter().take(count) {
            if completion.status != sys::ibv_wc_status::IBV_WC_SUCCESS {
                // SAFETY: this gives a static string, whatever the status.
                let status = unsafe { CStr::from_ptr(sys::ibv_wc_status_str(completion.status)) };
                return Err(io::Error::other(format!(
                    "a write failed: {}",
                    status.to_string_lossy()
                )));
            }
            self.in_flight.pop_front();
        }
        Ok(self.in_flight.is_empty())
    }

    fn await_event(&mut self, deadline: Instant) -> io::Result<()> {
        let channel = self.channel.as_ptr();
        // SAFETY: the channel owns the descriptor, and outlives this call.
        let events = unsafe { BorrowedFd::borrow_raw((*channel).fd) };
        let left = deadline.saturating_duration_since(Instant::now());
        let left = Timespec::try_from(left).map_err(io::Error::other)?;
        match rustix::event::poll(&mut [PollFd::new(&events, PollFlags::IN)], Some(&left)) {
            Ok(0) => return Err(io::Error::other("a write did not complete in time")),
            Ok(_) => {}
            Err(rustix::io::Errno::INTR) => return Ok(()),
            Err(errno) => return Err(errno.into()),
        }
        let (mut queue, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is readable and has no other reader, so this does not block. The
        // event is acknowledged at once, or destroying the queue would wait for ever.
        unsafe {
            if sys::ibv_get_cq_event(channel, &mut queue, &mut context) != 0 {
                return Err(io::Error::last_os_error());
            }
            sys::ibv_ack_cq_events(queue, 1);
        }
        Ok(())
    }

    /// After `Ok`, nothing more is written through this queue pair.
    pub fn destroy(mut self) -> io::Result<()> {
        // SAFETY: `self` is consumed.
        unsafe { self.pair.release() }
    }
}
