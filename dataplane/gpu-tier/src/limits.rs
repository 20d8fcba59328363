//! Each bound, with its reason.

/// Each copy keeps a descriptor open, and eviction looks at them all.
pub const MAX_COPIES_PER_SHELF: usize = 1024;
/// Clients' mappings of one copy. Each keeps a descriptor open.
pub const MAX_LEASES_PER_COPY: usize = 64;
/// Use alone brings in no smaller file: its allocation, commonly 2 MiB, would be mostly padding.
pub const MIN_BYTES_BY_USE: u64 = 1 << 20;
/// The absent files whose reads a shelf keeps count of.
pub const MAX_WANTED_FILES: usize = 4096;
