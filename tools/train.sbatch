#!/bin/bash
# Runs `micl train` as a SLURM job that resumes after preemption or its time limit. Arguments are overrides:
#
#   sbatch --nodes=2 --gpus-per-node=4 tools/train.sbatch data=voc07 data.root=VOCdevkit out=runs/a
#
#SBATCH --job-name=micl
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120

# A requeue sends SIGTERM to micl, which writes a checkpoint. This shell must wait for that.
trap 'scontrol requeue "$SLURM_JOB_ID"' USR1
trap : TERM

srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" micl train "$@" &
srun_pid=$!

# Each trapped signal interrupts a `wait`.
while kill -0 "$srun_pid" 2>/dev/null; do wait "$srun_pid"; done
wait "$srun_pid"
