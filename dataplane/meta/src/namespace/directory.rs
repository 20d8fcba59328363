//! Directory entries, stored twice: by name for lookups, and by cookie for listings.

use serde::{Deserialize, Serialize};
use tierline_proto::limits::ENTRIES_PER_PAGE;
use tierline_proto::{DirEntry, Ino, Listing, MetaError, Name, Place};

use super::{Namespace, inode::Record};
use crate::{Result, key::Part};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Entry {
    pub ino: Ino,
    pub cookie: u64,
}

impl Namespace<'_> {
    pub(super) fn load_directory(&self, ino: Ino) -> Result<Record> {
        let record = self.load(ino)?;
        if record.is_directory() { Ok(record) } else { Err(MetaError::NotDirectory) }
    }

    /// A directory that can take new entries.
    pub(super) fn load_live_directory(&self, ino: Ino) -> Result<Record> {
        let record = self.load_directory(ino)?;
        if record.attr.nlink > 0 { Ok(record) } else { Err(MetaError::NotFound) }
    }

    pub(super) fn entry(&self, parent: Ino, name: &Name) -> Result<Option<Entry>> {
        self.txn.get(&self.key(parent, Part::Names).bytes(name.as_bytes()))
    }

    pub(super) fn require_absent(&self, parent: Ino, name: &Name) -> Result<()> {
        self.entry(parent, name)?.map_or(Ok(()), |_| Err(MetaError::Exists))
    }

    /// Takes a new cookie unless it is given one that has just been vacated.
    pub(super) fn add_entry(
        &mut self,
        directory: &mut Record,
        name: &Name,
        child: &Record,
        cookie: Option<u64>,
    ) -> Result<()> {
        let cookie = cookie.unwrap_or_else(|| {
            directory.next_cookie += 1;
            directory.next_cookie - 1
        });
        let nlink = directory.attr.nlink.checked_add(child.is_directory().into());
        directory.attr.nlink = nlink.ok_or(MetaError::TooManyLinks)?;
        directory.attr.mtime = self.now;
        let (parent, ino) = (directory.attr.ino, child.attr.ino);
        self.txn
            .put(self.key(parent, Part::Names).bytes(name.as_bytes()), &Entry { ino, cookie })?;
        self.txn.put(self.key(parent, Part::Cookies).number(cookie), &(ino, name))
    }

    pub(super) fn remove_entry(
        &mut self,
        directory: &mut Record,
        name: &Name,
        child: &Record,
        cookie: u64,
    ) {
        directory.attr.nlink = directory.attr.nlink.saturating_sub(child.is_directory().into());
        directory.attr.mtime = self.now;
        let parent = directory.attr.ino;
        self.txn.delete(self.key(parent, Part::Names).bytes(name.as_bytes()));
        self.txn.delete(self.key(parent, Part::Cookies).number(cookie));
    }

    /// The rules that `unlink`, `rmdir` and a replacing `rename` share.
    pub(super) fn require_removable(&self, victim: &Record, as_directory: bool) -> Result<()> {
        match (victim.is_directory(), as_directory) {
            (false, false) => Ok(()),
            (false, true) => Err(MetaError::NotDirectory),
            (true, false) => Err(MetaError::IsDirectory),
            (true, true) => {
                let first = self.txn.scan::<()>(self.key(victim.attr.ino, Part::Names).all(), 1)?;
                if first.is_empty() { Ok(()) } else { Err(MetaError::NotEmpty) }
            }
        }
    }

    pub(super) fn remove(&mut self, place: &Place, as_directory: bool) -> Result<()> {
        let mut directory = self.load_directory(place.parent)?;
        let entry = self.entry(place.parent, &place.name)?.ok_or(MetaError::NotFound)?;
        let victim = self.load(entry.ino)?;
        self.require_removable(&victim, as_directory)?;
        self.remove_entry(&mut directory, &place.name, &victim, entry.cookie);
        self.drop_link(victim)?;
        self.save(directory)
    }

    pub(super) fn list(&self, dir: Ino, after: u64) -> Result<Listing> {
        let parent = self.load_directory(dir)?.parent;
        let cookies = self.key(dir, Part::Cookies).numbered(after.saturating_add(1)..u64::MAX);
        let rows = self.txn.scan::<(Ino, Name)>(cookies, ENTRIES_PER_PAGE + 1)?;
        let complete = rows.len() <= ENTRIES_PER_PAGE;
        let entries = rows.into_iter().take(ENTRIES_PER_PAGE).map(|(mut key, (ino, name))| {
            Ok(DirEntry { name, cookie: key.pop_number()?, attr: self.load(ino)?.attr })
        });
        Ok(Listing { parent, entries: entries.collect::<Result<_>>()?, complete })
    }
}
