# FSDP2 on the GPUs of one machine. Set their number with `accelerate launch --num_processes N`.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 8
mixed_precision: "no"  # the trainer chooses its own; see --dtype
use_cpu: false
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true  # false keeps each layer whole until its backward pass: faster, in more memory
