#!/usr/bin/env bash
# sbatch examples/slurm.sh recipes/ul2.toml --data /shared/books --out /shared/runs/ul2 --shard
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
# SIGTERM, five minutes before the time is up, saves. The same command then resumes.
#SBATCH --signal=TERM@300

for attempt in $(seq 20); do
  srun --wait=30 treadle train "$@"
  status=$?
  # Finished, refused, or asked to stop. Anything else is a process that died or froze.
  case $status in 0 | 2 | 143) exit $status ;; esac
  echo "Attempt $attempt failed with status $status." >&2
done
exit 1
