//! The plugin and the agent die, freeze and come back.

use std::{fs, thread};

use rustix::process::Signal;
use tonic::Code;

use crate::kubelet::{MIB, code};
use crate::processes::eventually;
use crate::rig::{AGENT, PLUGIN, Rig};

fn problem(rig: &Rig, volume: &str, pod: &str) -> String {
    let stats = rig.kubelet.stats(volume, pod).unwrap();
    let condition = stats.volume_condition.unwrap();
    assert!(condition.abnormal && !stats.usage.is_empty());
    condition.message
}

#[test]
fn s1_open_files_work_through_the_death_of_the_plugin_and_then_of_the_agent() {
    let rig = Rig::start();
    let volume = rig.kubelet.staged_volume(64 * MIB);
    let mut pod = rig.pod(&rig.kubelet.publish(&volume, "a").unwrap());
    pod.run("seq 4 > input; exec 3< input 4> output");
    let copy_a_line = "read -r line <&3 && echo $line >&4";
    for signal in [Signal::KILL, Signal::TERM] {
        assert_eq!(rig.processes.end(PLUGIN, signal).success(), signal == Signal::TERM);
        pod.run(copy_a_line);
        rig.start_plugin();

        assert_eq!(rig.processes.end(AGENT, signal).success(), signal == Signal::TERM);
        pod.begin(copy_a_line);
        rig.start_agent();
        pod.finish().unwrap();
    }
    assert_eq!(pod.run("exec 3<&- 4>&-; cat output"), "1\n2\n3\n4");
}

#[test]
fn s4_a_pod_leaves_while_the_agent_is_frozen_or_dead() {
    let rig = Rig::start();
    let kubelet = &rig.kubelet;
    let volume = kubelet.staged_volume(MIB);
    for frozen in [true, false] {
        let mut pod = rig.pod(&kubelet.publish(&volume, "a").unwrap());
        pod.run("echo saved >> log");
        if frozen {
            rig.processes.freeze(AGENT);
        } else {
            rig.kill(AGENT);
        }
        assert!(problem(&rig, &volume, "a").contains("does not answer"));
        pod.begin("touch never");

        kubelet.unpublish(&volume, "a").unwrap();
        kubelet.unstage(&volume).unwrap();
        assert!(pod.finish().is_err() && rig.mounts().is_empty());
        if frozen {
            rig.processes.thaw(AGENT);
        } else {
            rig.start_agent();
        }
        kubelet.stage(&volume).unwrap();
    }
    assert_eq!(rig.pod(&kubelet.publish(&volume, "b").unwrap()).run("cat log"), "saved\nsaved");
}

#[test]
fn s4_a_pod_leaves_when_a_new_plugin_finds_the_agent_frozen() {
    let rig = Rig::start();
    let volume = rig.kubelet.staged_volume(MIB);
    let mut pod = rig.pod(&rig.kubelet.publish(&volume, "a").unwrap());
    rig.processes.freeze(AGENT);
    rig.kill(PLUGIN);
    rig.launch_plugin();
    eventually(|| rig.kubelet.unpublish(&volume, "a").is_ok());
    pod.begin("stat -f .");
    rig.kubelet.unstage(&volume).unwrap();
    assert!(pod.finish().is_err() && rig.mounts().is_empty());
}

#[test]
fn s4_after_both_have_died_old_pods_leave_and_new_ones_start() {
    let rig = Rig::start();
    let kubelet = &rig.kubelet;
    let volume = kubelet.staged_volume(MIB);
    let mut old = rig.pod(&kubelet.publish(&volume, "old").unwrap());
    kubelet.publish(&volume, "retried").unwrap();
    old.run("echo saved > log");
    rig.kill(AGENT);
    // This leaves a thread of the plugin waiting in the mount, which must not keep it alive.
    assert!(problem(&rig, &volume, "old").contains("does not answer"));
    rig.kill(PLUGIN);
    old.fails("stat -f .", "not connected");

    rig.start_plugin();
    assert!(problem(&rig, &volume, "old").contains("delete the pod"));
    rig.start_agent();
    for pod in ["new", "retried"] {
        assert_eq!(rig.pod(&kubelet.publish(&volume, pod).unwrap()).run("cat log"), "saved");
    }
    assert_eq!(rig.mounts().len(), 4);

    rig.kill(AGENT);
    rig.kill(PLUGIN);
    rig.start_plugin();
    for pod in ["old", "new", "retried"] {
        kubelet.unpublish(&volume, pod).unwrap();
    }
    kubelet.unstage(&volume).unwrap();
    assert!(rig.mounts().is_empty());
}

#[test]
fn a_second_call_on_a_busy_volume_is_aborted_but_a_pod_may_still_leave() {
    let rig = Rig::start();
    let kubelet = &rig.kubelet;
    let volume = kubelet.staged_volume(MIB);
    kubelet.publish(&volume, "leaving").unwrap();
    rig.processes.freeze(AGENT);
    let mut codes = thread::scope(|scope| {
        let calls = [(); 2].map(|()| scope.spawn(|| code(kubelet.stage(&volume))));
        eventually(|| calls.iter().any(|call| call.is_finished()));
        kubelet.unpublish(&volume, "leaving").unwrap();
        rig.processes.thaw(AGENT);
        calls.map(|call| call.join().unwrap())
    });
    codes.sort_by_key(|code| *code as i32);
    assert_eq!(codes, [Code::Ok, Code::Aborted]);
}

#[test]
fn s6_retries_and_restarts_do_not_grow_the_mount_table() {
    let rig = Rig::start();
    let kubelet = &rig.kubelet;
    let seen_by_the_plugin = || {
        let table = format!("/proc/{}/mountinfo", rig.processes.pid(PLUGIN));
        fs::read_to_string(table).unwrap().matches("fuse.tierline").count()
    };
    let volume = kubelet.staged_volume(MIB);
    let publish = || kubelet.publish_with(&volume, "a", |request| request.readonly = true).unwrap();
    publish();
    let mounts = rig.mounts();
    for _ in 0..10 {
        rig.kill(PLUGIN);
        rig.start_plugin();
        for _ in 0..5 {
            kubelet.stage(&volume).unwrap();
            publish();
        }
        assert_eq!((rig.mounts(), seen_by_the_plugin()), (mounts.clone(), 2));
    }
    kubelet.unpublish(&volume, "a").unwrap();
    kubelet.unstage(&volume).unwrap();
    assert_eq!((rig.mounts().len(), seen_by_the_plugin(), rig.agent_mounts()), (0, 0, 0));
}
