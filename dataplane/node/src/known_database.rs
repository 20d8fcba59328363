//! The meta server's database that this node belongs to, kept in its state folder.
//!
//! A meta server whose disk is missing starts empty, under the right cluster id. A node that joined
//! it would take every volume for deleted, and discard its writes.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use tierline_proto::DatabaseId;

pub struct KnownDatabase {
    state: PathBuf,
    id: OnceLock<DatabaseId>,
}

const FILE: &str = "database";

impl KnownDatabase {
    pub fn load(state: &Path) -> io::Result<Self> {
        let path = state.join(FILE);
        let id = match fs::read_to_string(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => OnceLock::new(),
            text => OnceLock::from(text?.trim().parse::<DatabaseId>().map_err(|error| {
                io::Error::other(format!("{path:?} is damaged ({error}); delete it"))
            })?),
        };
        Ok(Self { state: state.into(), id })
    }

    pub fn id(&self) -> Option<DatabaseId> {
        self.id.get().copied()
    }

    /// Only the first call changes anything.
    pub fn remember(&self, id: DatabaseId) -> io::Result<()> {
        if self.id.set(id).is_err() {
            return Ok(());
        }
        let path = self.state.join(FILE);
        let draft = path.with_extension("new");
        let mut file = File::create(&draft)?;
        writeln!(file, "{id}")?;
        file.sync_all()?;
        fs::rename(draft, path)?;
        File::open(&self.state)?.sync_all()
    }
}
