//! Volumes: made, listed, enlarged and deleted.

use tierline_csi::csi::volume_capability::{
    AccessType, BlockVolume, MountVolume, access_mode::Mode,
};
use tierline_csi::csi::*;
use tonic::Code;

use crate::kubelet::{MIB, capability, claim, code, read_write_many};
use crate::rig::{META, Rig};

fn block() -> VolumeCapability {
    VolumeCapability { access_type: Some(AccessType::Block(BlockVolume {})), ..read_write_many() }
}

fn with_parameter(key: &str, value: &str) -> CreateVolumeRequest {
    CreateVolumeRequest { parameters: [(key.into(), value.into())].into(), ..claim("data", MIB) }
}

#[test]
fn s8_retries_make_one_volume_also_across_a_restart_of_the_meta_server() {
    let rig = Rig::start();
    let kubelet = &rig.kubelet;
    let request = with_parameter("tiers", "nvme,dram");
    let volume = kubelet.create(request.clone()).unwrap();
    assert_eq!(volume.capacity_bytes, MIB);
    rig.kill(META);
    assert_eq!(code(kubelet.create(request.clone())), Code::Unavailable);
    assert_eq!(code(kubelet.delete(&volume.volume_id)), Code::Unavailable);
    rig.start_meta();
    assert_eq!(kubelet.create(with_parameter("tiers", "dram, nvme")).unwrap(), volume);
    assert_eq!(rig.meta.list_volumes(None).unwrap().len(), 1);

    for (required_bytes, limit_bytes) in [(2 * MIB, 0), (1, MIB - 1)] {
        let capacity_range = Some(CapacityRange { required_bytes, limit_bytes });
        let resized = CreateVolumeRequest { capacity_range, ..request.clone() };
        assert_eq!(code(kubelet.create(resized)), Code::AlreadyExists);
    }
    assert_eq!(code(kubelet.create(with_parameter("replicas", "1"))), Code::AlreadyExists);

    for id in [&volume.volume_id, &volume.volume_id, "never-made"] {
        kubelet.delete(id).unwrap();
    }
    assert_eq!(code(kubelet.delete("")), Code::InvalidArgument);
    assert!(rig.meta.list_volumes(None).unwrap().is_empty());
}

#[test]
fn a_claim_that_cannot_be_met_is_refused_with_the_remedy_and_makes_nothing() {
    let rig = Rig::start();
    let using = |capability| CreateVolumeRequest {
        volume_capabilities: vec![read_write_many(), capability],
        ..claim("data", MIB)
    };
    let mounted = |mount| using(capability(Mode::SingleNodeWriter, mount));
    let ext4 = MountVolume { fs_type: "ext4".into(), ..Default::default() };
    let suid = MountVolume { mount_flags: vec!["suid".into()], ..Default::default() };
    let volume_content_source = Some(VolumeContentSource::default());
    let restored = CreateVolumeRequest { volume_content_source, ..claim("data", MIB) };
    let capacity_range = Some(CapacityRange { required_bytes: 2, limit_bytes: 1 });
    let inverted = CreateVolumeRequest { capacity_range, ..claim("data", MIB) };
    for (request, expected, words) in [
        (with_parameter("replica", "2"), Code::InvalidArgument, "use only tiers, replicas"),
        (with_parameter("tiers", "dram,hbm"), Code::FailedPrecondition, r#"["dram", "nvme"]"#),
        (using(block()), Code::InvalidArgument, "set volumeMode to Filesystem"),
        (using(VolumeCapability::default()), Code::InvalidArgument, "is required"),
        (mounted(ext4), Code::InvalidArgument, "leave fsType out"),
        (mounted(suid), Code::InvalidArgument, "mountOptions"),
        (restored, Code::InvalidArgument, "dataSource"),
        (inverted, Code::OutOfRange, "raise the limit"),
        (claim("data", -1), Code::InvalidArgument, "negative"),
        (claim("", MIB), Code::InvalidArgument, "name"),
        (claim(&"n".repeat(300), MIB), Code::InvalidArgument, "name"),
    ] {
        let refusal = rig.kubelet.create(request).unwrap_err();
        assert!(refusal.code() == expected && refusal.message().contains(words), "{refusal}");
    }
    assert!(rig.meta.list_volumes(None).unwrap().is_empty());
}

#[test]
fn every_file_system_access_mode_is_confirmed_and_block_mode_is_not() {
    let rig = Rig::start();
    let volume = rig.kubelet.create(claim("data", MIB)).unwrap().volume_id;
    let validate = |volume: &str, volume_capabilities| {
        let request = ValidateVolumeCapabilitiesRequest {
            volume_id: volume.into(),
            volume_capabilities,
            ..Default::default()
        };
        rig.kubelet.controller(async |c| c.validate_volume_capabilities(request).await)
    };
    let modes = (1..=7).map(|mode| capability(mode.try_into().unwrap(), MountVolume::default()));
    let all: Vec<_> = modes.collect();
    assert_eq!(validate(&volume, all.clone()).unwrap().confirmed.unwrap().volume_capabilities, all);
    let verdict = validate(&volume, vec![block()]).unwrap();
    assert!(verdict.confirmed.is_none() && verdict.message.contains("Block"));
    assert_eq!(code(validate(&volume, Vec::new())), Code::InvalidArgument);
    assert_eq!(code(validate("0000000000000001", all)), Code::NotFound);
}

#[test]
fn a_listing_gives_each_volume_once_in_pages() {
    let rig = Rig::start();
    let create = |n| rig.kubelet.create(claim(&format!("data-{n}"), MIB)).unwrap().volume_id;
    let mut made: Vec<_> = (0..4).map(create).collect();
    made.sort();
    let list = |max_entries, token: &str| {
        let request = ListVolumesRequest { max_entries, starting_token: token.into() };
        rig.kubelet.controller(async |c| c.list_volumes(request).await).map(|page| {
            let ids = page.entries.into_iter().map(|entry| entry.volume.unwrap().volume_id);
            (ids.collect::<Vec<_>>(), page.next_token)
        })
    };
    assert_eq!(list(0, "").unwrap(), (made.clone(), String::new()));
    let (first, token) = list(2, "").unwrap();
    assert_eq!(first, made[..2]);
    rig.kubelet.delete(&made[1]).unwrap();
    assert_eq!(list(2, &token).unwrap(), (made[2..].to_vec(), String::new()));
    assert_eq!(code(list(2, "page two")), Code::Aborted);
}

#[test]
fn capacity_is_that_of_the_tiers_that_the_class_names() {
    let rig = Rig::start();
    let room = |tiers: &str, capability| {
        let parameters = [("tiers".into(), tiers.into())].into();
        let request = GetCapacityRequest { volume_capabilities: vec![capability], parameters };
        rig.kubelet.controller(async |c| c.get_capacity(request).await).unwrap().available_capacity
    };
    assert!((1..=64 * MIB).contains(&room("dram", read_write_many())));
    assert!((64 * MIB + 1..=256 * MIB).contains(&room("", read_write_many())));
    assert_eq!((room("hbm", read_write_many()), room("", block())), (0, 0));
}
