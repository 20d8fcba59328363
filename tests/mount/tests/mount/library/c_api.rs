//! C programs, compiled with only the installed header and pkg-config.

use super::*;

const REPOSITORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

/// Leaves the program at `folder/program`.
fn compile(folder: &Path, source: &str) {
    let library = Path::new(tierline().get_program()).with_file_name("libtierline.so");
    let script = format!(
        r#"'{REPOSITORY}/dataplane/capi/install' prefix '{}'
        export PKG_CONFIG_PATH="$PWD/prefix/lib/pkgconfig"
        cc -std=c11 -Wall -Wextra -Wpedantic -Werror '{REPOSITORY}/{source}' \
            $(pkg-config --cflags --libs tierline) -o program"#,
        library.display()
    );
    shell(folder, &script);
}

#[test]
fn the_example_writes_on_one_node_and_reads_on_another() {
    on_one_replica(|cluster, _, _| {
        compile(cluster.root(), "examples/c/handoff.c");
        let said = shell(cluster.root(), "./program m0/weights m1/weights");
        assert_eq!(said, "25165824 bytes at 0 are on node1\nnode2 read 25165824 bytes: the same\n");
        assert_eq!(
            shell(cluster.root(), "./program plain plain"),
            "this machine read 25165824 bytes: the same\n"
        );
        let needed = shell(cluster.root(), "ldd prefix/lib/libtierline.so");
        assert!(
            needed.contains("libc.so") && !needed.contains("verbs") && !needed.contains("cuda"),
            "{needed}"
        );
    });
}

#[test]
fn every_call_works_and_bad_arguments_get_a_status() {
    on_one_node(|cluster, a| {
        compile(cluster.root(), "tests/mount/tests/mount/library/every_call.c");
        shell(a, "../program");
        assert_eq!(a.join("f").metadata().unwrap().len(), MIB);
    });
}
