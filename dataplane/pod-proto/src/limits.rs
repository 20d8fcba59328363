//! Limits that both ends must agree on, each with its reason.

/// Well under a socket's default buffer, which a message must fit.
pub const MAX_MESSAGE_BYTES: usize = 64 << 10;
/// What the lists in a message may take, leaving room for the rest of it.
pub const LIST_BYTES: usize = MAX_MESSAGE_BYTES - (4 << 10);
/// The pieces of shared memory that one channel can have at once.
pub const SLOTS: usize = 16;
/// The largest such piece.
pub const MAX_SHARED_BYTES: usize = 64 << 20;
/// Keeps the reply to a batch within a message.
pub const NAMES_PER_BATCH: usize = 1024;
/// A larger file is better mapped than copied into a batch.
pub const MAX_BATCHED_FILE_BYTES: u64 = 16 << 20;
/// Each file of a batch starts on a cache line, which suits any element type too.
pub const BATCH_ALIGNMENT: usize = 64;
/// GPU memory that one request has registered. Several fit the smallest BAR1.
pub const MAX_DIRECT_BYTES: usize = 32 << 20;
