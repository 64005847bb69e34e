#!/bin/bash
# One run on two machines with four GPUs each: sbatch examples/slurm.sh [more flags for asyncrl.train]
# Submit it from a folder that both machines see, with asyncrl's environment active.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=64
#SBATCH --time=12:00:00
#SBATCH --requeue

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# A requeued job keeps its id, and so resumes its run. So does a restart by torchrun.
srun torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "$SLURM_GPUS_ON_NODE" --max-restarts 3 \
    --rdzv-backend c10d --rdzv-endpoint "$first:29400" --rdzv-id "$SLURM_JOB_ID" \
    -m asyncrl.train --env doom_battle --train_for_frames 1B --experiment "job_$SLURM_JOB_ID" "$@"
