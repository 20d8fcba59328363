//! Fetches into a client's memory. A memfd stands in for a dma-buf, by tests/verbs/dma-buf.c.

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, mpsc};
use std::thread;

use rustix::fs::{MemfdFlags, memfd_create};
use tierline_memory::{Pieces, View};
use tierline_proto::RdmaMode::{Off, Required};
use tierline_proto::limits::PIECE_BYTES as PIECE;
use tierline_proto::{BlockId, PeerCommand, PeerError};
use tierline_transport::{
    Access, DevicePieces, Holder, Memory, Span, Tenant, TransferError, Window,
};

use crate::harness::{Node, PATIENCE, block, eventually, pieces, unreachable};
use crate::ports::run;
use crate::relay::Relay;

const UNTOUCHED: u8 = 0xee;
const GPU: &str = "ffff:ff:1f.7";

struct GpuBuffer(File);

impl GpuBuffer {
    fn holding(bytes: &[u8]) -> Self {
        let file = File::from(memfd_create("gpu", MemfdFlags::CLOEXEC).unwrap());
        file.write_all_at(bytes, 0).unwrap();
        Self(file)
    }

    fn new() -> Self {
        Self::holding(&vec![UNTOUCHED; 1 << 20])
    }

    fn open(&self, tenant: &Tenant, part: Range<u64>, to: Access) -> Result<Arc<Window>, String> {
        let memory = Memory::DmaBuf { gpu: GPU, file: self.0.as_fd(), offset: part.start };
        let span = Span { buffer: 1, start: part.start, len: part.end - part.start };
        // SAFETY: the memory is a dma-buf.
        unsafe { tenant.open(memory, span, to) }
    }

    #[track_caller]
    fn assert_holds_only(&self, at: usize, bytes: &[u8]) {
        let mut expected = vec![UNTOUCHED; 1 << 20];
        expected[at..][..bytes.len()].copy_from_slice(bytes);
        let mut found = vec![0; expected.len()];
        self.0.read_exact_at(&mut found, 0).unwrap();
        assert!(found == expected, "{} bytes at {at} differ", bytes.len());
    }
}

/// As the kernel lists those of one length.
fn registrations(len: u64) -> Vec<String> {
    let all = run("rdma resource show mr");
    all.lines().filter(|line| line.contains(&format!("mrlen {len} "))).map(str::to_owned).collect()
}

#[test]
#[ignore = "needs the verbs guest"]
fn exactly_the_wanted_bytes_land_at_any_offset() {
    let (holder, reader) = (Node::start(Required), Node::start(Required));
    let held = holder.hold(0, 100..10 * PIECE + 7);
    for (wanted, start, at) in
        [(100..101, 4095, 0), (PIECE - 1..PIECE + 1, 1, 4094), (333..10 * PIECE + 7, 12_345, 3)]
    {
        let (buffer, tenant) = (GpuBuffer::new(), reader.network.tenant());
        let end = start + at + wanted.len() as u64;
        let window = buffer.open(&tenant, start..end, Access::Receive).unwrap();
        let fetch =
            |at| reader.network.fetch_into(holder.address(), block(0), wanted.clone(), &window, at);
        assert!(matches!(fetch(at + 1), Err(TransferError::NoRdma(_))), "it passes the window");
        fetch(at).unwrap();
        buffer.assert_holds_only((start + at) as usize, held.slice(wanted).unwrap());
    }
    assert_eq!(reader.traffic(Required).received_bytes, u64::from(10 * PIECE + 7 - 333 + 3));
}

#[test]
#[ignore = "needs the verbs guest"]
fn the_holder_writes_nothing_that_is_damaged_or_incomplete() {
    let (holder, reader) = (Node::start(Required), Node::start(Required));
    let good = pieces(0, 0..2 * PIECE);
    let mut bytes = good.bytes.to_vec();
    bytes[PIECE as usize + 9] ^= 1;
    let damaged = Pieces { bytes: View::anonymous_copy(&bytes).unwrap(), ..good };
    holder.shelf.blocks.lock().insert(block(0), damaged);
    holder.hold(1, 0..10);

    let (buffer, tenant) = (GpuBuffer::new(), reader.network.tenant());
    let window = buffer.open(&tenant, 0..1 << 20, Access::Receive).unwrap();
    let fetch = |index, wanted| {
        reader.network.fetch_into(holder.address(), block(index), wanted, &window, 0)
    };
    assert!(matches!(fetch(0, 5..PIECE + 1), Err(TransferError::Refused(PeerError::Damaged))));
    assert!(matches!(fetch(1, 0..11), Err(TransferError::Refused(PeerError::Missing))));
    buffer.assert_holds_only(0, &[]);
    fetch(0, 5..PIECE).unwrap();
    buffer.assert_holds_only(0, &bytes[5..PIECE as usize]);
}

#[test]
#[ignore = "needs the verbs guest"]
fn s23_a_key_lasts_only_while_its_owner_lives_and_uses_it() {
    const LEN: u64 = 54_321;
    let (reader, buffer) = (Node::start(Required), GpuBuffer::new());
    let tenant = reader.network.tenant();
    let open = || buffer.open(&tenant, 7..7 + LEN, Access::Receive).unwrap();
    let window = open();
    let first = registrations(LEN);
    assert_eq!(first.len(), 2, "one for each device");
    assert!(Arc::ptr_eq(&window, &open()));
    drop(reader.network.tenant());
    assert_eq!(registrations(LEN), first);
    tenant.close(1);
    assert_eq!(registrations(LEN), [""; 0]);

    open();
    eventually("the idle window closes", || registrations(LEN).is_empty());
    let _window = open();
    drop(tenant);
    assert_eq!(registrations(LEN), [""; 0]);
}

#[test]
#[ignore = "needs the verbs guest"]
fn s23_bytes_that_come_after_a_time_out_miss_the_window() {
    let (holder, reader) = (Node::start(Required), Node::start(Required));
    let relay = Relay::to(holder.address());
    let (unmapped, sending_is_over) = mpsc::channel();
    let on_unmap = Box::new(move || unmapped.send(()).unwrap());
    holder.hold(0, 0..PIECE).bytes.region().on_unmap(on_unmap);
    let (buffer, tenant) = (GpuBuffer::new(), reader.network.tenant());
    let window = buffer.open(&tenant, 0..1 << 20, Access::Receive).unwrap();

    let closed = holder.shelf.gate.write();
    thread::scope(|scope| {
        let fetch = || reader.network.fetch_into(relay.address, block(0), 0..PIECE, &window, 0);
        scope.spawn(move || unreachable(fetch()));
        eventually("the holder has the request", || holder.calls() == 1);
        relay.set_frozen(true);
    });
    holder.shelf.blocks.lock().clear();
    drop(closed);
    sending_is_over.recv_timeout(PATIENCE).unwrap();
    buffer.assert_holds_only(0, &[]);
}

#[test]
#[ignore = "needs the verbs guest"]
fn memory_that_rdma_cannot_reach_is_refused_with_the_reason() {
    let (plain, reader) = (Node::start(Off), Node::start(Required));
    let (buffer, tenant) = (GpuBuffer::new(), reader.network.tenant());
    let refusal = |tenant, part| buffer.open(tenant, part, Access::Receive).err().unwrap();
    let without_rdma = plain.network.tenant();
    assert!(refusal(&without_rdma, 0..1).contains("turned off"));
    assert!(refusal(&tenant, 0..1 << 30).contains("may be registered at once"));
    assert!(refusal(&tenant, 1..2 << 20).contains("cannot register a dma-buf"));

    plain.hold(0, 0..10);
    let window = buffer.open(&tenant, 0..10, Access::Receive).unwrap();
    let outcome = reader.network.fetch_into(plain.address(), block(0), 0..10, &window, 0);
    assert!(matches!(outcome, Err(TransferError::NoRdma(why)) if why.contains("turned off")));
}

/// Has one block, on the host and in a GPU's memory.
struct OnGpu {
    window: Arc<Window>,
    held: Pieces,
}

impl Holder for OnGpu {
    fn serve(&self, _: BlockId, _: Range<u32>) -> Result<Pieces, PeerError> {
        Ok(self.held.clone())
    }

    fn serve_from_device(&self, _: BlockId, _: Range<u32>) -> Option<DevicePieces> {
        let Pieces { range, checksums, .. } = self.held.clone();
        let window = self.window.clone();
        Some(DevicePieces { range, checksums, window, at: 5, owner: Arc::new(()) })
    }

    fn command(&self, _: PeerCommand) -> Result<(), PeerError> {
        Err(PeerError::Missing)
    }
}

#[test]
#[ignore = "needs the verbs guest"]
fn a_block_is_sent_straight_out_of_gpu_memory_and_by_tcp_if_it_is_damaged_there() {
    let (holder, reader) = (Node::start(Required), Node::start(Required));
    let held = pieces(0, 9..9 * PIECE);
    let buffer = GpuBuffer::holding(&[&[0; 12], &held.bytes[..]].concat());
    let tenant = holder.network.tenant();
    let window = buffer.open(&tenant, 7..12 + held.range.len() as u64, Access::Send).unwrap();
    holder.network.serve(Arc::new(OnGpu { window, held: held.clone() }));
    reader.read_back(holder.address(), 0, &held);

    buffer.0.write_all_at(&[!held.bytes[0]], 12).unwrap();
    reader.read_back(holder.address(), 0, &held);
    let (report, len) = (reader.network.report(), held.range.len() as u64);
    assert_eq!((report.rdma.received_bytes, report.tcp.received_bytes), (2 * len, len));
}
