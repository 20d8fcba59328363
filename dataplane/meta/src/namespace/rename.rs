//! `renameat2`, with its errors in the order in which Linux finds them.

use tierline_proto::{Ino, MetaError, Place, RenameMode};

use super::{Namespace, inode::Record};
use crate::{Result, invalid};

impl Namespace<'_> {
    pub(super) fn rename(&mut self, from: &Place, to: &Place, mode: RenameMode) -> Result<()> {
        self.load_directory(from.parent)?;
        self.load_live_directory(to.parent)?;
        let source = self.entry(from.parent, &from.name)?.ok_or(MetaError::NotFound)?;
        let target = self.entry(to.parent, &to.name)?;
        match (mode, target) {
            (RenameMode::NoReplace, Some(_)) => return Err(MetaError::Exists),
            (RenameMode::Exchange, None) => return Err(MetaError::NotFound),
            _ => {}
        }
        let mut moved = self.load(source.ino)?;
        if target.is_some_and(|target| target.ino == source.ino) {
            self.report(&moved);
            return Ok(());
        }
        let exchange = mode == RenameMode::Exchange;
        let displaced = target.map(|entry| self.load(entry.ino)).transpose()?;
        self.check_rename(from, to, &moved, displaced.as_ref(), exchange)?;

        // Cookies are kept where they can be, so that a listing under way sees each name once.
        let kept = (from.parent == to.parent).then_some(source.cookie);
        let cookie = target.map(|target| target.cookie).or(kept);
        moved.parent = to.parent;
        self.save(moved.clone())?;
        self.edit_directory(from.parent, |this, directory| {
            this.remove_entry(directory, &from.name, &moved, source.cookie);
            match &displaced {
                Some(other) if exchange => {
                    this.add_entry(directory, &from.name, other, Some(source.cookie))
                }
                _ => Ok(()),
            }
        })?;
        self.edit_directory(to.parent, |this, directory| {
            if let (Some(other), Some(target)) = (&displaced, target) {
                this.remove_entry(directory, &to.name, other, target.cookie);
            }
            this.add_entry(directory, &to.name, &moved, cookie)
        })?;
        match displaced {
            Some(mut other) if exchange => {
                other.parent = from.parent;
                self.save(other)
            }
            Some(other) => self.drop_link(other),
            None => Ok(()),
        }
    }

    fn check_rename(
        &self,
        from: &Place,
        to: &Place,
        moved: &Record,
        displaced: Option<&Record>,
        exchange: bool,
    ) -> Result<()> {
        let into_itself = || invalid("a directory cannot move into itself");
        let across = from.parent != to.parent;
        if across && self.contains(moved, to.parent)? {
            return Err(into_itself());
        }
        let Some(displaced) = displaced else { return Ok(()) };
        if across && self.contains(displaced, from.parent)? {
            return Err(if exchange { into_itself() } else { MetaError::NotEmpty });
        }
        if exchange { Ok(()) } else { self.require_removable(displaced, moved.is_directory()) }
    }

    /// Whether `directory` is `top` or lies below it.
    fn contains(&self, top: &Record, mut directory: Ino) -> Result<bool> {
        while top.is_directory() && directory != Ino::ROOT {
            if directory == top.attr.ino {
                return Ok(true);
            }
            directory = self.load(directory)?.parent;
        }
        Ok(false)
    }

    /// Loads afresh each time, since a rename's two directories may be one.
    fn edit_directory(
        &mut self,
        ino: Ino,
        edit: impl FnOnce(&mut Self, &mut Record) -> Result<()>,
    ) -> Result<()> {
        let mut directory = self.load(ino)?;
        edit(self, &mut directory)?;
        self.save(directory)
    }
}
