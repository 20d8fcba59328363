use tierline_proto::limits::{ENTRIES_PER_PAGE, MAX_LINKS, MAX_XATTR_BYTES};
use tierline_proto::{MetaError as E, RenameMode::*, *};

use crate::{harness::*, requests::*};

fn rename(rig: &mut Rig, from: Place, to: Place, mode: RenameMode) -> Result<Changed, E> {
    rig.change(Change::Rename { from, to, mode })
}

#[test]
fn a_new_volume_has_a_root_that_anyone_can_write_to() {
    let root = Rig::new().attr(ROOT);
    assert_eq!((root.mode, root.uid, root.gid, root.nlink, root.size), (0o777, 0, 0, 2, 4096));
}

#[test]
fn links_are_counted_and_times_move_as_on_a_local_disk() {
    let mut rig = Rig::new();
    let dir = rig.dir(ROOT, "d");
    assert_eq!((rig.attr(ROOT).nlink, rig.attr(dir).nlink), (3, 2));
    let file = rig.file(dir, "f");
    let born = rig.attr(file);
    let attrs = rig.change(Change::Link { ino: file, to: at(ROOT, "g") }).unwrap().attrs;
    let now = rig.now.wall;
    assert_eq!(attrs[0], Attr { nlink: 2, ctime: now, version: born.version + 1, ..born });
    assert_eq!((attrs[1].ino, attrs[1].mtime, attrs[1].ctime), (ROOT, now, now));

    assert_eq!(rig.change(Change::RemoveDir(at(ROOT, "d"))), Err(E::NotEmpty));
    assert_eq!(rig.change(Change::Unlink(at(ROOT, "d"))), Err(E::IsDirectory));
    assert_eq!(rig.change(Change::RemoveDir(at(ROOT, "g"))), Err(E::NotDirectory));
    assert_eq!(rig.change(Change::Link { ino: dir, to: at(ROOT, "e") }), Err(E::NotPermitted));
    assert_eq!(rig.change(create(ROOT, "g", FileKind::Fifo)), Err(E::Exists));
    assert_eq!(rig.change(create(file, "x", FileKind::File)), Err(E::NotDirectory));

    assert_eq!(rig.change(Change::Unlink(at(dir, "f"))).unwrap().attrs[0].nlink, 1);
    let attrs = rig.change(Change::RemoveDir(at(ROOT, "d"))).unwrap().attrs;
    assert_eq!((attrs[0].nlink, attrs[1].nlink, rig.info().inodes), (0, 2, 2));
    assert_eq!(rig.change(create(dir, "late", FileKind::File)), Err(E::NotFound));
    assert_eq!(rename(&mut rig, at(ROOT, "g"), at(dir, "g"), Replace), Err(E::NotFound));
}

#[test]
fn a_file_has_a_limited_number_of_links() {
    let mut rig = Rig::new();
    let ino = rig.file(ROOT, "0");
    let mut link = |index: u32| rig.change(Change::Link { ino, to: at(ROOT, &index.to_string()) });
    assert!((1..MAX_LINKS).all(|index| link(index).is_ok()));
    assert_eq!(link(MAX_LINKS), Err(E::TooManyLinks));
}

#[test]
fn a_bad_rename_is_refused_and_changes_nothing() {
    let mut rig = Rig::new();
    let outer = rig.dir(ROOT, "outer");
    let inner = rig.dir(outer, "inner");
    rig.dir(ROOT, "empty");
    rig.file(ROOT, "file");
    rig.file(inner, "deep");
    let before = rig.store.0.lock().rows.clone();
    for (from, to, mode, errno) in [
        (at(ROOT, "none"), at(ROOT, "x"), Replace, E::NotFound),
        (at(ROOT, "file"), at(ROOT, "x"), Exchange, E::NotFound),
        (at(ROOT, "file"), at(inner, "deep"), NoReplace, E::Exists),
        (at(ROOT, "file"), at(ROOT, "empty"), Replace, E::IsDirectory),
        (at(ROOT, "empty"), at(ROOT, "file"), Replace, E::NotDirectory),
        (at(ROOT, "empty"), at(ROOT, "outer"), Replace, E::NotEmpty),
        (at(inner, "deep"), at(ROOT, "outer"), Replace, E::NotEmpty),
    ] {
        assert_eq!(rename(&mut rig, from, to, mode), Err(errno));
    }
    assert_invalid(rename(&mut rig, at(ROOT, "outer"), at(outer, "x"), Replace));
    assert_invalid(rename(&mut rig, at(ROOT, "outer"), at(inner, "x"), Replace));
    assert_invalid(rename(&mut rig, at(inner, "deep"), at(ROOT, "outer"), Exchange));
    assert_eq!(rig.store.0.lock().rows, before);
}

#[test]
fn rename_replaces_exchanges_and_keeps_link_counts() {
    let mut rig = Rig::new();
    let (left, right) = (rig.dir(ROOT, "left"), rig.dir(ROOT, "right"));
    let (moved, victim) = (rig.dir(left, "d"), rig.dir(right, "d"));
    let changed = rename(&mut rig, at(left, "d"), at(right, "d"), Replace).unwrap();
    let links: Vec<_> = changed.attrs.iter().map(|attr| (attr.ino, attr.nlink)).collect();
    assert_eq!(links, [(moved, 2), (left, 2), (right, 3), (victim, 0)]);
    assert_eq!((rig.lookup(left, "d"), rig.list(moved, 0).parent), (None, right));

    let file = rig.file(left, "f");
    rename(&mut rig, at(left, "f"), at(right, "d"), Exchange).unwrap();
    assert_eq!((rig.lookup(left, "f"), rig.lookup(right, "d")), (Some(moved), Some(file)));
    assert_eq!((rig.attr(left).nlink, rig.attr(right).nlink), (3, 2));
    assert_eq!(rig.list(moved, 0).parent, left);

    let before = rig.attr(ROOT);
    let root = rename(&mut rig, at(ROOT, "left"), at(ROOT, "right"), Exchange).unwrap().attrs[1];
    assert_eq!((root.nlink, root.version), (before.nlink, before.version + 1));
    let listed: Vec<_> = rig.list(ROOT, 0).entries.iter().map(|entry| entry.attr.ino).collect();
    assert_eq!(listed, [right, left]);
}

#[test]
fn renaming_a_file_onto_its_own_link_does_nothing() {
    let mut rig = Rig::new();
    let ino = rig.file(ROOT, "a");
    let linked = rig.change(Change::Link { ino, to: at(ROOT, "b") }).unwrap().attrs[0];
    assert_eq!(rename(&mut rig, at(ROOT, "a"), at(ROOT, "b"), Replace).unwrap().attrs, [linked]);
    assert_eq!((rig.lookup(ROOT, "a"), rig.lookup(ROOT, "b")), (Some(ino), Some(ino)));
}

#[test]
fn a_listing_neither_skips_nor_repeats_while_its_directory_changes() {
    let mut rig = Rig::new();
    let count = ENTRIES_PER_PAGE + 10;
    let files: Vec<_> = (0..count).map(|index| rig.file(ROOT, &index.to_string())).collect();
    let first = rig.list(ROOT, 0);
    assert!(!first.complete && first.entries[0].cookie == 3);
    rig.change(Change::Unlink(at(ROOT, "0"))).unwrap();
    rename(&mut rig, at(ROOT, "1"), at(ROOT, "renamed"), Replace).unwrap();
    let second = rig.list(ROOT, first.entries.last().unwrap().cookie);
    assert!(second.complete);
    let seen = first.entries.iter().chain(&second.entries).map(|entry| entry.attr.ino);
    assert_eq!(seen.collect::<Vec<_>>(), files);
    assert_eq!(rig.list(ROOT, u64::MAX).entries, []);
}

#[test]
fn a_setgid_directory_passes_on_its_group() {
    let mut rig = Rig::new();
    let set = SetAttr { mode: Some(0o2775), gid: Some(99), ..SetAttr::default() };
    rig.change(Change::SetAttr { ino: ROOT, set }).unwrap();
    let (file, dir) = (rig.file(ROOT, "f"), rig.dir(ROOT, "d"));
    let (file, dir) = (rig.attr(file), rig.attr(dir));
    assert_eq!([(file.gid, file.mode), (dir.gid, dir.mode)], [(99, 0o644), (99, 0o2644)]);
}

#[test]
fn a_symlink_keeps_its_target() {
    let mut rig = Rig::new();
    let mut symlink = |target: Vec<u8>| {
        let node = NewNode { target, ..new_node(FileKind::Symlink) };
        rig.change(Change::Create { parent: ROOT, name: Some(name("s")), node })
    };
    assert_eq!(symlink(vec![]), Err(E::NotFound));
    assert_eq!(symlink(vec![b'x'; 4096]), Err(E::NameTooLong));
    let link = symlink(b"../\xff".into()).unwrap().attrs[0];
    assert_eq!((link.size, link.mode), (4, 0o777));
    assert_eq!(rig.query(Query::ReadLink(link.ino)), Ok(Reply::Bytes(b"../\xff".into())));
    assert_invalid(rig.query(Query::ReadLink(ROOT)));
    assert_invalid(rig.change(set_size(link.ino, 0)));
}

#[test]
fn a_temporary_file_can_be_given_a_name_but_a_deleted_one_cannot() {
    let mut rig = Rig::new();
    let temporary = Change::Create { parent: ROOT, name: None, node: new_node(FileKind::File) };
    let ino = rig.change(temporary).unwrap().attrs[0].ino;
    rig.write(ino, 0..100).unwrap();
    assert_eq!(rig.info().used, 0);
    assert_eq!(rig.change(Change::Link { ino, to: at(ROOT, "f") }).unwrap().used, 100);
    (0..2).for_each(|_| drop(rig.beat(rig.a, &[])));
    rig.sweep();
    assert_eq!(rig.attr(ino).nlink, 1);
    rig.change(Change::Unlink(at(ROOT, "f"))).unwrap();
    assert_eq!(rig.change(Change::Link { ino, to: at(ROOT, "f") }), Err(E::NotFound));
}

#[test]
fn extended_attributes_follow_their_flags_and_limits() {
    use XattrMode::{Create, Either, Replace};
    let mut rig = Rig::new();
    let set = |rig: &mut Rig, name: &[u8], len: Option<usize>, mode| {
        let (name, value) = (name.into(), len.map(|len| vec![7; len]));
        let changed = rig.change(Change::SetXattr { ino: ROOT, name, value, mode })?;
        Ok(changed.attrs[0].has_xattrs)
    };
    assert_eq!(set(&mut rig, b"user.a", Some(1), Replace), Err(E::NoXattr));
    assert_eq!(set(&mut rig, b"user.a", Some(0), Create), Ok(true));
    assert_eq!(set(&mut rig, b"user.a", Some(1), Create), Err(E::Exists));
    assert_eq!(set(&mut rig, b"user.a", Some(2), Replace), Ok(true));
    let value = rig.query(Query::Xattr { ino: ROOT, name: b"user.a".into() });
    assert_eq!(value, Ok(Reply::Bytes(vec![7, 7])));
    assert_eq!(rig.query(Query::XattrNames(ROOT)), Ok(Reply::Names(vec![b"user.a".into()])));
    assert_eq!(set(&mut rig, b"user.a", None, Either), Ok(false));
    assert_eq!(set(&mut rig, b"user.a", None, Either), Err(E::NoXattr));
    assert_invalid(set(&mut rig, b"user.a", Some(MAX_XATTR_BYTES + 1), Either));
    let mut long = |index: usize| set(&mut rig, format!("{index:255}").as_bytes(), Some(0), Either);
    assert!((0..256).all(|index| long(index).is_ok()));
    assert_eq!(long(256), Err(E::NoSpace));
}

#[test]
fn a_repeated_change_applies_once_even_after_a_restart() {
    let mut rig = Rig::new();
    let (volume, id) = (rig.volume, RequestId { stream: 9, serial: 9 });
    let change = create(ROOT, "f", FileKind::File);
    let request = |ticket| Request::Change { ticket, volume, id, change: change.clone() };
    let first = inside!(Reply::Changed, rig.call(request(rig.a)).unwrap());
    rig.restart();
    assert_eq!(rig.call(request(rig.a)), Err(E::Rejoin));
    rig.rejoin();
    assert_eq!(rig.call(request(rig.a)), Ok(Reply::Changed(Changed { repeat: true, ..first })));
    assert_eq!(rig.call(request(rig.b)), Err(E::Exists));
}

#[test]
fn inode_numbers_are_not_reused_after_a_power_cut() {
    let mut rig = Rig::new();
    let lost = rig.file(ROOT, "f");
    rig.store.cut_power();
    rig.restart();
    rig.rejoin();
    assert_eq!(rig.lookup(ROOT, "f"), None);
    assert!(rig.file(ROOT, "f") > lost);
}

#[test]
fn a_change_that_the_store_refuses_leaves_no_trace() {
    let mut rig = Rig::new();
    let request = rig.request(rig.a, create(ROOT, "f", FileKind::File));
    rig.store.0.lock().full = true;
    assert!(matches!(rig.call(request.clone()), Err(E::Store(_))));
    assert_eq!(rig.lookup(ROOT, "f"), None);
    rig.store.0.lock().full = false;
    assert!(!inside!(Reply::Changed, rig.call(request).unwrap()).repeat);
}
