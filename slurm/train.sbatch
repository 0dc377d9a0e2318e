#!/usr/bin/env bash
# sbatch [SBATCH OPTIONS] slurm/train.sbatch [OVERRIDES...]
#
# Trains on the whole allocation, saves five minutes before the time limit, and requeues until the
# run is finished. See docs/cluster.md.
#
#SBATCH --job-name=nemo-like
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

set -uo pipefail

say() { echo "train.sbatch: $*" >&2; }
refuse() { say "$@"; exit 2; }
# The counts in one of SLURM's lists, such as 8(x2),4, smallest first.
counts() { tr , '\n' <<<"$1" | cut -d'(' -f1 | sort -n; }

# Runs as each task. Once one rank fails, srun sends the others SIGTERM and reports the highest
# status, which makes a failure look like a stop. So the first rank to go writes its status down.
task() {
    local record=$1 pid status caught=
    "${@:2}" &
    pid=$!
    trap 'caught=TERM; kill -TERM $pid 2>/dev/null' TERM
    trap 'caught=USR1; kill -USR1 $pid 2>/dev/null' USR1
    trap 'caught=USR2; kill -USR2 $pid 2>/dev/null' USR2
    while kill -0 $pid 2>/dev/null; do wait $pid; done # A trapped signal ends a wait early.
    trap '' TERM USR1 USR2
    wait $pid
    status=$?
    # bash loses the status of a child that dies just as a trap fires: of the same signal, then.
    [[ $caught && $status =~ ^(-1|127|255)$ ]] && status=$((128 + $(kill -l "$caught")))
    set -o noclobber
    ((status == 0)) || echo $status 2>/dev/null >"$record"
    return $status
}

[[ ${SLURM_JOB_ID-} ]] || refuse "submit this script: sbatch slurm/train.sbatch OVERRIDES..."
# In an array, one task's own id also names the whole array.
job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
attempt=${SLURM_RESTART_COUNT:-0}
state=outputs/.slurm-$SLURM_JOB_ID # Relative, so that Hydra can parse it whatever the folder's name.
marker=$state/stopped-$attempt
defaults=("trainer.stop_marker=$marker")
options=(--kill-on-bad-exit=1 --whole --export=ALL)

# Rollout servers that the job starts have GPUs of their own, on each node.
servers=1 server_tp=1 starts_servers=0 urls=
for override; do
    case ${override#++} in
    rollout=sglang) starts_servers=1 ;;
    rollout.servers=[1-9] | rollout.servers=[1-9][0-9]) servers=${override#*=} ;;
    rollout.tp=[1-9] | rollout.tp=[1-9][0-9]) server_tp=${override#*=} ;;
    rollout.urls=*://*) urls=given ;;
    esac
done
server_gpus=$((starts_servers * servers * server_tp))
[[ $urls ]] && server_gpus=0

# Tasks: what was asked for, else one for each GPU that trains, else one a node.
nodes=$SLURM_JOB_NUM_NODES gpus=${SLURM_GPUS_ON_NODE:-0}
cpus=$(counts "$SLURM_JOB_CPUS_PER_NODE" | head -n 1)
if [[ ${SLURM_NTASKS-} ]]; then
    tasks=$SLURM_NTASKS per_node=$(counts "$SLURM_TASKS_PER_NODE" | tail -n 1)
    if ((tasks == nodes * gpus && per_node > gpus)); then
        refuse "SLURM put $per_node tasks on a node with $gpus GPU(s). Use --ntasks-per-node=$gpus."
    fi
else
    per_node=$((gpus > server_gpus ? gpus - server_gpus : 1)) tasks=$((nodes * per_node))
    if [[ ${SLURM_GPUS-} ]] && ((${SLURM_GPUS##*:} != nodes * gpus)); then
        refuse "--gpus=$SLURM_GPUS is spread unevenly over $nodes nodes. Use --gpus-per-node."
    fi
    unset SLURM_CPUS_PER_TASK SLURM_TRES_PER_TASK # They describe one task a node.
    options+=("--ntasks=$tasks" "--ntasks-per-node=$per_node")
    ((cpus >= per_node)) || options+=(--overcommit)
fi
# A single task starts its own ranks, and shares its cores out itself.
if ((tasks > 1)); then
    share=${SLURM_CPUS_PER_TASK:-$((cpus > per_node ? cpus / per_node : 1))}
    export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$share}
fi
if ((gpus > 0)); then
    # A rank picks its GPU from all that the job has on the node, so none may be bound to a task.
    # --gpu-bind=none would do that, but it also drops CUDA_VISIBLE_DEVICES.
    unset SLURM_GPUS_PER_TASK SLURM_NTASKS_PER_GPU SLURM_GPU_BIND SLURM_TRES_{BIND,PER_TASK}
    defaults+=(device=cuda) # Fail, rather than hold GPUs and train on CPU.
fi

# A container also needs the caches and logins, wherever the environment or a link has put them.
mounts=
for path in "${HF_HOME-}" "${HF_HUB_CACHE-}" "${HF_DATASETS_CACHE-}" "${HF_TOKEN_PATH-}" \
    "${XDG_CACHE_HOME-}" "${NETRC-}" "${WANDB_CONFIG_DIR-}" "${WANDB_CACHE_DIR-}" \
    "${WANDB_DATA_DIR-}" "${WANDB_IDENTITY_TOKEN_FILE-}" \
    "$(realpath -eq ~/.cache)" "$(realpath -eq ~/.cache/huggingface)" \
    "$(realpath -eq ~/.cache/nemo-like)"; do
    [[ $path == /* && -e $path && $path != ~/* && ,$mounts != *,"$path":* ]] && mounts+=$path:$path,
done
mounts+=$PWD:$PWD${NEMO_LIKE_MOUNTS:+,$NEMO_LIKE_MOUNTS}
if [[ ${NEMO_LIKE_APPTAINER-} && ${NEMO_LIKE_PYXIS-} ]]; then
    refuse "set only one of NEMO_LIKE_APPTAINER and NEMO_LIKE_PYXIS."
elif [[ ${NEMO_LIKE_APPTAINER-} ]]; then
    program=(apptainer exec --no-eval --bind "$mounts" --pwd "$PWD")
    ((gpus == 0)) || program+=(--nv)
    program+=("$NEMO_LIKE_APPTAINER" nemo-like)
elif [[ ${NEMO_LIKE_PYXIS-} ]]; then
    # Unlike Apptainer, pyxis does not mount the home folder, and lets the image's HOME win.
    [[ -d ${HOME-} ]] && mounts=$HOME:$HOME,$mounts
    options+=("--container-image=$NEMO_LIKE_PYXIS" "--container-mounts=$mounts")
    options+=("--container-workdir=$PWD" --container-env=HOME)
    program=(nemo-like)
elif command -v nemo-like >/dev/null; then
    program=(nemo-like)
elif [[ -x .venv/bin/nemo-like ]]; then
    program=(.venv/bin/nemo-like)
else
    refuse "nemo-like is neither on PATH nor in $PWD/.venv. Activate its environment, then submit."
fi

# Hydra wants all overrides in one row, so leading options go before ours.
while [[ ${1-} == -* ]]; do
    case $1 in
    --config-dir | --config-name | --config-path | -cd | -cn | -cp) program+=("$1") && shift ;;
    esac
    program+=("${1-}")
    shift
done

mkdir -p "$state" || refuse "submit from a folder that every node can write to."
trap 'rm -rf "$state"' EXIT
trap : TERM USR1 USR2 # Outlive the ranks: SLURM ends the job when this script ends.

say "job $job, attempt $((attempt + 1)): $tasks task(s) on $nodes node(s)."
srun "${options[@]}" bash -c "$(declare -f task); task \"\$@\"" nemo-like \
    "$state/status-$attempt" "${program[@]}" "${defaults[@]}" "$@"
status=$?
[[ -s $state/status-$attempt ]] && status=$(<"$state/status-$attempt")

case $status:$(kill -l "$status" 2>/dev/null) in
0:*)
    [[ -e $marker ]] || exit 0
    # The marker holds the number of steps that this attempt finished.
    if [[ $(<"$marker") == 0 ]]; then touch "$state/idle-$attempt"; else rm -f "$state"/idle-*; fi
    ;;
???:USR1 | ???:USR2 | ???:TERM) touch "$state/idle-$attempt" ;; # Signalled before training began.
*) exit "$status" ;;
esac

# scancel also stops the ranks with a signal, and `scontrol requeue` would undo it.
for _ in 1 2 3 4 5; do
    now=$(squeue --noheader --jobs="$job" --states=all --format=%T) && break
    sleep 5
done
if [[ $now != RUNNING ]]; then
    say "not requeueing: the job is ${now:-unknown to SLURM}."
    exit "$status"
fi
idle=("$state"/idle-*)
if ((${#idle[@]} >= 3)); then
    say "not requeueing: three attempts in a row were stopped before they finished a step." \
        "Raise --time, or shorten the warning with --signal=USR1@SECONDS."
    exit 1
fi
say "the run is unfinished; requeueing."
if ! scontrol requeue "$job"; then
    say "SLURM refused. To resume, submit again with this run's run_dir."
    exit 1
fi
trap - EXIT
