//! Short ways to spell messages.

use std::ops::Range;

use tierline_proto::*;

pub const ROOT: Ino = Ino::ROOT;

/// The contents of a reply of the expected kind.
macro_rules! inside {
    ($variant:path, $value:expr) => {
        match $value {
            $variant(contents) => contents,
            other => panic!("expected {}, got {other:?}", stringify!($variant)),
        }
    };
}
pub(crate) use inside;

pub fn name(text: &str) -> Name {
    Name::new(text).unwrap()
}

pub fn at(parent: Ino, text: &str) -> Place {
    Place { parent, name: name(text) }
}

pub fn new_node(kind: FileKind) -> NewNode {
    NewNode { kind, mode: 0o644, uid: 10, gid: 20, rdev: 0, target: Vec::new() }
}

pub fn create(parent: Ino, text: &str, kind: FileKind) -> Change {
    Change::Create { parent, name: Some(name(text)), node: new_node(kind) }
}

pub fn set_size(ino: Ino, size: u64) -> Change {
    Change::SetAttr { ino, set: SetAttr { size: Some(size), ..SetAttr::default() } }
}

pub fn touch(ino: Ino) -> Change {
    Change::SetAttr { ino, set: SetAttr::default() }
}

pub fn punch(ino: Ino, range: Range<u64>) -> Change {
    Change::Allocate { ino, range, punch: true, keep_size: true }
}

pub fn write_lock(owner: u64, range: Range<u64>) -> Lock {
    Lock { family: LockFamily::Record, owner, mode: LockMode::Exclusive, range, pid: 77 }
}

/// Writes each range of a file from the start of a new block.
pub fn commit(
    ino: Ino,
    holder: NodeId,
    writes: impl IntoIterator<Item = (BlockId, Range<u64>)>,
) -> Commit {
    let piece = |(block, range): (BlockId, Range<u64>)| {
        let len = (range.end - range.start) as u32;
        let info = BlockInfo { id: block, span: 0..len, holders: vec![holder] };
        (Extent { offset: range.start, len, block, start: 0 }, info)
    };
    let (extents, blocks) = writes.into_iter().map(piece).unzip();
    Commit { ino, extents, blocks, mode: CommitMode::Write { mtime: Timestamp(5) } }
}

pub fn join(node: &str) -> Join {
    let (name, address) = (node.parse().unwrap(), "0.0.0.0:7401".parse().unwrap());
    Join { name, zone: None, address, report: NodeReport::default(), database: None }
}

pub fn heartbeat(volume: VolumeId, open: &[Ino], obeyed: u64) -> Heartbeat {
    let mounted = Some(vec![Mounted { volume, open: open.into(), writing: open.into() }]);
    Heartbeat { report: NodeReport::default(), mounted, obeyed, membership: 0 }
}
