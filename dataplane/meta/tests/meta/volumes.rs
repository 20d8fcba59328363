use tierline_proto::limits::ENTRIES_PER_PAGE;
use tierline_proto::*;

use crate::{harness::*, requests::*};

#[test]
fn creating_a_volume_again_finds_it_if_it_would_do() {
    let mut rig = Rig::new();
    let info = rig.info();
    let mut create = |spec| rig.call(Request::CreateVolume(spec));
    assert_eq!(create(VolumeSpec::new("data", 1)), Ok(Reply::Volume(info.clone())));
    assert_eq!(create(VolumeSpec::new("data", u64::MAX)), Err(MetaError::VolumeExists));
    assert_eq!(create(VolumeSpec { replicas: 3, ..info.spec }), Err(MetaError::VolumeExists));
    assert_invalid(create(VolumeSpec::new("", 1)));
    assert_invalid(create(VolumeSpec::new("new", 0)));
    assert_invalid(create(VolumeSpec { replicas: 9, ..VolumeSpec::new("new", 1) }));
    assert_invalid(create(VolumeSpec { min_replicas: 3, ..VolumeSpec::new("new", 1) }));
}

#[test]
fn volumes_are_listed_in_pages() {
    let mut rig = Rig::new();
    for index in 0..ENTRIES_PER_PAGE {
        rig.step(&Request::CreateVolume(VolumeSpec::new(index.to_string(), 1))).unwrap();
    }
    let mut after = None;
    let lengths = [(); 3].map(|()| {
        let page = inside!(Reply::Volumes, rig.call(Request::ListVolumes { after }).unwrap());
        after = page.last().map(|volume| volume.id);
        page.len()
    });
    assert_eq!(lengths, [ENTRIES_PER_PAGE, 1, 0]);
}

#[test]
fn a_deleted_volume_is_gone_at_once_and_leaves_nothing_behind() {
    let mut rig = Rig::new();
    let (ino, volume) = (rig.fragmented("f", 2000), rig.volume);
    rig.change(Change::Lock { ino, lock: write_lock(1, 0..1) }).unwrap();
    let kept = rig.call(Request::CreateVolume(VolumeSpec::new("kept", 1))).unwrap();
    for _ in 0..2 {
        assert_eq!(rig.call(Request::DeleteVolume(volume)), Ok(Reply::Done));
    }
    assert_eq!(rig.query(Query::Attr(ino)), Err(MetaError::NoVolume));
    assert_eq!(rig.call(Request::FindVolume { name: "data".into() }), Err(MetaError::NoVolume));
    assert_eq!(rig.poll(rig.a, 0).events, [Event::RevokeAll]);
    assert_eq!(rig.machine.sweep(rig.now), Ok(true));
    assert!(rig.rows_of_volume() > 0);

    rig.restart();
    rig.rejoin();
    rig.sweep();
    assert_eq!(rig.rows_of_volume(), 0);
    for ticket in [rig.a, rig.b] {
        let orders = rig.beat(ticket, &[]);
        assert_eq!((orders.drop_volumes, orders.volumes), (vec![volume], vec![]));
    }
    assert_eq!(rig.call(Request::FindVolume { name: "kept".into() }), Ok(kept));
}
