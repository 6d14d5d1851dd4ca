#!/usr/bin/env bash
# Starts Ray on a Slurm job's nodes, and gives the arguments to `launch train`. See docs/jobs.md.
#
#   sbatch --nodes=2 --gpus-per-node=8 --time=4:00:00 launch/slurm.sh model=7b cluster.workers=16 parallel.expert=8
#
# Submit it with raymoe's environment active. That, and the current folder, must be on a disk that the nodes share.
#SBATCH --job-name=raymoe
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300
set -euo pipefail

readonly MAX_REQUEUES=50

# Runs on each node, until its input closes. Ports are left to Ray, because nodes may serve other clusters too.
# shellcheck disable=SC2317,SC2329  # srun calls it
ray_node() {
    local options=(--block --num-cpus="$SLURM_CPUS_ON_NODE" --dashboard-agent-listen-port=0)
    scratch=$(mktemp -d /tmp/raymoe-slurm-XXXXXX) # short, since it holds Ray's sockets
    options+=(--min-worker-port=0 --max-worker-port=0 --temp-dir="$scratch")
    trap 'rm -rf "$scratch"' EXIT
    trap '' TERM # `scancel` and the time limit signal every process, and Ray must outlive the save
    if [[ $SLURMD_NODENAME == "$1" ]]; then
        options+=(--head --node-ip-address="$2" --port="$3" --include-dashboard=false)
    else
        until (: <>"/dev/tcp/$2/$3") 2>/dev/null; do sleep 1; done
        options+=(--address="$2:$3")
    fi
    # Ray would handle a signal that is only ignored, so it is blocked. Its daemons end when `ray start` does.
    python -c 'import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
os.execvp("ray", sys.argv[1:])' ray start "${options[@]}" >/dev/null &
    local ray=$!
    { read -r || kill -KILL "$ray"; } <&0 &>/dev/null &
    wait "$ray" 2>/dev/null || true
}

await_nodes() {
    python - "$@" <<'PYTHON'
import sys, time
import ray

address, wanted, deadline = sys.argv[1], int(sys.argv[2]), time.monotonic() + 600
ray.init(address, logging_level="ERROR")
while (joined := sum(node["Alive"] for node in ray.nodes())) < wanted:
    if time.monotonic() > deadline:
        sys.exit(f"Only {joined} of {wanted} nodes joined Ray at {address}.")
    time.sleep(1)
PYTHON
}

# The driver gets one SIGTERM from here, since a later one would end it without the save.
driver='' ending=''
end_driver() {
    [[ -z $driver || -n $ending ]] || kill -TERM "$driver" 2>/dev/null || true
    ending=$1
}
trap 'end_driver requeue' USR1
trap 'end_driver cancel' TERM

# `--cfg` refuses a mistake before any node starts. A sweep's lists are checked when it begins.
[[ " $* " == *" -m "* || " $* " == *" --multirun "* ]] || raymoe train --cfg "$@" >/dev/null

# The token travels by environment, so that no command line shows it.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN RAY_USAGE_STATS_ENABLED=0
unset RAY_ADDRESS RAY_AUTH_TOKEN_PATH

name=$(scontrol show node "$SLURMD_NODENAME" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
host=$(python -c 'import socket, sys; print(socket.gethostbyname(sys.argv[1]))' "$name")
if [[ $host == 127.0.1.1 ]]; then # what Debian's /etc/hosts calls a machine's own name
    host=$(python -c 'import ray; print(ray.util.get_node_ip_address())')
fi
port=$(python -c 'import socket, sys; print(socket.create_server((sys.argv[1], 0)).getsockname()[1])' "$host")

export -f ray_node
exec 3> >(exec srun --export=ALL --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 \
    --input=all --kill-on-bad-exit=0 --wait=0 bash -c 'ray_node "$@"' ray_node "$SLURMD_NODENAME" "$host" "$port")
nodes=$!
until (: <>"/dev/tcp/$host/$port") 2>/dev/null; do
    if ((SECONDS > 600)) || ! kill -0 "$nodes" 2>/dev/null; then
        echo "Ray's head did not start on $SLURMD_NODENAME." >&2
        exit 1
    fi
    sleep 1
done
await_nodes "$host:$port" "$SLURM_JOB_NUM_NODES"

raymoe train "$@" "cluster.address=$host:$port" 3>&- &
driver=$!
[[ -z $ending ]] || kill -TERM "$driver"
status=0
while kill -0 "$driver" 2>/dev/null; do wait "$driver" || true; done # a signal cuts `wait` short
wait "$driver" || status=$?

if [[ $ending == requeue && $status == 143 ]]; then
    if ((${SLURM_RESTART_COUNT:-0} < MAX_REQUEUES)); then
        echo "The time limit is near. Job $SLURM_JOB_ID goes back in the queue, and will resume."
        scontrol requeue "$SLURM_JOB_ID"
    else
        echo "Job $SLURM_JOB_ID has been requeued $MAX_REQUEUES times. Submit it again to go on." >&2
    fi
fi

# Left to Slurm, Ray would be cancelled, and the log of a good run would end with errors.
exec 3>&-
for _ in {1..30}; do kill -0 "$nodes" 2>/dev/null || break; sleep 1; done
exit "$status"
