# Where the lab keeps things, and its addresses, none of which exists outside its namespaces.
# shellcheck shell=bash disable=SC2034

# Inside the lab this folder is /lab, and the cache is /cache.
state=/var/lib/tierline-lab
cgroup=tierline-lab

control_address=10.77.0.1
pod_range=10.78.0.0/16
service_range=10.79.0.0/16
api_service_address=10.79.0.1

node_address() { echo "10.77.0.1${1#node}"; }
node_pod_range() { echo "10.78.${1#node}.0/24"; }

# start_time /proc/PID: prints nothing if the process has ended, reaped or not.
start_time() { awk '{ sub(/.*\) /, "") } $1 != "Z" { print $20 }' "$1/stat" 2>/dev/null; }

# One folder for each hierarchy under cgroup v1, and a single one under v2.
cgroup_hierarchies() { findmnt --noheadings --list --types cgroup,cgroup2 --output TARGET; }
