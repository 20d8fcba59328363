use super::*;

const FILE: Ino = Ino(7);

/// The table beside a kernel that enforces its one rule.
struct Kernel {
    table: Table,
    now: Instant,
    next: u32,
    data_version: u64,
    /// Whether writers ask for `O_RDWR` rather than `O_WRONLY`.
    read_write: bool,
}

impl Kernel {
    fn new() -> Self {
        Self {
            table: Table::default(),
            now: Instant::now(),
            next: 0,
            data_version: 1,
            read_write: false,
        }
    }

    /// One OPEN request: the new handle's number, or nothing for an error.
    fn try_open(&mut self, node: Node, pid: u32, writable: bool) -> Option<u64> {
        let data_version = self.data_version;
        let written = writable || self.table.handles().any(|handle| handle.writable);
        let lendable = (!written).then_some(data_version);
        let may_map_for_writing = writable && self.read_write;
        let opener = Opener { node, pid, writable, may_map_for_writing, lendable };
        self.next += 1;
        let mode = match self.table.choose(opener, self.now) {
            Choice::Ordinary => Mode::Cached,
            Choice::Lend => Mode::Passthrough(Backing { id: self.next, data_version }),
            Choice::Join(backing) => Mode::Passthrough(backing),
            Choice::Beside(backing) => Mode::Beside(backing),
            Choice::Bounce | Choice::Refuse => return None,
        };
        assert!(!may_map_for_writing || mode.backing().is_none(), "committed bytes could change");
        for other in self.table.handles().filter(|other| other.node == node) {
            assert_eq!(other.mode.backing(), mode.backing(), "the kernel would answer EIO");
        }
        if let Mode::Passthrough(backing) = mode {
            assert_eq!((backing.data_version, writable), (data_version, false));
        }
        let (fh, handle) =
            (self.next.into(), Handle { node, readable: true, writable, mode, data_version });
        self.table.apply(Record::Opened { fh, handle });
        Some(fh)
    }

    fn look_up_and_try(&mut self, pid: u32, writable: bool) -> Option<u64> {
        self.try_open(self.table.current(FILE), pid, writable)
    }

    fn open(&mut self, pid: u32, writable: bool) -> (u64, Handle) {
        let first_try = self.look_up_and_try(pid, writable);
        let fh = first_try.or_else(|| self.look_up_and_try(pid, writable)).unwrap();
        (fh, self.table.get(fh).unwrap())
    }

    fn release(&mut self, fh: u64) {
        self.table.apply(Record::Released { fh });
    }
}

#[test]
fn readers_share_one_backing_id_until_the_last_leaves() {
    let mut kernel = Kernel::new();
    let ((first, one), (second, other)) = (kernel.open(1, false), kernel.open(2, false));
    assert!(matches!(one.mode, Mode::Passthrough(_)));
    assert_eq!(one, other);
    kernel.release(first);
    assert_eq!(kernel.table.backing(one.node), one.mode.backing());
    kernel.release(second);
    assert_eq!(kernel.table.backing(one.node), None);
    assert!(kernel.table.files.is_empty());
}

#[test]
fn a_writer_gets_a_fresh_node_id_and_later_readers_join_it() {
    let mut kernel = Kernel::new();
    let (_, reader) = kernel.open(1, false);
    let (_, writer) = kernel.open(2, true);
    assert_ne!(writer.node, reader.node);
    assert_eq!((writer.node.ino(), writer.mode), (FILE, Mode::Cached));
    let (_, late) = kernel.open(3, false);
    assert_eq!((late.node, late.mode), (writer.node, Mode::Cached));
}

#[test]
fn a_changed_file_enters_passthrough_again_beside_its_old_readers() {
    let mut kernel = Kernel::new();
    let (_, old) = kernel.open(1, false);
    kernel.data_version += 1;
    let (_, new) = kernel.open(1, false);
    assert_ne!(new.node, old.node);
    assert!(matches!(new.mode, Mode::Passthrough(Backing { data_version: 2, .. })));
}

#[test]
fn s17_a_reader_cannot_take_the_node_id_that_a_bounced_writer_is_due_at() {
    let mut kernel = Kernel::new();
    kernel.open(1, false);
    assert_eq!(kernel.look_up_and_try(2, true), None);
    assert_eq!(kernel.open(3, false).1.mode, Mode::Cached);
    let writer = kernel.look_up_and_try(2, true).unwrap();
    assert_eq!(kernel.table.get(writer).unwrap().mode, Mode::Cached);
}

#[test]
fn a_writer_that_never_returns_holds_passthrough_off_only_for_a_while() {
    let mut kernel = Kernel::new();
    kernel.open(1, false);
    assert_eq!(kernel.look_up_and_try(2, true), None);
    kernel.now += BOUNCE_LIFE;
    assert!(matches!(kernel.open(3, false).1.mode, Mode::Passthrough(_)));
}

#[test]
fn s17_an_open_with_no_name_to_look_up_is_served_where_it_is() {
    let mut kernel = Kernel::new();
    let (_, reader) = kernel.open(1, false);
    assert_eq!(kernel.try_open(reader.node, 1, true), None);
    let writer = kernel.try_open(reader.node, 1, true).unwrap();
    let backing = reader.mode.backing().unwrap();
    assert_eq!(kernel.table.get(writer).unwrap().mode, Mode::Beside(backing));
}

#[test]
fn a_nameless_open_that_could_map_committed_bytes_for_writing_is_refused() {
    let mut kernel = Kernel { read_write: true, ..Kernel::new() };
    let (_, reader) = kernel.open(1, false);
    assert_eq!([(); 2].map(|()| kernel.try_open(reader.node, 1, true)), [None; 2]);
    assert!(matches!(kernel.open(2, false).1.mode, Mode::Passthrough(_)));
    assert_eq!(kernel.open(1, true).1.mode, Mode::Cached);
}

#[test]
fn s17_every_open_succeeds_by_its_second_try_in_any_interleaving() {
    struct Caller {
        pid: u32,
        writable: bool,
        named: bool,
        node: Option<Node>,
        bounced: bool,
    }
    let mut bounces = 0;
    for seed in 0..1000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut kernel = Kernel { read_write: seed % 4 < 2, ..Kernel::new() };
        let (mut callers, mut open) = (Vec::<Caller>::new(), Vec::new());
        for step in 1..300 {
            match random.u8(..10) {
                0 | 1 => {
                    let pid = if seed % 2 == 0 { step } else { 0 };
                    let writable = random.u8(..4) == 0;
                    let named = random.u8(..4) > 0 || writable && kernel.read_write;
                    callers.push(Caller { pid, writable, named, node: None, bounced: false });
                }
                2 => kernel.data_version += 1,
                3 | 4 if !open.is_empty() => {
                    kernel.release(open.swap_remove(random.usize(..open.len())));
                }
                _ if !callers.is_empty() => {
                    let index = random.usize(..callers.len());
                    let caller = &mut callers[index];
                    let Some(node) = caller.node else {
                        caller.node = Some(kernel.table.current(FILE));
                        continue;
                    };
                    if let Some(fh) = kernel.try_open(node, caller.pid, caller.writable) {
                        open.push(fh);
                        callers.swap_remove(index);
                    } else {
                        assert!(!caller.bounced, "seed {seed}: ESTALE reached a program");
                        caller.bounced = true;
                        caller.node.take_if(|_| caller.named);
                        bounces += 1;
                    }
                }
                _ => {}
            }
        }
    }
    assert!(bounces > 100, "only {bounces} opens met a conflict");
}

#[test]
fn a_table_rebuilt_from_repeated_records_sends_lookups_to_the_ordinary_handles() {
    let mut kernel = Kernel::new();
    let (_, reader) = kernel.open(1, false);
    let (fh, writer) = kernel.open(2, true);
    let locker = Locker { fh, family: LockFamily::Flock, owner: 9 };
    kernel.table.apply(Record::Locking(locker));

    let mut rebuilt = Table::default();
    kernel.table.records().chain(kernel.table.records()).for_each(|record| rebuilt.apply(record));
    assert_eq!((rebuilt.len(), rebuilt.current(FILE)), (2, writer.node));
    assert_eq!(rebuilt.backing(reader.node), reader.mode.backing());
    assert_eq!(rebuilt.lockers(FILE).collect::<Vec<_>>(), [locker]);
    rebuilt.apply(Record::Released { fh });
    rebuilt.apply(Record::Released { fh });
    assert_eq!((rebuilt.len(), rebuilt.lockers(FILE).count()), (1, 0));
}
