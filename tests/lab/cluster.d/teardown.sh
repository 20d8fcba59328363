# Ending a node or the whole lab. Every wait here is bounded.
# shellcheck shell=bash disable=SC2154 # `cluster` and layout.sh set the variables.

has_ended() { [[ -z $(start_time "$1") ]]; }

# Frees whatever waits on a FUSE mount, in the PID namespace that starts at /proc/PID.
abort_fuse_under() {
    # Until that process has mounted its own /proc, the one that it sees lists strangers.
    [[ $1/root/proc/1/ns/pid -ef $1/ns/pid ]] || return 0
    bounded 10 "$here/abort-fuse" "$1"/root/proc/[0-9]* || echo "could not abort every FUSE mount" >&2
}

remove_cgroups() {
    local hierarchy
    for hierarchy in $(cgroup_hierarchies); do
        [[ ! -d $hierarchy/$1 ]] || find "$hierarchy/$1" -depth -type d -delete 2>/dev/null || return
    done
}

stop_node() {
    local pid process
    need_lab
    pid=$(node_pid "$1")
    process=/proc/$lab/root/proc/$pid
    abort_fuse_under "$process"
    has_ended "$process" || in_lab bash -c "kill -KILL $pid"
    within 20 has_ended "$process" || die "$1 still has a process 20 s after SIGKILL"
    rm "$state/$1/pid"
    within 5 remove_cgroups "$cgroup/$1" || die "cannot remove the cgroups $cgroup/$1"
}

down() {
    if lab=$(lab_pid); then
        abort_fuse_under "/proc/$lab"
        # The kernel kills the rest of a PID namespace with its first process, which ends last.
        kill -KILL "$lab"
        within 20 has_ended "/proc/$lab" || die "the lab (process $lab) still runs 20 s after SIGKILL"
    fi
    within 5 remove_cgroups "$cgroup" || die "cannot remove the cgroups $cgroup"
    bounded 60 rm -rf --one-file-system "$state"
}
