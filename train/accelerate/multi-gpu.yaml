# Data parallelism on the GPUs of one machine. Set their number with `accelerate launch --num_processes N`.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
mixed_precision: "no"  # the trainer chooses its own; see --dtype
use_cpu: false
