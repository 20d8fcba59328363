//! The CUDA device, over the stand-in driver.
#![allow(clippy::unwrap_used)]

use std::{
    env,
    fs::{self, File},
    io::Read,
    os::fd::AsFd,
    process::Command,
    ptr,
};

use tierline_device::{Access, Device, Error, by_ordinal, devices, locate};

/// A driver starts once, so each test runs again in a process of its own, with these settings.
fn isolated(settings: &[(&str, &str)], test: impl FnOnce()) {
    if env::var_os("ISOLATED").is_some() {
        return test();
    }
    let mut again = Command::new("timeout");
    again.arg("120").arg(env::current_exe().unwrap());
    again.args(["--exact", std::thread::current().name().unwrap()]).env("ISOLATED", "1");
    again.env("LD_PRELOAD", cuda_stand_in::library().unwrap()).envs(settings.iter().copied());
    let output = again.output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && said.contains("1 passed"), "{}: {said}", output.status);
}

fn gpu() -> &'static dyn Device {
    by_ordinal(0).unwrap()
}

/// The wait status of a forked child, which exits with 0 if `check` holds.
fn in_child(check: impl FnOnce() -> bool) -> i32 {
    let mut status = 0;
    // SAFETY: the only other thread is the test runner's, which is waiting.
    unsafe {
        match libc::fork() {
            0 => libc::_exit(i32::from(!check())),
            child => assert_eq!(libc::waitpid(child, &mut status, 0), child),
        }
    }
    status
}

#[test]
fn host_memory_and_nonsense_are_told_apart_without_loading_a_driver() {
    isolated(&[("LD_PRELOAD", "")], || {
        assert!(locate([7_u8; 3].as_ptr(), 3).unwrap().is_none());
        for address in [ptr::null(), ptr::without_provenance(4096)] {
            assert!(matches!(locate(address, 1), Err(Error::BadPointer { .. })));
        }
        assert!(!fs::read_to_string("/proc/self/maps").unwrap().contains("libcuda"));
    });
}

#[test]
fn an_old_driver_is_refused_by_its_version() {
    isolated(&[("CUDA_STAND_IN_VERSION", "11040")], || {
        assert_eq!(devices().err(), Some(Error::OldDriver("it is for CUDA 11.4".into())));
    });
}

#[test]
fn a_missing_driver_is_an_error_and_no_panic() {
    isolated(&[("LD_PRELOAD", "")], || {
        let missing = devices().err() == Some(Error::NoDriver);
        assert_eq!(missing, !fs::read_to_string("/proc/self/maps").unwrap().contains("libcuda"));
    });
}

#[test]
fn a_driver_that_lacks_a_symbol_is_refused_by_its_name() {
    let (maps, folder) =
        (fs::read_to_string("/proc/self/maps").unwrap(), tempfile::tempdir().unwrap());
    let libc = maps.split_whitespace().find(|word| word.contains("/libc.so")).unwrap();
    std::os::unix::fs::symlink(libc, folder.path().join("libcuda.so")).unwrap();
    isolated(&[("LD_PRELOAD", ""), ("LD_LIBRARY_PATH", folder.path().to_str().unwrap())], || {
        assert_eq!(devices().err(), Some(Error::OldDriver("it lacks cuInit".into())));
    });
}

#[test]
fn a_driver_without_gpus_says_so() {
    isolated(&[("CUDA_STAND_IN_DEVICES", "")], || {
        assert!(matches!(devices(), Err(Error::NoDevice(_))));
    });
}

#[test]
fn a_pointer_leads_to_its_gpu_and_a_reused_address_to_a_new_buffer() {
    isolated(&[("CUDA_STAND_IN_DEVICES", "5,2")], || {
        assert_eq!(by_ordinal(2).err(), Some(Error::NoSuchDevice { ordinal: 2, count: 2 }));
        let second = by_ordinal(1).unwrap();
        assert_eq!(second.info().uuid.to_string(), "GPU-02020202-0202-0202-0202-020202020202");
        let buffer_id = || {
            let memory = second.allocate(8192).unwrap();
            assert!(locate(memory.address() as *const u8, 8193).is_err());
            let found = locate((memory.address() + 3) as *const u8, 100).unwrap().unwrap();
            assert_eq!(found.device.info().ordinal, 1);
            found.buffer_id
        };
        assert_ne!(buffer_id(), buffer_id());
    });
}

#[test]
fn a_copy_is_done_only_after_the_wait_and_the_host_cannot_touch_device_memory() {
    isolated(&[], || {
        let (memory, stream) = (gpu().allocate(4).unwrap(), gpu().stream().unwrap());
        memory.write(0, b"gold").unwrap();
        let mut seen = [0; 4];
        // SAFETY: both ranges outlive the wait. The child is meant to fault.
        unsafe {
            stream.download(seen.as_mut_ptr(), memory.address(), 4).unwrap();
            assert_eq!(ptr::read_volatile(&seen), [0; 4]);
            stream.wait().unwrap();
            assert_eq!(&ptr::read_volatile(&seen), b"gold");
            let status = in_child(|| ptr::read_volatile(memory.address() as *const u8) == b'g');
            assert_eq!(libc::WTERMSIG(status), libc::SIGSEGV);
        }
    });
}

#[test]
fn a_full_gpu_is_its_own_error_and_recovers() {
    isolated(&[("CUDA_STAND_IN_MEMORY", "4194304")], || {
        let taken = gpu().allocate_shareable((2 << 20) + 1).unwrap();
        assert_eq!(gpu().allocate(9).err(), Some(Error::OutOfMemory { ordinal: 0, wanted: 9 }));
        drop(taken);
        assert_eq!(gpu().memory_use().unwrap().free, 4 << 20);
    });
}

#[test]
fn an_import_outlives_its_maker_is_read_only_and_shows_clean_padding() {
    isolated(&[("CUDA_STAND_IN_DEVICES", "0,1")], || {
        let (made, descriptor) = gpu().allocate_shareable(4).unwrap();
        made.write(0, b"gold").unwrap();
        drop(made);
        assert!(by_ordinal(1).unwrap().import(descriptor.as_fd(), 4, Access::Read).is_err());
        let (imported, mut seen) =
            (gpu().import(descriptor.as_fd(), 6, Access::Read).unwrap(), [1; 6]);
        imported.read(0, &mut seen).unwrap();
        assert_eq!(&seen, b"gold\0\0");
        assert!(imported.write(0, b"lead").is_err());
    });
}

#[test]
fn a_dma_buf_is_rounded_outwards_to_pages() {
    isolated(&[], || {
        let memory = gpu().allocate(1 << 20).unwrap();
        memory.write(70_000, b"gold").unwrap();
        gpu().before_rdma(memory.address()).unwrap();
        let exported = gpu().export_dma_buf(memory.address() + 70_000, 4).unwrap();
        let (at, mut pages) = (memory.address() + 70_000 - exported.address, vec![0; exported.len]);
        File::from(exported.descriptor).read_exact(&mut pages).unwrap();
        assert_eq!(&pages[at as usize..][..4], b"gold");
        gpu().after_rdma_write().unwrap();
    });
}

#[test]
fn s22_a_child_may_use_cuda_only_if_its_parent_had_not() {
    isolated(&[], || {
        assert!(locate([7_u8].as_ptr(), 1).unwrap().is_none());
        assert_eq!(in_child(|| gpu().allocate(1).is_ok()), 0);
        let memory = gpu().allocate(4).unwrap();
        let refused = || locate(memory.address() as *const u8, 4).err() == Some(Error::Forked);
        assert_eq!(in_child(|| refused() && locate([7_u8].as_ptr(), 1).is_ok()), 0);
        memory.write(0, b"gold").unwrap();
    });
}
