# What the control plane and a node both do at boot, as the first process of new namespaces.
# shellcheck shell=bash

# become NAME STATE CACHE: moves into a root of its own, which borrows the host's programs
# read-only. So no hostPath can change the host, and the host's other mounts are not kept busy.
become() {
    local root=$2/$1/root pid _
    logs=/lab/$1/logs
    # /proc is still the parent namespace's, so this is the id that the parent knows us by.
    read -r pid _ </proc/self/stat
    echo "$pid $(start_time "/proc/$pid")" >"$2/$1/pid"

    mkdir -p "$root"
    mount --bind "$root" "$root"
    cd "$root" || return
    mkdir -p cache dev etc lab mnt proc root run sys tmp usr var/lib var/log
    cp -d --remove-destination /bin /sbin /lib /lib64 .
    ln -sfn /run var/run
    mount --bind -o ro /usr usr
    mount --bind -o ro /etc etc
    mount --bind -o ro "$3" cache
    mount --bind "$2" lab
    mount -t proc proc proc
    mount -t sysfs sysfs sys
    mount --rbind /sys/fs/cgroup sys/fs/cgroup
    mount -t tmpfs -o mode=755 tmpfs run
    make_devices
    pivot_root . mnt
    umount --lazy /mnt
    cd /

    echo "$1" >/proc/sys/kernel/hostname
    ip link set lo up
    echo 1 >/proc/sys/net/ipv4/ip_forward
}

# Privileged pods get every device of their node, so a node has only these.
make_devices() {
    mount -t tmpfs -o mode=755 tmpfs dev
    cp -a /dev/{null,zero,full,random,urandom,tty,fuse,kmsg} dev
    mkdir dev/pts dev/shm
    mount -t devpts -o newinstance,ptmxmode=666 devpts dev/pts
    ln -s pts/ptmx dev/ptmx
    ln -s /proc/self/fd dev/fd
    ln -s fd/0 dev/stdin
}

daemon() { "$@" </dev/null >>"$logs/$1.log" 2>&1 & }

# The first process must stay, and reap orphans.
stay() { exec catatonit -P; }
