//! Names and attributes: changed on one node, and seen on the other.

use std::ffi::OsStr;
use std::fs::{self, File, FileTimes};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, chown, symlink};
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use rustix::fs::{
    AtFlags, CWD, FileType, Mode, OFlags, RenameFlags, XattrFlags, getxattr, linkat, listxattr,
    makedev, mknodat, removexattr, renameat_with, setxattr,
};

use crate::harness::*;

fn chmod(path: impl AsRef<Path>, mode: u32) {
    fs::set_permissions(path, PermissionsExt::from_mode(mode)).unwrap();
}

#[test]
fn files_folders_and_links_made_on_one_node_are_on_the_other() {
    on_two_nodes(|_, a, b| {
        fs::create_dir_all(a.join("d/e")).unwrap();
        fs::write(a.join("d/file"), "text").unwrap();
        symlink("d/file", a.join("soft")).unwrap();
        fs::hard_link(a.join("d/file"), a.join("hard")).unwrap();

        assert_eq!(names_in(b), ["d", "hard", "soft"]);
        assert_eq!(fs::read_link(b.join("soft")).unwrap(), Path::new("d/file"));
        assert_eq!(text(b.join("soft")), "text");
        let hard = b.join("hard").metadata().unwrap();
        assert_eq!((hard.nlink(), hard.ino()), (2, a.join("d/file").metadata().unwrap().ino()));
        assert_eq!(b.join("d").metadata().unwrap().nlink(), 3);

        assert_eq!(errno(fs::remove_dir(b.join("d"))), Errno::NOTEMPTY);
        assert_eq!(errno(File::create_new(b.join("hard"))), Errno::EXIST);
        fs::remove_dir_all(b.join("d")).unwrap();
        assert_eq!(names_in(a), ["hard", "soft"]);
        assert_eq!(a.join("hard").metadata().unwrap().nlink(), 1);
        assert_eq!(errno(fs::read(a.join("soft"))), Errno::NOENT);
    });
}

#[test]
fn special_files_and_nanosecond_times_are_kept() {
    on_two_nodes(|_, a, b| {
        mknodat(CWD, a.join("pipe"), FileType::Fifo, Mode::RUSR, 0).unwrap();
        mknodat(CWD, a.join("disk"), FileType::BlockDevice, Mode::RUSR, makedev(259, 300)).unwrap();
        assert!(b.join("pipe").metadata().unwrap().file_type().is_fifo());
        assert_eq!(b.join("disk").metadata().unwrap().rdev(), makedev(259, 300));

        let (old, new) = (Duration::new(86_400, 1), Duration::new(1 << 33, 999_999_999));
        let (old, new) = (UNIX_EPOCH - old, UNIX_EPOCH + new);
        let mut file = File::create(a.join("dated")).unwrap();
        file.write_all(b"set before the close, as `cp -p` does").unwrap();
        file.set_times(FileTimes::new().set_accessed(old).set_modified(new)).unwrap();
        close(file);
        let seen = b.join("dated").metadata().unwrap();
        assert_eq!((seen.accessed().unwrap(), seen.modified().unwrap()), (old, new));
    });
}

#[test]
fn rename_replaces_refuses_or_exchanges_as_asked() {
    on_two_nodes(|_, a, b| {
        let rename = |from, to, flags| renameat_with(CWD, a.join(from), CWD, a.join(to), flags);
        fs::create_dir_all(b.join("d/inner")).unwrap();
        fs::write(b.join("x"), "x").unwrap();
        fs::write(b.join("y"), "y").unwrap();

        assert_eq!(errno(rename("x", "y", RenameFlags::NOREPLACE)), Errno::EXIST);
        assert_eq!(errno(rename("x", "missing", RenameFlags::EXCHANGE)), Errno::NOENT);
        assert_eq!(errno(rename("d", "d/inner/d", RenameFlags::empty())), Errno::INVAL);
        rename("x", "y", RenameFlags::EXCHANGE).unwrap();
        assert_eq!([text(b.join("x")), text(b.join("y"))], ["y", "x"]);
        rename("x", "d", RenameFlags::EXCHANGE).unwrap();
        assert_eq!(names_in(b.join("x")), ["inner"]);
        rename("d", "y", RenameFlags::empty()).unwrap();
        rename("y", "x/inner/z", RenameFlags::NOREPLACE).unwrap();
        assert_eq!(names_in(b), ["x"]);
        assert_eq!(text(b.join("x/inner/z")), "y");
    });
}

#[test]
fn any_bytes_make_a_name_up_to_the_limit() {
    on_two_nodes(|_, a, b| {
        let longest = [b'n'; 255];
        let names: [&[u8]; 8] =
            [b"\xff\xfe", b"a\nb", b" ", b"-rf", b"'; DROP TABLE x;--", b"%_\\", b"...", &longest];
        for name in names {
            fs::write(a.join(OsStr::from_bytes(name)), name).unwrap();
        }
        let listed: Vec<_> = fs::read_dir(b).unwrap().map(Result::unwrap).collect();
        assert_eq!(listed.len(), names.len());
        for entry in listed {
            assert_eq!(fs::read(entry.path()).unwrap(), entry.file_name().as_bytes());
        }
        assert_eq!(errno(File::create(a.join("n".repeat(256)))), Errno::NAMETOOLONG);
        symlink("t".repeat(4095), a.join("far")).unwrap();
        assert_eq!(fs::read_link(b.join("far")).unwrap().as_os_str().len(), 4095);
    });
}

#[test]
fn permissions_set_on_one_node_bind_users_on_the_other() {
    on_two_nodes(|_, a, b| {
        fs::write(a.join("secret"), "text").unwrap();
        assert_eq!(as_nobody(|| text(b.join("secret"))), "text");
        chmod(a.join("secret"), 0o600);
        assert_eq!(as_nobody(|| errno(fs::read(b.join("secret")))), Errno::ACCESS);
        chown(a.join("secret"), Some(NOBODY), None).unwrap();
        assert_eq!(as_nobody(|| text(b.join("secret"))), "text");

        fs::create_dir(a.join("shared")).unwrap();
        chown(a.join("shared"), None, Some(4242)).unwrap();
        chmod(a.join("shared"), 0o3777);
        fs::write(a.join("shared/tool"), "text").unwrap();
        chmod(a.join("shared/tool"), 0o6777);
        as_nobody(|| {
            assert_eq!(errno(fs::remove_file(b.join("shared/tool"))), Errno::PERM);
            open_append(b.join("shared/tool")).write_all(b"more").unwrap();
            fs::create_dir(b.join("shared/own")).unwrap();
        });
        assert_eq!(a.join("shared/tool").metadata().unwrap().mode() & 0o7777, 0o777);
        let own = a.join("shared/own").metadata().unwrap();
        assert_eq!((own.uid(), own.gid(), own.mode() & 0o2000), (NOBODY, 4242, 0o2000));
    });
}

#[test]
fn extended_attributes_cross_nodes() {
    on_two_nodes(|_, a, b| {
        let (here, there) = (a.join("file"), b.join("file"));
        let get = |name: &str| {
            let mut value = vec![0; 64 << 10];
            getxattr(&there, name, &mut value[..]).map(|len| value[..len].to_vec())
        };
        fs::write(&here, "").unwrap();
        assert_eq!(get("user.k"), Err(Errno::NODATA));
        assert_eq!(setxattr(&here, "user.k", b"v", XattrFlags::REPLACE), Err(Errno::NODATA));
        setxattr(&here, "user.k", b"", XattrFlags::CREATE).unwrap();
        assert_eq!(get("user.k"), Ok(vec![]));
        assert_eq!(setxattr(&there, "user.k", b"v", XattrFlags::CREATE), Err(Errno::EXIST));

        let largest = noise(1, 0..64 * KIB);
        setxattr(&here, "user.k", &largest, XattrFlags::REPLACE).unwrap();
        assert_same(&get("user.k").unwrap(), &largest);
        assert_eq!(getxattr(&there, "user.k", &mut [0; 8]), Err(Errno::RANGE));
        let mut names = [0; 64];
        let len = listxattr(&there, &mut names).unwrap();
        assert_eq!(&names[..len], b"user.k\0");
        removexattr(&here, "user.k").unwrap();
        assert_eq!(get("user.k"), Err(Errno::NODATA));
    });
}

#[test]
fn a_temporary_file_has_no_name_until_it_is_linked() {
    on_two_nodes(|_, a, b| {
        let unnamed = rustix::fs::open(a, OFlags::TMPFILE | OFlags::RDWR, Mode::RWXU).unwrap();
        let mut file = File::from(unnamed);
        file.write_all(&noise(1, 0..5 * MIB)).unwrap();
        assert!(names_in(b).is_empty());
        assert_eq!(file.metadata().unwrap().nlink(), 0);

        let handle = format!("/proc/self/fd/{}", file.as_raw_fd());
        linkat(CWD, handle, CWD, a.join("named"), AtFlags::SYMLINK_FOLLOW).unwrap();
        // Linking is how such a file is published, so it must be whole before the close.
        assert_noise(b.join("named"), 1, 5 * MIB);
    });
}

#[test]
fn a_program_runs_from_the_volume_and_can_be_replaced() {
    on_two_nodes(|_, a, b| {
        fs::copy("/bin/echo", a.join("echo")).unwrap();
        assert_eq!(shell(b, "./echo first"), "first\n");
        shell(a, "printf '#!/bin/sh\\necho second' >new; chmod +x new; mv new echo");
        assert_eq!(shell(b, "./echo first"), "second\n");

        // Large enough for passthrough.
        shell(a, "{ cat /bin/echo; head -c 20M /dev/zero; } >large; chmod +x large");
        assert_eq!([a, b].map(|node| shell(node, "./large third")), ["third\n"; 2]);
    });
}
