#!/usr/bin/env bash
# Throw-away single-node Slurm cluster for tests (Linux, run as root).
#
#   local-slurm.sh start STATE
#   local-slurm.sh run   STATE COMMAND...       run a client, e.g. snakemake or squeue
#   local-slurm.sh stop  STATE
#
# Debian packages: slurmctld slurmd slurm-client munge iproute2
#
# Slurm listens on every interface, so the cluster lives in a private network
# namespace whose only interface is loopback. Clients join it through `run`,
# and have no other network. Keep STATE short (it holds Unix sockets), without
# spaces, and under folders that everybody may traverse (munged insists).
set -euo pipefail

die() { echo "local-slurm: $*" >&2; exit 1; }

[ $# -ge 2 ] || die "usage: $0 start STATE | run STATE COMMAND... | stop STATE"
action=$1
state=$(realpath -m "$2")
shift 2
export SLURM_CONF=$state/slurm.conf

# A pid file holds "pid start-time", so a recycled pid is never signalled.
start_time() { sed 's/.*) //' "/proc/$1/stat" 2>/dev/null | awk '$1 != "Z" {print $20}'; }
pid_of() { cut -d' ' -f1 "$state/pids/$1"; }
alive() {
    local pid started
    [ -f "$state/pids/$1" ] && read -r pid started <"$state/pids/$1" &&
        [ -n "$started" ] && [ "$(start_time "$pid")" = "$started" ]
}

spawn() {
    local name=$1
    shift
    "$@" >"$state/log/$name.out" 2>&1 </dev/null &
    echo "$! $(start_time $!)" >"$state/pids/$name"
}

wait_for() {
    local what=$1 deadline=$((SECONDS + 60))
    shift
    until "$@" >/dev/null 2>&1; do
        ((SECONDS < deadline)) || die "timed out waiting for $what; see $state/log"
        sleep 0.2
    done
}

inside() { "${enter[@]}" "$@"; }
find_namespace() { enter=(nsenter --target "$(pid_of namespace)" --net --uts --); }
namespace_ready() { [ "$(cat "/proc/$(pid_of namespace)/comm")" = sleep ]; }
node_idle() { [ "$(inside sinfo --noheader --format=%T)" = idle ]; }

write_config() {
    cat >"$SLURM_CONF" <<EOF
ClusterName=local
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$state/munge.sock
StateSaveLocation=$state/ctld
SlurmdSpoolDir=$state/spool
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/slurmd.pid
MailProg=$(type -P true)
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=500
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
KillWait=2
NodeName=localhost NodeAddr=127.0.0.1 CPUs=${LOCAL_SLURM_CPUS:-2} RealMemory=${LOCAL_SLURM_MB:-64000}
PartitionName=main Nodes=localhost Default=YES State=UP
EOF
    # Snakemake's job-step plugin drops SLURM_CONF before it calls srun.
    cat >"$state/bin/srun" <<EOF
#!/bin/sh
SLURM_CONF='$SLURM_CONF' exec '$(type -P srun)' "\$@"
EOF
    chmod +x "$state/bin/srun"
}

start() {
    [ "$(id -u)" = 0 ] || die "must run as root"
    for program in unshare nsenter ip munged slurmctld slurmd sinfo srun; do
        command -v "$program" >/dev/null || die "$program is not installed"
    done
    ! alive namespace || die "already running in $state"
    mkdir -p "$state"/{bin,pids,log,ctld,spool}
    chmod 755 "$state"
    trap stop EXIT

    # Slurm's address look-ups fail while 127.0.0.1 is the only address.
    spawn namespace unshare --net --uts sh -ec \
        'hostname localhost; ip link set lo up; ip addr add 127.0.0.2/8 dev lo; exec sleep infinity'
    wait_for "the network namespace" namespace_ready
    find_namespace

    (umask 077 && head -c 128 /dev/urandom >"$state/munge.key")
    spawn munged munged --foreground --key-file="$state/munge.key" --socket="$state/munge.sock" \
        --pid-file="$state/munged.pid" --seed-file="$state/munge.seed"
    wait_for munged munge --socket="$state/munge.sock" --no-input

    write_config
    spawn slurmctld "${enter[@]}" slurmctld -D -c
    spawn slurmd "${enter[@]}" slurmd -D -N localhost
    wait_for "an idle node" node_idle
    trap - EXIT
    echo "ready: $0 run $state sinfo"
}

stop() {
    if alive namespace && alive slurmctld && alive slurmd; then
        find_namespace
        inside timeout 10 scancel --partition=main || true
        for _ in {1..50}; do
            [ -n "$(inside timeout 2 squeue --noheader)" ] || break
            sleep 0.2
        done
    fi
    for name in slurmd slurmctld munged namespace; do
        if alive "$name"; then kill "$(pid_of "$name")" || true; fi
        for _ in {1..100}; do
            alive "$name" || break
            sleep 0.1
        done
        if alive "$name"; then kill -KILL "$(pid_of "$name")" || true; fi
        rm -f "$state/pids/$name"
    done
}

case $action in
start) start ;;
stop) stop ;;
run)
    alive namespace || die "no cluster is running in $state"
    [ $# -gt 0 ] || die "run needs a command"
    find_namespace
    PATH=$state/bin:$PATH exec "${enter[@]}" "$@"
    ;;
*) die "unknown action: $action" ;;
esac
