use std::fs;

use tierline_client::ErrorKind;

use super::*;

#[test]
fn any_range_of_a_local_remote_or_foreign_file_arrives_intact() {
    on_gpu_nodes("", &[], |cluster, a, b| {
        // Large enough for passthrough, and for more windows than lanes.
        let (size, elsewhere) = (21 * MIB + 77, cluster.root().join("file"));
        [&a.join("file"), &elsewhere].iter().for_each(|path| write_noise(path, 1, size));
        let ranges =
            [(0, size), (5, 1), (4 * MIB - 3, 9 * MIB), (size - MIB, 9 * MIB), (size + 1, 8)];
        let mut moved = 0;
        for (offset, len) in ranges {
            let expected = noise(1, offset.min(size)..size.min(offset + len));
            for mount in [a, b] {
                let transfer = read_expecting(0, &mount.join("file"), offset, len, &expected);
                assert_staged_since(&transfer, "no GPU tier");
            }
            assert_eq!(read_expecting(0, &elsewhere, offset, len, &expected).route, Route::Staged);
            moved += expected.len() as u64;
        }
        assert_eq!([0, 1].map(|node| cluster.report(node).gpu.staged.received_bytes), [moved; 2]);
        let status = output(tierline().arg("status").arg(b));
        assert!(status.contains("STAGED IN") && status.contains("no GPU tier"), "{status}");
    });
}

#[test]
fn bytes_written_from_a_gpu_are_read_on_another_node() {
    on_gpu_nodes("", &[], |cluster, a, b| {
        let bytes = noise(1, 0..13 * MIB + 5);
        let (buffer, file) = (upload(0, &bytes), File::create(a.join("file")).unwrap());
        // SAFETY: the buffer is that long.
        let transfer = unsafe { file.write_raw(7, buffer.as_ptr(), buffer.len()) }.unwrap();
        file.close().unwrap();
        assert_eq!((transfer.route, transfer.bytes), (Route::Staged, bytes.len()));
        assert_same(&fs::read(b.join("file")).unwrap(), &[&[0; 7], &bytes[..]].concat());
        assert_eq!(cluster.report(0).gpu.staged.sent_bytes, bytes.len() as u64);
    });
}

#[test]
fn an_absent_gpu_a_full_gpu_and_a_buffer_that_is_too_small_are_told_apart() {
    on_gpu_nodes("", &[], |_, a, _| {
        let kind = |gpu, len| DeviceBuffer::allocate(gpu, len).unwrap_err().kind();
        assert_eq!((kind(1, 1), kind(0, 2 << 30)), (ErrorKind::NoGpu, ErrorKind::GpuFull));
        let ([path], buffer) = (write_files(a), DeviceBuffer::allocate(0, 4096).unwrap());
        // SAFETY: the range is refused before anything is written.
        let refused = unsafe { File::open(&path).unwrap().read_raw(0, buffer.as_ptr(), 4097) };
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::InvalidArgument);
        read_whole(&path, 0);
    });
}

#[test]
fn s22_a_forked_child_reads_to_the_host_and_is_refused_the_gpu() {
    on_gpu_nodes("", &[], |_, a, b| {
        write_files::<1>(a);
        let (path, buffer) = (b.join("file0"), DeviceBuffer::allocate(0, 8).unwrap());
        read_whole(&path, 0);
        let in_child = || {
            let (file, mut bytes) = (File::open(&path).ok()?, vec![0; LEN as usize]);
            file.read_at(0, &mut bytes).ok()?;
            // SAFETY: the buffer is that long.
            let refused = unsafe { file.read_raw(0, buffer.as_ptr(), 8) }.err()?;
            (bytes == noise(0, 0..LEN) && refused.kind() == ErrorKind::Forked).then_some(())
        };
        let mut status = -1;
        // SAFETY: the only other thread is the test runner's, which is waiting.
        unsafe {
            match libc::fork() {
                0 => libc::_exit(in_child().is_none().into()),
                child => assert_eq!(libc::waitpid(child, &mut status, 0), child),
            }
        }
        assert_eq!(status, 0);
        read_whole(&path, 0);
    });
}
