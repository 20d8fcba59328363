//! Checks on mountpoints, made without entering a mount that may be dead or frozen.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::io::Errno;
use tierline_keeper::{Site, detach, touch};

/// Time for the processes of a run that was just killed to let go of its mounts.
const PROBE_DEADLINE: Duration = Duration::from_secs(5);

/// The absolute path, with no symlink, that a folder has or would have once it is made.
pub fn real_folder(path: &Path) -> io::Result<PathBuf> {
    let path = std::path::absolute(path)?;
    match (Site::inspect(&path), path.parent(), path.file_name()) {
        (Err(error), Some(parent), Some(name)) if error.kind() == ErrorKind::NotFound => {
            Ok(real_folder(parent)?.join(name))
        }
        (site, ..) => site.map(|site| site.path),
    }
}

pub fn resolve(path: &Path) -> Result<PathBuf> {
    match real_folder(path) {
        Err(error) if error.kind() == ErrorKind::NotADirectory => {
            Err(tierline_keeper::Error::NotADirectory(path.into()).into())
        }
        real => real.with_context(|| format!("cannot use the mountpoint {path:?}")),
    }
}

pub fn resolve_all(given: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut all = Vec::<PathBuf>::new();
    for path in given {
        let path = resolve(path)?;
        if all.contains(&path) {
            bail!("the mountpoint {path:?} is given twice; each node needs a folder of its own");
        }
        if let Some(other) = all.iter().find(|o| o.starts_with(&path) || path.starts_with(o)) {
            bail!("of the mountpoints {other:?} and {path:?}, one is inside the other; move one");
        }
        all.push(path);
    }
    Ok(all)
}

/// Nothing is mounted there, or only what a crash left.
pub fn check_free(path: &Path) -> Result<()> {
    match mounted_at(path)? {
        Some(mount) if !is_dead(&mount) => bail!(
            "{path:?} is in use by a {} mount; stop or unmount that, or choose another mountpoint",
            mount.fs_type
        ),
        _ => Ok(()),
    }
}

/// A mount that a crash left cannot be listed, and has nothing to tell.
pub fn warn_of_hidden_files(path: &Path) {
    if path.read_dir().is_ok_and(|mut entries| entries.next().is_some()) {
        tracing::warn!("{path:?} is not empty; the mount hides its files until it stops");
    }
}

pub fn clear_if_dead(path: &Path) -> Result<()> {
    if mounted_at(path)?.is_some_and(|mount| is_dead(&mount)) {
        detach(path, PROBE_DEADLINE)?;
    }
    Ok(())
}

fn mounted_at(path: &Path) -> Result<Option<tierline_keeper::Mount>> {
    match Site::inspect(path) {
        Ok(site) => Ok(site.mount),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error).with_context(|| format!("cannot inspect {path:?}")),
    }
}

fn is_dead(mount: &tierline_keeper::Mount) -> bool {
    let ask = |path: &Path| Ok(rustix::fs::statfs(path).map(drop)?);
    mount.volume().is_some()
        && touch(&mount.mountpoint, PROBE_DEADLINE, ask).is_err_and(|error| {
            matches!(Errno::from_io_error(&error), Some(Errno::NOTCONN | Errno::CONNABORTED))
        })
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_file_a_repeat_and_a_nested_mountpoint_are_refused_and_nothing_is_made() {
        let folder = tempfile::tempdir().unwrap();
        let at = |name: &str| folder.path().join(name);
        fs::write(at("file"), "").unwrap();
        std::os::unix::fs::symlink(".", at("here")).unwrap();
        for (names, fault) in [
            (["a", "file"], "not a directory"),
            (["a", "file/b"], "not a directory"),
            (["a", "here/a/"], "twice"),
            (["a/b", "a"], "inside"),
        ] {
            let error = resolve_all(&names.map(at)).unwrap_err().to_string();
            assert!(error.contains(fault), "{names:?}: {error}");
        }
        assert_eq!(resolve_all(&["a", "ab"].map(at)).unwrap().len(), 2);
        assert!(!at("a").exists());
    }
}
